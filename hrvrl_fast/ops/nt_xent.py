"""Dispatch of `nt_xent` to a kernel or to its reference. `ops.reference.nt_xent` gives the formula."""

import torch
from torch import Tensor

from hrvrl_fast.ops.backends import Backend, should_use_kernel
from hrvrl_fast.ops.reference.nt_xent import nt_xent_reference


def nt_xent(
    first: Tensor, second: Tensor, negatives: Tensor, temperature: float = 0.1, backend: Backend = "auto"
) -> Tensor:
    """Compute the contrastive loss of unit vectors.

    Args:
        first: One view of each vascular instance, [n, d].
        second: The other view of the same instances, [n, d].
        negatives: The views of non-vascular instances, [m, d].
        temperature: The divisor of every similarity.
        backend: "auto" uses the Triton kernel on a GPU where the autotuner selects it. "triton" always uses the
            kernel, and "reference" never does.

    Returns:
        The mean loss over the 2n anchors, as an fp32 scalar.

    Raises:
        ValueError: If the shapes do not match.
        HrvrlError: If `backend` is unknown, or is "triton" on a device that cannot run the kernel.
    """
    if first.ndim != 2 or first.shape != second.shape or negatives.shape[1:] != first.shape[1:]:
        raise ValueError(f"expected [n, d], [n, d] and [m, d], not {first.shape}, {second.shape}, {negatives.shape}")
    if should_use_kernel(backend, "nt_xent", first.device, torch.float32, first.shape[1]):
        from hrvrl_fast.ops.gpu.nt_xent import nt_xent_kernel

        return nt_xent_kernel(first, second, negatives, temperature)
    return nt_xent_reference(first, second, negatives, temperature)
