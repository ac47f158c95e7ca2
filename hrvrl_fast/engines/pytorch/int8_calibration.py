"""Calibration of int8 for a classifier, and its verification against fp32 under the 16-bit tolerance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, takewhile
from pathlib import Path

import numpy as np
import torch

from hrvrl_fast.engines.pytorch.cpu import CpuBackend, quantize_encoder
from hrvrl_fast.engines.pytorch.int8_file import Int8Calibration, Verification, write_calibration
from hrvrl_fast.engines.tolerance import Outputs, find_metric_violation, find_violation
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.folding import fold_encoder
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.ops.cpu import features
from hrvrl_fast.regions import WHOLE, mask_subsets
from hrvrl_fast.runtime.plan import INT8_CALIBRATION_PHOTO_COUNT, MIN_INT8_PHOTO_COUNT, should_calibrate_int8
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import DEPTHS, INT8_FILE, ModelSpec

TOLERANCE_PRECISION = "bf16"  # whose limits int8 must meet to be the default
ERROR_MARGIN = 1.5  # multiplies the logits' errors: no job checks them again, and other cameras cause larger ones
MAX_MAP_COUNT = 256  # inputs whose Grad-CAM maps are compared, which bounds the memory
TEMPERATURE_FACTORS = 1.05 ** np.arange(48)  # up to 10, by which `calibrate` may later divide or multiply


@dataclass(frozen=True)
class Example:
    """A framed photograph, its region bits if it is to be masked too, and its target.

    That is a class index or, for the other tasks, values [K] with NaN for a missing one. For any task, -1 is no label.
    """

    pixels: np.ndarray
    regions: np.ndarray | None
    target: int | np.ndarray


class _Comparison:
    """The outputs of `network` for one kind of input, on `backends` keyed by their number of leading fp32 blocks."""

    def __init__(self, network: Network, backends: dict[int, CpuBackend], title: str) -> None:
        self._network, self._backends, self._title = network, backends, title
        self._batches: dict[int, list[Outputs]] = {count: [] for count in backends}
        self._targets: list[int | np.ndarray] = []

    def add_inputs(self, inputs: list[np.ndarray], targets: Sequence[int | np.ndarray]) -> None:
        for count, backend in self._backends.items():
            scores = self._network.compute_scores(backend(torch.from_numpy(np.stack(inputs)), None, (WHOLE,)))
            scores = scores._replace(maps=scores.maps[: max(MAX_MAP_COUNT - len(self._targets), 0)].clone())
            self._batches[count].append({name: tensor.numpy() for name, tensor in scores._asdict().items()})
        self._targets += targets

    def verify_backends(self, min_fp32_block_count: int = 0) -> Verification | None:
        """Return and log the verification of the fastest backend that passes. The last backend is the reference."""
        if not self._targets:
            return None
        *candidates, (_, expected) = (
            (count, {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]})
            for count, batches in self._batches.items()
        )
        spec, violation = self._network.spec, None
        assert spec.classifier is not None
        temperature, targets = spec.classifier.temperature, self._targets
        if spec.classifier.task != "classification":
            unknown = np.full(len(spec.classifier.classes), np.nan)
            targets = [target if np.ndim(target) else unknown for target in targets]
        for count, actual in candidates:
            check = partial(_find_violation, actual, expected, spec, np.array(targets))
            if count >= min_fp32_block_count and not (violation := check(temperature)):
                note = ", with the first stage in fp32" * bool(count)
                log.info("int8 agrees with fp32 on %s %s%s", f"{len(self._targets):,}", self._title, note)
                bounds = (_find_bound(check, temperature * TEMPERATURE_FACTORS**sign) for sign in (-1, 1))
                return Verification(count, *bounds)
        log.info("On a CPU, %s stay in floating point, since in int8, with a margin, %s", self._title, violation)
        return None


def _find_violation(
    actual: Outputs, expected: Outputs, spec: ModelSpec, targets: np.ndarray, temperature: float
) -> str | None:
    assert spec.classifier is not None
    spec = replace(spec, classifier=(classifier := replace(spec.classifier, temperature=temperature)))
    amplified = {**actual, "logits": expected["logits"] + ERROR_MARGIN * (actual["logits"] - expected["logits"])}
    violation = find_violation(amplified, expected, spec, TOLERANCE_PRECISION, "photographs")
    return violation or find_metric_violation(actual, expected, classifier, targets)


def _find_bound(check: Callable[[float], str | None], temperatures: np.ndarray) -> float:
    """Return the last of `temperatures` before the first one for which `check` reports a violation."""
    return list(takewhile(lambda temperature: not check(temperature), temperatures.tolist()))[-1]


def get_unsupported_reason(spec: ModelSpec, photo_count: int, training_device: str = "cpu") -> str | None:
    """Return why int8 cannot be calibrated here on `photo_count` photographs, after a run on `training_device`."""
    if not features.supports_dtype(torch.int8):
        return "it needs an x86 CPU with AVX2"
    if photo_count < MIN_INT8_PHOTO_COUNT:
        return f"it needs {MIN_INT8_PHOTO_COUNT} gradable photographs, not {photo_count}"
    if not should_calibrate_int8(photo_count, spec.size, spec.input_size, training_device, torch.get_num_threads()):
        return f"the CPU would take long to verify {photo_count:,} photographs; `hrvrl-fast calibrate --photos` adds it"
    return None


@torch.inference_mode()
def calibrate_int8(directory: Path, examples: Iterator[Example]) -> bool:
    """Calibrate the classifier in `directory` on the first of `examples`, and verify it on all the others.

    Returns whether int8 is within tolerance on whole photographs. Only then is the calibration written to `directory`.

    Raises:
        HrvrlError: If this CPU has no int8 kernels, or there are too few `examples`.
    """
    network, batch = load_model(directory), list(islice(examples, MIN_INT8_PHOTO_COUNT))
    if reason := get_unsupported_reason(network.spec, len(batch)):
        raise HrvrlError(f"int8 was not calibrated: {reason}")
    subsets = cycle(range(1, WHOLE))

    def mask_examples(batch: list[Example]) -> list[np.ndarray]:
        segmented = [(item.pixels[None], item.regions[None]) for item in batch if item.regions is not None]
        return [mask_subsets(pixels, regions, [next(subsets)])[0, 0] for pixels, regions in segmented]

    sample, batch = batch[:INT8_CALIBRATION_PHOTO_COUNT], batch[INT8_CALIBRATION_PHOTO_COUNT:]
    folded = fold_encoder(network.encoder)
    layers = quantize_encoder(folded, np.stack([item.pixels for item in sample] + mask_examples(sample[::2])))
    depths = DEPTHS[network.spec.size]  # the first stage causes the largest part of the error
    backends = {count: CpuBackend(folded, "int8", layers, count) for count in (0, depths[0], sum(depths))}
    whole, masked = (_Comparison(network, backends, title) for title in ("whole photographs", "masked subsets"))
    while batch:
        whole.add_inputs([item.pixels for item in batch], [item.target for item in batch])
        if inputs := mask_examples(batch):
            masked.add_inputs(inputs, [-1] * len(inputs))
        batch = list(islice(examples, MIN_INT8_PHOTO_COUNT))

    (directory / INT8_FILE).unlink(missing_ok=True)
    if not (first := whole.verify_backends()):
        return False
    verifications = {False: first}
    if second := masked.verify_backends(first.fp32_block_count):  # a masked job scores the whole photograph too
        low, high = (
            max(first.min_temperature, second.min_temperature),
            min(first.max_temperature, second.max_temperature),
        )
        verifications[True] = Verification(second.fp32_block_count, low, high)
    write_calibration(directory / INT8_FILE, network, Int8Calibration(layers, verifications))
    return True
