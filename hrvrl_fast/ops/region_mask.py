"""Dispatch of `region_mask` to a kernel or to its reference. `ops.reference.region_mask` gives the formula."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hrvrl_fast.ops.backends import Backend, should_use_kernel
from hrvrl_fast.ops.reference.region_mask import check_inputs, region_mask_reference
from hrvrl_fast.regions import WHOLE


def region_mask(
    photos: Tensor,
    regions: Tensor | None = None,
    subsets: Sequence[int] = (WHOLE,),
    dtype: torch.dtype = torch.float32,
    backend: Backend = "auto",
) -> Tensor:
    """Black out the pixels outside each subset of regions, and normalise the result.

    Args:
        photos: RGB pixels, uint8 [B, H, W, 3].
        regions: Each pixel's region bits, uint8 [B, H, W]. With None, every pixel is background.
        subsets: S bitmasks from 0 to 7, at most eight. A pixel is visible if it has a bit of the subset.
        dtype: The type of the result.
        backend: "auto" uses the Triton kernel on a GPU where the autotuner selects it. "triton" always uses the
            kernel, and "reference" never does.

    Returns:
        Network inputs [B S, H, W, 3], with the subsets of a photograph adjacent.

    Raises:
        ValueError: If a type, a shape or a subset is invalid.
        HrvrlError: If `backend` is unknown, or is "triton" on a device that cannot run the kernel.
    """
    check_inputs(photos, regions, subsets)
    if should_use_kernel(backend, "region_mask", photos.device, dtype):
        from hrvrl_fast.ops.gpu.region_mask import region_mask_kernel

        return region_mask_kernel(photos, regions, list(subsets), dtype)
    return region_mask_reference(photos, regions, subsets, dtype)
