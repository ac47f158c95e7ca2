"""The encoder on a GPU, with each operation on the Triton kernel or eager implementation that the autotuner selects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hrvrl_fast.models.folding import FoldedEncoder, FoldedStage
from hrvrl_fast.ops.autotune import inference_cases, tuner
from hrvrl_fast.ops.autotune.case import AutotuneCase
from hrvrl_fast.ops.devices import DTYPE_NAMES
from hrvrl_fast.ops.gpu.stem import pack_stem
from hrvrl_fast.ops.reference.block import STEM_PATCH, Affine, stem_reference

CASE_BATCH_SIZES = (1, 8, 32)
MAX_CASE_PIXEL_COUNT = 32 * 512 * 512  # a larger batch ranks the kernels the same


def create_autotune_cases(
    folded: FoldedEncoder, dtype: torch.dtype, shape: tuple[int, int, int]
) -> dict[tuple[str, int], AutotuneCase]:
    """Return the cases for a batch `shape` (inputs, H, W), by operation and stage. Similar batch sizes share them."""
    input_count, height, width = shape
    nearest = min(CASE_BATCH_SIZES, key=lambda size: max(size / input_count, input_count / size))
    batch = max(min(nearest, MAX_CASE_PIXEL_COUNT // (height * width)), 1)
    maps = [
        (batch, height // (STEM_PATCH << index), width // (STEM_PATCH << index), len(stage.blocks[0].depthwise))
        for index, stage in enumerate(folded.stages)
    ]
    cases = {("stem", 0): inference_cases.create_stem_case((batch, height, width, maps[0][3]), dtype)}
    for index, size in enumerate(maps):
        if index:
            cases["downsample", index] = inference_cases.create_downsample_case(maps[index - 1], dtype)
        cases["block", index] = inference_cases.create_block_case(size, dtype)
    return cases


def _convert_stage(stage: FoldedStage, dtype: torch.dtype) -> FoldedStage:
    downsample = stage.downsample and Affine(stage.downsample.weight.to(dtype), stage.downsample.bias)
    return FoldedStage(downsample, tuple(inference_cases.convert_block(weights, dtype) for weights in stage.blocks))


class TritonBackend:
    """`folded` in a 16-bit `dtype`, on the implementations that `backend` selects for batches of `shape`."""

    def __init__(self, folded: FoldedEncoder, dtype: torch.dtype, shape: tuple[int, int, int], backend: str) -> None:
        cases, device = create_autotune_cases(folded, dtype, shape), folded.stem.norm_weight.device
        self._operations = {key: tuner.select_implementation(case, device, backend) for key, case in cases.items()}
        kernel_count = sum(self._operations[key] is not case.eager for key, case in cases.items())
        self.name, self.precision = f"Triton kernels for {kernel_count} of {len(cases)} operations", DTYPE_NAMES[dtype]
        self.dtype, self._stem = dtype, pack_stem(folded.stem)
        self._stages = [_convert_stage(stage, dtype) for stage in folded.stages]

    @torch.inference_mode()
    def __call__(self, photos: Tensor, regions: Tensor | None, subsets: Sequence[int]) -> Tensor:
        x = self._operations["stem", 0](photos, regions, subsets, self._stem)
        for index in range(len(self._stages)):
            x = self._run_stage(index, x)
        return x.float()

    @torch.inference_mode()
    def compute_pyramid(self, x: Tensor) -> list[Tensor]:
        """Map normalised pixels `x` [B, H, W, 3] to the maps after the stem and after each stage.

        They are in the residual stream's type, which is fp16 for fp16 and fp32 for bf16.
        """
        maps = [stem_reference(x, self._stem.source).to(inference_cases.get_stream_dtype(self.dtype))]
        for index in range(len(self._stages)):
            maps.append(self._run_stage(index, maps[-1]))
        return maps

    def _run_stage(self, index: int, x: Tensor) -> Tensor:
        if downsample := self._stages[index].downsample:
            x = self._operations["downsample", index](x, downsample)
        for weights in self._stages[index].blocks:
            x = self._operations["block", index](x, weights)
        return x
