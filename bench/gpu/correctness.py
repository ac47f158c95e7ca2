"""Each kernel, and the whole encoder, against the references on the real device."""

import shutil
import subprocess
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from skimage import data
from torch.utils._pytree import tree_map_only

from bench.gpu.report import GPU, IS_DRY_RUN, SIZE, Report, Workload
from hrvrl_fast.data.loading import load_framed, load_framings
from hrvrl_fast.engines.pytorch.backends import EagerBackend
from hrvrl_fast.engines.pytorch.device_pixels import CropStore, gather_pixels, resample_pending
from hrvrl_fast.engines.pytorch.gpu_fused import TritonBackend
from hrvrl_fast.engines.pytorch.gpu_graphs import CudaGraphBackend, GraphRecorder
from hrvrl_fast.engines.pytorch.gpu_transfer import upload_pixels
from hrvrl_fast.engines.tensorrt import masking
from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.ops.autotune import inference_cases, training_cases
from hrvrl_fast.ops.autotune.case import TOLERANCE, AutotuneCase, RandomInputs, compute_relative_error
from hrvrl_fast.ops.devices import DTYPE_NAMES
from hrvrl_fast.regions import mask_subsets
from hrvrl_fast.runtime.threads import map_parallel
from hrvrl_fast.spec import TOLERANCES, Size, locate_model
from tools.gpu_check import ROOT
from tools.kernel_resources import iterate_autotune_cases
from tools.random_weights import randomize_parameters

FP32_TOLERANCE = 2e-5  # for the kernels that work in fp32
ALL_SUBSETS = tuple(range(1, 8))


def _get_tolerance(case: AutotuneCase) -> float:
    return FP32_TOLERANCE if case.dtype == torch.float32 else TOLERANCE[case.dtype]


def check_kernels(report: Report, size: Size) -> None:
    """Every tile at every width, on maps that no tile divides. A dry run stops before bf16, which it cannot compute."""
    cases = (
        islice(iterate_autotune_cases(size, 1, (2, 2)), 3) if IS_DRY_RUN else iterate_autotune_cases(size, 3, (22, 38))
    )
    for case in cases:
        arguments = case.create_arguments(GPU)
        expected = case.bind_arguments(case.reference, arguments)()
        for name, kernel in case.kernels.items():
            measure = partial(
                lambda call, expected: compute_relative_error(call(), expected),
                case.bind_arguments(kernel, arguments),
                expected,
            )
            report.run_check(f"{case.name}, {name}", measure, _get_tolerance(case))


def check_encoder(report: Report) -> None:
    """The kernels, replayed as a graph on new uploads, must be within 3 times the error of eager 16-bit PyTorch."""
    model, side = randomize_parameters(Encoder(SIZE)).to(GPU), 16 if IS_DRY_RUN else 512
    exact, random = EagerBackend(model, torch.float32), np.random.default_rng(0)
    for dtype in [torch.float16] if IS_DRY_RUN else [torch.float16, torch.bfloat16]:
        eager = EagerBackend(model, dtype)
        for direct in (
            eager,
            TritonBackend(eager.folded, dtype, (7, side, side), "cached" if IS_DRY_RUN else "triton"),
        ):
            record = (lambda run: run) if IS_DRY_RUN else GraphRecorder(GPU)
            backend = CudaGraphBackend(direct, lambda direct=direct: direct, record)
            for _ in range(3):
                photos, bits = (random.integers(1, top, (1, side, side, 3), np.uint8) for top in (256, 5))
                actual = backend(upload_pixels(photos, GPU), upload_pixels(bits[..., 0], GPU), ALL_SUBSETS)
            arguments = torch.tensor(photos, device=GPU), torch.tensor(bits[..., 0], device=GPU), ALL_SUBSETS
            expected, name = [exact(*arguments)], f"{SIZE}, {DTYPE_NAMES[dtype]}, {direct.name}"
            limit = 3 * compute_relative_error([eager(*arguments)], expected)
            report.run_check(name, partial(compute_relative_error, [actual], expected), limit)
            report.run_check(f"{name}: graph in use", partial(float, "CUDA graphs" not in backend.name), 0)
    check_trained_model(report)


