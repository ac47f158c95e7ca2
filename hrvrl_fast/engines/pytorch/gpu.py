"""Creation of the encoder's GPU backend from an execution plan."""

import torch

from hrvrl_fast.engines.pytorch.backends import EagerBackend, EncoderBackend
from hrvrl_fast.engines.pytorch.gpu_graphs import CudaGraphBackend, GraphRecorder
from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.ops.autotune import cache
from hrvrl_fast.ops.backends import resolve_backend
from hrvrl_fast.ops.devices import DTYPES, can_run_kernels
from hrvrl_fast.runtime.plan import ExecutionPlan


def create_gpu_backend(
    encoder: Encoder, precision: str, device: torch.device, shape: tuple[int, int, int], plan: ExecutionPlan
) -> EncoderBackend:
    """Return the backend that `plan.backend` and `plan.cuda_graphs` specify.

    Args:
        encoder: The encoder, on `device`.
        precision: "fp16", "bf16" or "fp32". The kernels need 16 bits, so "fp32" always runs eagerly.
        device: The GPU.
        shape: The batch (inputs, H, W) for which kernels are selected. The backend accepts any other shape too.
        plan: With `cuda_graphs`, calls with one photograph get their own kernels, and replay a graph.
    """
    eager, name = EagerBackend(encoder, DTYPES[precision]), resolve_backend(plan.backend)
    is_allowed = precision != "fp32" and can_run_kernels(name, device)

    def create_backend(batch_size: int) -> EncoderBackend:
        # With an empty cache, "cached" would import Triton only to select every eager operation.
        if not is_allowed or (name == "cached" and not cache.load_all_cached(device)):
            return eager
        from hrvrl_fast.engines.pytorch.gpu_fused import TritonBackend

        return TritonBackend(eager.folded, eager.dtype, (batch_size, *shape[1:]), name)

    backend = create_backend(shape[0])
    return CudaGraphBackend(backend, lambda: create_backend(1), GraphRecorder(device)) if plan.cuda_graphs else backend
