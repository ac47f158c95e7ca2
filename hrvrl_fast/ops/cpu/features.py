"""The instruction set extensions of the CPU that Numba compiles for."""

import numba  # before any of its submodules, which could deadlock with a worker thread that imports it too
import torch

_feature_string = getattr(numba.config, "CPU_FEATURES", None)  # NUMBA_CPU_FEATURES, which overrides the host's
_feature_string = numba.core.codegen.get_host_cpu_features() if _feature_string is None else _feature_string
FLAGS = {flag[1:] for flag in _feature_string.split(",") if flag.startswith("+")}

LANES = 16 if "avx512bw" in FLAGS else 8  # fp32 values in a vector
SUPPORTED = {"avx2", "fma"} <= FLAGS  # the kernels are correct on any CPU, but tiled for these
HAS_BF16 = "avx512bf16" in FLAGS
HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FLAGS
HAS_AMX = "amx-bf16" in FLAGS  # Intel's matrix units, which only PyTorch's own products use
PREFERS_INT8 = SUPPORTED and not HAS_AMX  # bf16 on AMX has a higher peak than int8 on vectors


def supports_dtype(dtype: torch.dtype) -> bool:
    """Return whether the fused kernels should run matrix products in `dtype` on this CPU."""
    use_bf16 = HAS_BF16 and not HAS_AMX
    return SUPPORTED and (dtype in (torch.float32, torch.int8) or (dtype == torch.bfloat16 and use_bf16))


def describe_features() -> dict[str, str]:
    """Return the lines that `hrvrl-fast doctor` prints for the CPU kernels."""
    if not SUPPORTED:
        return {"fused CPU kernels": "off: they need an x86 CPU with AVX2"}
    bf16 = "on, through PyTorch, which uses AMX" if HAS_AMX else "on"
    return {
        "fused CPU kernels": f"on, with {'AVX-512' if LANES == 16 else 'AVX2'}",
        "bf16 on the CPU": bf16 if HAS_BF16 else "off: the CPU has no bf16 dot product",
        "int8 on the CPU": "on request only: the CPU has AMX" if HAS_AMX else "on, for calibrated models",
    }