@torch.inference_mode()
def check_trained_model(report: Report) -> None:
    """The bundled classifier's fp16 probabilities on a real photograph, in 4 rotations and 7 subsets, against fp32."""
    network, side = load_model(locate_model("dr-atto")).to(GPU).eval(), 32 if IS_DRY_RUN else 512
    photo = torch.tensor(load_framed(data.retina(), "disc", side).pixels, device=GPU)
    photos = torch.stack([photo.rot90(turns) for turns in range(4)])
    regions = (1 << photos[..., 1] // 32 % 3).to(torch.uint8)  # bands of brightness, which follow the vessels
    exact = EagerBackend(network.encoder, torch.float32)
    fused = TritonBackend(exact.folded, torch.float16, (28, side, side), "cached" if IS_DRY_RUN else "triton")
    embeddings = (network.encoder.pool_features(backend(photos, regions, ALL_SUBSETS)) for backend in (fused, exact))
    actual, expected = (
        (network.compute_logits(x) / network.spec.classifier.temperature).softmax(1) for x in embeddings
    )
    errors, (max_limit, mean_limit) = (actual - expected).abs(), TOLERANCES["fp16"]
    report.run_check("dr-atto, fp16: the largest error in a probability", errors.max().item, max_limit)
    report.run_check("dr-atto, fp16: the mean error in a probability", errors.mean().item, mean_limit)


def check_resampling(report: Report) -> None:
    """Crops of many sizes, uploaded by the loading workers and resampled in several chunks, against the host's squares.

    The last framing is the quality gate's, whose block means the device does not round.
    """
    scale, store, retina = 8 if IS_DRY_RUN else 1, CropStore(GPU), data.retina()
    photos = [
        cv2.resize(retina[20 * (index % 9) :], None, fx=zoom / scale, fy=zoom / scale)
        for index, zoom in enumerate(np.linspace(0.85, 1.6, 3 if IS_DRY_RUN else 48))
    ]

    def load_squares(framings: list, upload_crop=None) -> list[list]:
        load_photo = partial(load_framings, framings=framings, compiled=not IS_DRY_RUN, upload_crop=upload_crop)
        columns = [[framed.pixels for framed in row] for row in zip(*map_parallel(load_photo, photos), strict=True)]
        resample_pending(columns[0])
        return columns

    for framing in "center", "disc":
        framings = [(framing, 512), ("disc", 768), ("disc", 128)]
        for key, lazy, host in zip(
            framings, load_squares(framings, store.upload_crop), load_squares(framings), strict=True
        ):
            name, pixels = f"{key[0]} {key[1]} px, beside {framing} 512 px", gather_pixels(lazy, GPU).cpu().numpy()
            errors, uploaded = pixels.astype(np.int16) - host, [not isinstance(each, np.ndarray) for each in lazy]
            report.run_check(f"{name}: failed uploads", partial(uploaded.count, False), 0)
            report.run_check(f"{name}: the largest error, in levels", np.abs(errors).max().item, 2)
            report.run_check(f"{name}: the bias, in levels", abs(errors.mean()).item, 0.01)
            if key[1] > 128:
                report.run_check(f"{name}: the fraction of levels that differ", np.mean(errors != 0).item, 1e-3)
            report.run_check(f"{name}: a download", np.any(np.asarray(lazy[-1]) != pixels[-1]).item, 0)

    def load_batch(upload_crop) -> None:
        for squares in load_squares(framings, upload_crop):
            gather_pixels(squares, GPU)

    uploaders = {"on the device": store.upload_crop, "on the host": None}
    workloads = [Workload(name, partial(load_batch, uploader), len(photos)) for name, uploader in uploaders.items()]
    report.time_workloads("Framing a decoded photograph for three models", workloads)


def check_large_offsets(report: Report) -> None:
    """The last image of a map of more than 2^31 values, against that image in a batch of one."""
    if not IS_DRY_RUN and torch.cuda.get_device_properties(GPU).total_memory < 40e9:
        return report.add_note("skipped: it needs a GPU of 40 GB")
    side, dtype = 2 if IS_DRY_RUN else 128, torch.float16
    batch = 1 if IS_DRY_RUN else 2**31 // (side * side * 96) + 1
    for case in (
        inference_cases.create_stem_case((batch, 4 * side, 4 * side, 96), dtype, None),
        inference_cases.create_block_case((batch, side, side, 96), dtype if IS_DRY_RUN else torch.bfloat16),
        inference_cases.create_block_case((batch // 16 + 1, side, side, 384), dtype),  # its hidden layer is that large
        inference_cases.create_block_case((batch, side, side, 96), dtype),
        inference_cases.create_downsample_case((batch, side, side, 96), dtype),
        training_cases.create_region_mask_case(dtype, batch=batch // 3 + 1, side=4 * side),
    ):
        report.run_check(case.name, partial(_measure_last_image_error, case), _get_tolerance(case))
        torch.cuda.empty_cache()


def _measure_last_image_error(case: AutotuneCase) -> float:
    arguments = case.create_arguments(GPU)
    count = len(arguments[0])
    last = tree_map_only(torch.Tensor, lambda x: x[-1:] if x.ndim > 2 and len(x) == count else x, arguments)
    return compute_relative_error([case.default_kernel(*arguments)[-1]], [case.reference(*last)[-1]])


def check_cuda_masking(report: Report) -> None:
    """The CUDA C++ kernel of the TensorRT runner. A bare checkout builds it first."""
    if masking.LIBRARY.is_file():
        kernel = masking.MaskKernel()
    elif IS_DRY_RUN or not (shutil.which("cmake") and shutil.which("nvcc")):
        return report.add_note("skipped: the kernel is not built")
    else:
        with tempfile.TemporaryDirectory() as build:
            subprocess.run(["cmake", "-S", ROOT, "-B", build], check=True)
            subprocess.run(["cmake", "--build", build], check=True)
            kernel = masking.MaskKernel(Path(build, masking.LIBRARY.name))
    inputs = RandomInputs(GPU)
    for shape, subsets in [((3, 12, 20), (6, 0)), ((2, 512, 512), ALL_SUBSETS)]:
        photos, bits = inputs.draw_bytes(*shape, 3), inputs.draw_bytes(*shape, below=4) + 1
        out = inputs.draw_bytes(shape[0], len(subsets), *shape[1:], 3)
        job = masking.MaskJob.from_addresses(photos.data_ptr(), bits.data_ptr(), out.data_ptr(), shape, subsets)
        if IS_DRY_RUN:
            kernel.run_on_host(job)
        else:
            kernel.launch_job(job, torch.cuda.current_stream().cuda_stream)
        expected = torch.from_numpy(mask_subsets(photos.cpu().numpy(), bits.cpu().numpy(), subsets))
        report.run_check(f"{shape}, subsets {subsets}", partial(compute_relative_error, [out.cpu()], [expected]), 0)
