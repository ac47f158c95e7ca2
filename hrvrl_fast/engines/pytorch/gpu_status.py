"""The device's capabilities and autotuning results, for `doctor`."""

import itertools
import shutil

import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.models.folding import fold_encoder
from hrvrl_fast.ops.autotune import cache
from hrvrl_fast.ops.backends import resolve_backend
from hrvrl_fast.ops.devices import choose_device, get_unsupported_reason
from hrvrl_fast.runtime.plan import MIN_AUTOTUNE_INPUT_COUNT
from hrvrl_fast.spec import WIDTHS, ClassifierSpec


def _get_disabled_reason(device: torch.device) -> str | None:
    if device.type == "cuda":
        return "HRVRL_FAST_BACKEND is reference" if resolve_backend() == "reference" else get_unsupported_reason(device)
    if torch.cuda.is_available():
        return "the CPU was requested"
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA"
    return "PyTorch finds no NVIDIA GPU or driver; check with nvidia-smi"


def describe_device(name: str) -> dict[str, dict[str, str]]:
    """Return report sections for the device `name`: its properties, and each cached autotuning result."""
    device = choose_device(name)
    lines = {"in use": f"cpu, {torch.get_num_threads()} threads", "CUDA in PyTorch": torch.version.cuda or "none"}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        lines["in use"] = f"{device}, {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GB"
    if reason := _get_disabled_reason(device):
        return {"Device": lines | {"Triton kernels": f"off: {reason}"}}
    if resolve_backend() == "triton":
        return {"Device": lines | {"Triton kernels": "on without checks: HRVRL_FAST_BACKEND is set to triton"}}
    lines["Triton kernels"] = "on where they match the reference and are faster"
    lines["autotune cache"] = str(cache.get_autotune_directory(device))
    results = {result.case: str(result) for result in cache.load_all_cached(device)}
    hint = f"run `doctor --tune`, training, or a job of {MIN_AUTOTUNE_INPUT_COUNT:,} inputs"
    return {"Device": lines, "GPU kernels": results or {"not autotuned yet": hint}}


def autotune_encoder(name: str) -> None:
    """Discard the cached results of the device `name`, and autotune both encoder sizes at the default input size."""
    device = choose_device(name)
    if reason := _get_disabled_reason(device):
        raise HrvrlError(f"there is no GPU kernel to tune: {reason}")
    from hrvrl_fast.engines.pytorch.gpu_fused import CASE_BATCH_SIZES, create_autotune_cases
    from hrvrl_fast.ops.autotune import tuner

    shutil.rmtree(cache.get_autotune_directory(device), ignore_errors=True)
    side = ClassifierSpec.input_size
    for size, dtype, batch in itertools.product(WIDTHS, (torch.float16, torch.bfloat16), CASE_BATCH_SIZES):
        for case in create_autotune_cases(fold_encoder(Encoder(size)), dtype, (batch, side, side)).values():
            tuner.select_implementation(case, device)
