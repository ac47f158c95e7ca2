"""Selection of the encoder backend that an execution plan asks for, behind the tolerance check.

A model's stored int8 calibration was verified when it was written, so a job uses it unchanged and unchecked. Any other
reduced precision is verified against fp32 on the first batch that needs it, and spot-checked afterwards.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hrvrl_fast.engines.base import Images
from hrvrl_fast.engines.pytorch.backends import BiasCorrectedBackend, EagerBackend, EncoderBackend
from hrvrl_fast.engines.pytorch.gpu_transfer import upload_pixels
from hrvrl_fast.engines.tolerance import Sample, find_violation
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.network import Network
from hrvrl_fast.ops.devices import DTYPES, get_native_dtype
from hrvrl_fast.regions import WHOLE, mask_subsets
from hrvrl_fast.runtime.fork import create_lock
from hrvrl_fast.runtime.plan import ExecutionPlan, Precision
from hrvrl_fast.runtime.progress import log

VERIFICATION_INPUT_COUNT, CALIBRATION_INPUT_COUNT = 8, 16  # int8 is calibrated on inputs that it is not verified on
INITIAL_CHECK_COUNT = 16  # calls of a stream
SPOT_CHECK_INTERVALS = {"cpu": 256, "cuda": 8192}  # in network inputs


def get_sample_size(precision: Precision) -> int:
    return 1 if precision == "fp32" else VERIFICATION_INPUT_COUNT + CALIBRATION_INPUT_COUNT * (precision == "int8")


def require_precision(precision: Precision, device: torch.device) -> None:
    """Raise `HrvrlError` unless `device` computes in `precision` in hardware."""
    if precision not in ("auto", "int8", *DTYPES):
        raise HrvrlError(f"unknown precision {precision!r}; choose auto, fp32, bf16, fp16 or int8")
    has_int8 = precision == "int8" and has_cpu_kernels(device, precision)
    if not has_int8 and precision not in ("auto", "fp32", *_list_half_precisions(device)):
        raise HrvrlError(f"{device} has no fast {precision} arithmetic for this network; use --precision auto")


def _list_half_precisions(device: torch.device) -> list[str]:
    """List the 16-bit types of `device`, best first: fp16 is as fast as bf16, with an eighth of its rounding error."""
    return ["fp16"] * (device.type == "cuda") + ["bf16"] * (get_native_dtype(device) == torch.bfloat16)


def has_cpu_kernels(device: torch.device, precision: str) -> bool:
    """Return whether the fused CPU kernels are the fastest backend for `precision` on `device`."""
    if device.type != "cpu":
        return False
    from hrvrl_fast.ops.cpu import features

    return features.supports_dtype(DTYPES.get(precision, torch.int8))


@dataclass
class _Verification:
    backend: EncoderBackend
    actual: np.ndarray  # the embeddings [n, D] of the latest checked inputs
    expected: np.ndarray
    call_count: int = 0
    input_count: int = 0  # since the latest check


class BackendSelector:
    """Builds and caches the backends of one network. `spot_check` may run beside a `select_backend`."""

    def __init__(self, network: Network, device: torch.device, batch_size: int, int8_path: Path | None) -> None:
        self._network, self._device, self._batch_size = network, device, batch_size
        self._int8_path = int8_path
        self._int8_backends: dict[bool, EncoderBackend] | None = None  # stored, by whether the inputs are masked
        self._eager, self._lock = EagerBackend(network.encoder, torch.float32), create_lock()
        self._fp32_backends: dict[bool, EncoderBackend] = {}  # by `plan.cuda_graphs`
        # Whole photographs and masked subsets have different errors, so each has its own entry.
        self._verifications: dict[tuple[ExecutionPlan, bool], _Verification] = {}

    def select_backend(
        self, plan: ExecutionPlan, photos: Images, regions: Any, subsets: Sequence[int]
    ) -> EncoderBackend:
        """Return the backend for this batch. Raises `HrvrlError` if a named precision is out of tolerance."""
        if backend := self._get_stored_int8_backend(plan, _is_masked(subsets)):
            return backend
        precisions = _list_half_precisions(self._device) if plan.precision == "auto" else [plan.precision]
        if precisions in ([], ["fp32"]):
            return self._get_fp32_backend(plan)
        if (key := _get_key(plan, subsets)) not in self._verifications:
            inputs = _sample_inputs(photos, regions, subsets, sample_size := get_sample_size(plan.precision))
            if plan.precision == "int8" and len(inputs) < sample_size:
                _log_int8_deferral()
                return self._get_fp32_backend(plan)
            self._verifications[key] = self._verify_precisions(plan, precisions, inputs)
        return self._verifications[key].backend

    def spot_check(
        self,
        backend: EncoderBackend,
        plan: ExecutionPlan,
        photos: Images,
        regions: Any,
        subsets: Sequence[int],
        embeddings: np.ndarray,
    ) -> bool:
        """Return whether the `embeddings` [B, S, D] from `backend` stand, comparing one with fp32 when that is due.

        A stream may have been verified on one photograph or on drawings, so each of its first calls is checked.
        """
        if backend.precision == "fp32" or backend in (self._int8_backends or {}).values():
            return True
        with self._lock, torch.inference_mode():
            state = self._verifications[_get_key(plan, subsets)]
            state.call_count += 1
            state.input_count += len(photos) * len(subsets)
            is_initial = plan.is_stream and state.call_count <= INITIAL_CHECK_COUNT
            if state.backend is backend and (
                is_initial or state.input_count >= SPOT_CHECK_INTERVALS[self._device.type]
            ):
                index, fp32_backend = state.call_count % len(subsets), self._get_fp32_backend(plan)
                expected = self._embed_inputs(fp32_backend, _sample_inputs(photos, regions, [subsets[index]], 1))
                state.input_count = 0
                state.actual = np.vstack([state.actual, embeddings[0, index]])[-VERIFICATION_INPUT_COUNT:]
                state.expected = np.vstack([state.expected, expected])[-VERIFICATION_INPUT_COUNT:]
                sample: Sample = "photographs" if is_initial else "spot check"
                if violation := self._find_violation(state.actual, state.expected, backend.precision, sample):
                    message = "Continuing in fp32, since in %s %s; earlier results may be affected"
                    log.warning(message, backend.precision, violation)
                    state.backend = fp32_backend
            return state.backend is backend

    def _get_stored_int8_backend(self, plan: ExecutionPlan, is_masked: bool) -> EncoderBackend | None:
        if plan.backend == "reference" or plan.precision not in ("auto", "int8") or self._device.type != "cpu":
            return None
        from hrvrl_fast.ops.cpu import features

        if plan.precision == "auto" and not features.PREFERS_INT8:
            return None
        if self._int8_backends is None:
            self._int8_backends = self._load_int8_backends(plan.precision == "auto")
        return self._int8_backends.get(is_masked)

    def _load_int8_backends(self, is_default: bool) -> dict[bool, EncoderBackend]:
        path, classifier = self._int8_path, self._network.spec.classifier
        if not (path and classifier and path.exists()):
            return {}
        from hrvrl_fast.engines.pytorch.cpu import CpuBackend
        from hrvrl_fast.engines.pytorch.int8_file import read_calibration
        from hrvrl_fast.ops.cpu import features

        if not (calibration := read_calibration(path, self._network)):
            return {}
        create_backend = functools.cache(functools.partial(CpuBackend, self._eager.folded, "int8", calibration.layers))
        backends: dict[bool, EncoderBackend] = {}
        for is_masked, verification in calibration.verifications.items():
            if not verification.min_temperature <= classifier.temperature <= verification.max_temperature:
                inputs = "masked subsets" if is_masked else "whole photographs"
                log.info("%s: is ignored for %s, since it is not verified at the model's new temperature", path, inputs)
            elif not (verification.fp32_block_count and is_default and features.HAS_BF16):  # else bf16 is about as fast
                backends[is_masked] = create_backend(verification.fp32_block_count)
        return backends

    def _get_fp32_backend(self, plan: ExecutionPlan) -> EncoderBackend:
        if plan.backend == "reference":
            return self._eager
        if plan.cuda_graphs not in self._fp32_backends:
            self._fp32_backends[plan.cuda_graphs] = self._create_backend(plan, "fp32")
        return self._fp32_backends[plan.cuda_graphs]

    def _create_backend(
        self, plan: ExecutionPlan, precision: str, calibration: np.ndarray | None = None
    ) -> EncoderBackend:
        encoder, side = self._network.encoder, self._network.spec.input_size
        if self._device.type == "cuda":
            from hrvrl_fast.engines.pytorch.gpu import create_gpu_backend

            return create_gpu_backend(encoder, precision, self._device, (self._batch_size, side, side), plan)
        if plan.backend == "reference" or not has_cpu_kernels(self._device, precision):
            return EagerBackend(encoder, DTYPES[precision])
        from hrvrl_fast.engines.pytorch.cpu import CpuBackend, quantize_encoder

        layers = () if calibration is None else quantize_encoder(self._eager.folded, calibration)
        return CpuBackend(self._eager.folded, precision, layers)

    def _embed_inputs(self, backend: EncoderBackend, inputs: np.ndarray) -> np.ndarray:
        feature_map = backend(upload_pixels(inputs, self._device), None, (WHOLE,))
        return self._network.encoder.pool_features(feature_map).cpu().numpy()

    def _find_violation(self, actual: np.ndarray, expected: np.ndarray, precision: str, sample: Sample) -> str | None:
        def add_logits(embeddings: np.ndarray) -> dict[str, np.ndarray]:
            logits = self._network.compute_logits(torch.tensor(embeddings, device=self._device))
            return {"embedding": embeddings, "logits": logits.cpu().numpy()}

        return find_violation(add_logits(actual), add_logits(expected), self._network.spec, precision, sample)

    def _verify_precisions(self, plan: ExecutionPlan, precisions: Sequence[str], inputs: np.ndarray) -> _Verification:
        inputs, calibration = np.split(inputs, [VERIFICATION_INPUT_COUNT])
        expected = self._embed_inputs(self._get_fp32_backend(plan), inputs)
        for precision in precisions:
            backend = self._create_backend(plan, precision, calibration if precision == "int8" else None)
            actual = self._embed_inputs(backend, inputs)
            if not (violation := self._find_violation(actual, expected, precision, "photographs")):
                return _Verification(backend, actual, expected)
            # Rounded weights bias all embeddings alike. Each input is verified with the mean error of the others.
            bias, count = (actual - expected).mean(0), len(inputs)
            corrected = expected + (actual - expected - bias) * count / max(count - 1, 1)
            if count == VERIFICATION_INPUT_COUNT and not self._find_violation(
                corrected, expected, precision, "photographs"
            ):
                backend = BiasCorrectedBackend(backend, torch.tensor(bias, device=self._device))
                return _Verification(backend, corrected, expected)
        if plan.precision != "auto":
            raise HrvrlError(
                f"{plan.precision} disagrees with fp32 for this model and input: {violation}; use --precision auto"
            )
        log.info("Running in fp32, since in 16 bits %s", violation)
        return _Verification(self._get_fp32_backend(plan), expected, expected)


@functools.cache  # once for each process, not for each request
def _log_int8_deferral() -> None:
    log.info("Running in fp32 until int8 has a batch of %d inputs to calibrate on", get_sample_size("int8"))


def _is_masked(subsets: Sequence[int]) -> bool:
    return tuple(subsets) != (WHOLE,)


def _get_key(plan: ExecutionPlan, subsets: Sequence[int]) -> tuple[ExecutionPlan, bool]:
    return replace(plan, batch_size=1, compiled_loading=False), _is_masked(subsets)


def _sample_inputs(photos: Images, regions: Any, subsets: Sequence[int], count: int) -> np.ndarray:
    """Return up to `count` masked network inputs of a batch, spread over its photographs and `subsets`."""
    inputs, regions = [], None if regions is None else np.asarray(regions)
    for offset, index in islice(product(range(len(subsets)), range(len(photos))), count):
        bits = None if regions is None else regions[index, None]
        inputs.append(
            mask_subsets(np.asarray(photos[index])[None], bits, [subsets[(offset + index) % len(subsets)]])[0, 0]
        )
    return np.stack(inputs)
