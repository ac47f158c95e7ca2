"""The network benchmarks, on the GPU if there is one. Every implementation has random weights of the same shapes."""

import copy
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import nn

from bench import peers
from bench.harness import DEVICE, Benchmark
from hrvrl_fast import Screener
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import apply_frame_to_labels, read_av
from hrvrl_fast.engines import open_engine
from hrvrl_fast.engines.phantom import draw_phantom
from hrvrl_fast.engines.pytorch.int8_calibration import Example, calibrate_int8, get_unsupported_reason
from hrvrl_fast.models.serialization import load_model, save_model
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.regions import compute_region_bits, mask_subsets
from hrvrl_fast.runtime.plan import MIN_INT8_PHOTO_COUNT, JobSize
from hrvrl_fast.spec import DEPTHS, WIDTHS, ClassifierSpec, ModelSpec, Size
from hrvrl_fast.training.plan import create_training_plan
from hrvrl_fast.training.settings import Runtime, Settings
from hrvrl_fast.training.stepper import Stepper
from hrvrl_fast.training.task import Task
from tools.random_weights import create_random_network, randomize_parameters
from tools.synthetic import draw_fundus, save_image

STOCK_RUNTIMES = ("eager PyTorch", "torch.compile", "OpenVINO", "ONNX Runtime")
SCRATCH_DIRECTORY = Path(peers.SCRATCH.name)


