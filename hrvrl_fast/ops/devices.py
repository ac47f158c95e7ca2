"""Device selection and capabilities."""

import importlib.util
import os

import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_world

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def choose_device(name: str = "auto") -> torch.device:
    """Return the device for `name`: auto, cpu, cuda or cuda:N. "auto" is this rank's GPU if there is one.

    Raises:
        HrvrlError: If `name` is unknown, or its GPU is not available.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device_type, _, index = ("cuda" if name == "auto" else name).partition(":")
    if device_type != "cuda" or (index and not index.isdecimal()):
        raise HrvrlError(f"unknown device {name!r}; choose auto, cpu, cuda or cuda:N")
    device_index = int(index) if index else get_world().local_rank
    if device_index >= (count := torch.cuda.device_count()):
        raise HrvrlError(f"cuda:{device_index} is not available: PyTorch sees {count} GPUs; use --device cpu")
    return torch.device("cuda", device_index)


def get_native_dtype(device: torch.device) -> torch.dtype:
    """Return the 16-bit type that `device` multiplies in hardware, or fp32 where emulation would be slower."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def get_unsupported_reason(device: torch.device) -> str | None:
    """Return why no Triton kernel can run on `device`, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (it exists for Linux only)"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        return "the device is not a GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or more"
    return None


def can_run_kernels(backend: str, device: torch.device) -> bool:
    """Return whether `backend` allows Triton kernels and `device` supports them.

    Raises:
        HrvrlError: If `backend` is "triton" and `device` does not support them.
    """
    reason = get_unsupported_reason(device)
    if backend == "triton" and reason:
        raise HrvrlError(f"the Triton kernels cannot run on {device}: {reason}")
    return backend != "reference" and not reason
