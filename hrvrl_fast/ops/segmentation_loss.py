"""Dispatch to a kernel or to its reference. `ops.reference.segmentation_loss` gives the formula."""

import torch
from torch import Tensor

from hrvrl_fast.ops.backends import Backend, should_use_kernel
from hrvrl_fast.ops.reference.segmentation_loss import segmentation_loss_reference


def segmentation_loss(
    logits: Tensor,
    labels: Tensor,
    distance: Tensor | None = None,
    distance_target: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the cross-entropy, Dice and distance loss of the artery, vein and vessel channels.

    Args:
        logits: [b, 3, H, W], with any strides.
        labels: Each pixel's label bits, uint8 [b, H, W].
        distance: Predicted distance maps [b, 3, h, w]. With None, the distance term is omitted.
        distance_target: Their targets, which are zero outside the vessels.
        backend: "auto" uses the Triton kernel on a GPU where the autotuner selects it. "triton" always uses the
            kernel, and "reference" never does.

    Returns:
        The loss, as an fp32 scalar.

    Raises:
        ValueError: If a type or a shape is invalid.
        HrvrlError: If `backend` is unknown, or is "triton" on a device that cannot run the kernel.
    """
    if labels.dtype != torch.uint8 or labels.ndim != 3 or logits.shape != (len(labels), 3, *labels.shape[1:]):
        raise ValueError(f"expected logits [b, 3, H, W] and uint8 labels [b, H, W], not {logits.shape}, {labels.shape}")
    if distance is not None and (
        distance_target is None or distance.shape != distance_target.shape or distance.shape[:-2] != logits.shape[:2]
    ):
        raise ValueError(f"expected distances [b, 3, h, w] and a target of their shape, not {distance.shape}")
    if should_use_kernel(backend, "segmentation_loss", logits.device, logits.dtype):
        from hrvrl_fast.ops.gpu.segmentation_loss import segmentation_loss_kernel

        return segmentation_loss_kernel(logits, labels, distance, distance_target)
    return segmentation_loss_reference(logits, labels, distance, distance_target)