def count_forward_flop(size: Size, side: int) -> float:
    """Count two operations for each multiply-add of the stem, the downsampling layers and the blocks."""
    total, inputs = 0, 48
    for stage, (width, depth) in enumerate(zip(WIDTHS[size], DEPTHS[size], strict=True)):
        total += (side // (4 << stage)) ** 2 * width * (inputs + depth * (49 + 8 * width))
        inputs = 4 * width
    return 2.0 * total


@cache
def get_our_model(size: Size, side: int) -> Path:
    spec = ModelSpec(size, ClassifierSpec(tuple(map(str, range(peers.CLASS_COUNT))), "mlp", input_size=side))
    save_model(create_random_network(spec), SCRATCH_DIRECTORY / f"{size}-{side}")
    return SCRATCH_DIRECTORY / f"{size}-{side}"


@cache
def get_default_model(size: Size, side: int) -> Path:
    """Return a model as `finetune` writes it for this device: on a CPU, with a verified int8 calibration."""
    model = get_our_model(size, side)
    if DEVICE != "cpu" or get_unsupported_reason(ModelSpec.read(model), MIN_INT8_PHOTO_COUNT):
        return model
    model = shutil.copytree(model, model.with_name(f"{model.name}-int8"))
    spec = ModelSpec.read(model)  # a random head's sharpness is arbitrary, and does not affect the speed
    replace(spec, classifier=replace(spec.classifier, temperature=100.0)).write(model)
    drawings = (draw_phantom(seed, side) for seed in range(MIN_INT8_PHOTO_COUNT))
    if not calibrate_int8(model, (Example(photo, compute_region_bits(labels), -1) for photo, labels in drawings)):
        raise RuntimeError(
            f"int8 is out of tolerance for {model.name}, so its default row would measure floating point"
        )
    return model


@cache
def get_peer_model(size: Size) -> peers.Classifier:
    return randomize_parameters(peers.Classifier(size))


def _draw_photos(count: int, side: int) -> np.ndarray:
    distinct = np.stack([draw_fundus(seed, side, side, seed % 5)[0] for seed in range(min(count, 24))])
    return distinct[np.arange(count) % len(distinct)]


def create_forward_benchmark(
    size: Size, batch: int, side: int, calibrated: bool = True, compiling: bool = True
) -> Benchmark:
    """The engine starts from uint8 host pixels and also computes every class's map. Peers get normalised inputs."""
    model = get_default_model(size, side) if calibrated else get_our_model(size, side)
    photos, engine = _draw_photos(batch, side), open_engine(model, DEVICE)
    plan = replace(engine.plan_job(JobSize(None)), is_stream=False)  # the steady state: past a stream's first checks
    engine.run(_draw_photos(engine.sample_size, side), plan=plan)

    def run_engine() -> object:
        return engine.run(photos, plan=plan)

    has_target = (size, side) == ("tiny", 512)
    target = 1 if not has_target else 2 if calibrated else 1.15
    return Benchmark(
        f"Forward, {size}, {batch} x {side} px, {'auto' if calibrated else 'auto without int8'}",
        {"ours": run_engine},
        _get_stock_calls(size, batch, side, compiling),
        items=batch,
        targets=dict.fromkeys(STOCK_RUNTIMES, target),
        flop=count_forward_flop(size, side),
        rounds=3 if batch * side**2 > 8 * 512**2 else 9,
    )


@lru_cache(maxsize=1)
def _get_stock_calls(size: Size, batch: int, side: int, compiling: bool) -> dict[str, Callable[[], object]]:
    return peers.create_stock_calls(get_peer_model(size), peers.normalize_photos(_draw_photos(batch, side)), compiling)


def create_explain_benchmark(size: Size = "tiny", count: int = 2, side: int = 512, compiling: bool = True) -> Benchmark:
    """Time `Screener` from arrays to full-size maps. The peers get framed pixels and precomputed regions."""
    photos, masks = zip(*(draw_fundus(seed, side, side, 2) for seed in range(count)), strict=True)
    framed = [load_framed(photo, "disc", side) for photo in photos]
    regions = np.stack(
        [
            compute_region_bits(apply_frame_to_labels(read_av(mask), item.frame))
            for mask, item in zip(masks, framed, strict=True)
        ]
    )
    pixels = np.stack([item.pixels for item in framed])
    subsets, screener = mask_subsets(pixels, regions, range(1, 8)), Screener(get_default_model(size, side), DEVICE)
    screener.warm_up(photos * 4)

    library_calls: dict[str, Callable[[], object]] = {}
    if find_spec("captum") and find_spec("pytorch_grad_cam"):
        fp32_model, native_model = (
            copy.deepcopy(get_peer_model(size)).to(DEVICE),
            peers.copy_in_native_dtype(get_peer_model(size)),
        )
        library_calls["Captum + Grad-CAM"] = lambda: list(
            map(partial(peers.explain_with_captum, fp32_model), pixels, regions)
        )
        library_calls["Grad-CAM, shared passes"] = lambda: [
            peers.explain_with_shared_passes(native_model, masked_photos) for masked_photos in subsets
        ]
    stock_calls = {
        f"7 passes, {name}": call
        for name, call in _get_stock_calls(size, 7 * count, side, compiling).items()
        if name in STOCK_RUNTIMES
    }
    on_gpu = DEVICE == "cuda"
    return Benchmark(
        f"Explain, {size}, masks given",
        {"ours": lambda: [(item.heatmap, item.region_maps) for item in screener.explain(photos, masks)]},
        library_calls | stock_calls,
        items=count,
        targets={"Captum + Grad-CAM": 12, "Grad-CAM, shared passes": 10 if on_gpu else 4.5}
        | dict.fromkeys(stock_calls, 2 if on_gpu else 1.15),
        flop=7 * count_forward_flop(size, side),
        rounds=3,
    )


def create_predict_benchmark(
    paths: list[Path] | None = None, size: Size = "tiny", count: int = 24, side: int = 512
) -> Benchmark:
    """Time `Screener` on the JPEG files `paths`, or on synthetic ones of 4288 x 2848 pixels."""
    if paths is None:
        directory = Path(tempfile.mkdtemp(dir=SCRATCH_DIRECTORY))
        paths = [
            save_image(directory / f"{seed}.jpg", draw_fundus(seed, 4288, 2848, seed)[0])
            for seed in range(min(count, 4))
        ]
    paths, screener = (
        [paths[index % len(paths)] for index in range(count)],
        Screener(get_default_model(size, side), DEVICE),
    )
    screener.warm_up(paths[:8], explain=False)
    return Benchmark(
        f"Predict, {size}, full-size JPEGs",
        {"ours": lambda: list(screener.predict(paths))},
        {"authors'": peers.create_authors_predict_call(get_peer_model(size), paths, side)},
        items=count,
        targets={"authors'": 3},
        flop=count_forward_flop(size, side),
        rounds=3,
    )


class _ClassificationTask(Task):
    def __init__(self, size: Size, batch_size: int, side: int) -> None:
        super().__init__()
        self.network, self.batch_size, self.side = load_model(get_our_model(size, side)), batch_size, side

    def create_batch(self, step: int) -> dict[str, np.ndarray]:
        return {
            "views": _draw_photos(self.batch_size, self.side),
            "labels": np.arange(self.batch_size) % peers.CLASS_COUNT,
        }

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        encoder = self.network.encoder
        logits = self.network.head(encoder.pool_features(encoder(region_mask(batch["views"]))))
        return {"loss": nn.functional.cross_entropy(logits, batch["labels"])}


def create_training_benchmark(
    size: Size = "tiny", batch: int = 16, side: int = 256, compiling: bool = True
) -> Benchmark:
    """Time forward, backward and AdamW. hrvrl-fast runs the step of its training loop, with `--amp`."""
    task = _ClassificationTask(size, batch, side)
    arrays = task.create_batch(0)
    runtime = Runtime(DEVICE, amp=True, compile=None if compiling else False)
    stepper = Stepper(task, Settings(steps=10**6, rate=1e-5), create_training_plan(runtime))
    inputs = {name: torch.from_numpy(array).to(DEVICE) for name, array in arrays.items()}
    styles = {"authors'": "authors", "eager PyTorch": "eager"} | ({"torch.compile": "compiled"} if compiling else {})
    return Benchmark(
        f"Training step, {size}, {batch} x {side} px",
        {"ours": lambda: stepper(0, inputs)},
        {
            name: peers.create_training_step(get_peer_model(size), arrays["views"], inputs["labels"], style)
            for name, style in styles.items()
        },
        targets={"authors'": 4 if DEVICE == "cuda" else 2.6} | dict.fromkeys(STOCK_RUNTIMES, 1.3),
        flop=3 * batch * count_forward_flop(size, side),
    )
