"""ConvNeXt without its last stage. The modules only hold parameters; `folding` and `ops.block` compute."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from hrvrl_fast.models.folding import BlockFunction, fold_encoder
from hrvrl_fast.ops.block import run_training_block
from hrvrl_fast.ops.reference.block import KERNEL_SIZE, STEM_PATCH, block_reference
from hrvrl_fast.spec import DEPTHS, NORM_EPS, WIDTHS, Size

OMITTED_BLOCK_COUNTS = {"tiny": 3, "atto": 2}  # blocks in the full ConvNeXt's last stage


class Stem(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, width, STEM_PATCH, STEM_PATCH)
        self.norm = nn.LayerNorm(width, NORM_EPS)


class Downsample(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(input_width, NORM_EPS)
        self.conv = nn.Conv2d(input_width, width, 2, 2)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((width,), 1e-6))
        self.depthwise = nn.Conv2d(width, width, KERNEL_SIZE, padding=KERNEL_SIZE // 2, groups=width)
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.expand = nn.Linear(width, 4 * width)
        self.project = nn.Linear(4 * width, width)


class Stage(nn.Module):
    def __init__(self, input_width: int | None, width: int, depth: int) -> None:
        super().__init__()
        self.downsample = Downsample(input_width, width) if input_width else None
        self.blocks = cast(Sequence[Block], nn.ModuleList(Block(width) for _ in range(depth)))


class Encoder(nn.Module):
    """Map normalised pixels [B, H, W, 3] to an fp32 feature map [B, H / 16, W / 16, D].

    `size` selects the widths and depths. Matrix products use the type that `torch.autocast` sets, or else the
    parameters' 16-bit type, or else fp32.
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size
        widths = WIDTHS[size]
        self.stem = Stem(widths[0])
        self.stages = cast(Sequence[Stage], nn.ModuleList(map(Stage, (None, *widths), widths, DEPTHS[size])))
        self.drop_path_rates: list[float] = []

    def randomize_parameters(self) -> None:
        """Apply ConvNeXt's initialisation: truncated normal weights and zero biases."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(cast(Tensor, module.bias))

    def set_drop_path(self, rate: float) -> None:
        """Set drop path rates that rise linearly from 0 at the first block to `rate` at the full ConvNeXt's last."""
        block_count = sum(DEPTHS[self.size])
        last_index = block_count + OMITTED_BLOCK_COUNTS[self.size] - 1
        self.drop_path_rates = [rate * index / last_index for index in range(block_count)]

    def get_layers(self) -> list[nn.Module]:
        """Return the stem, the downsampling layers and the blocks, in execution order."""
        return [module for module in self.modules() if isinstance(module, Stem | Downsample | Block)]

    def compute_pyramid(self, x: Tensor, run_block: BlockFunction | None = None) -> list[Tensor]:
        """Return the fp32 feature maps [B, h, w, C] after the stem and each stage, for normalised pixels `x`.

        By default, `run_block` is the fused kernels in training mode, and the reference in evaluation mode.
        """
        device, dtype = x.device.type, self.stem.conv.weight.dtype
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        dtype = torch.float32 if dtype == torch.float64 else dtype
        drop_path_scales = [
            torch.empty(len(x), device=x.device).bernoulli_(1 - rate) / (1 - rate) if rate else None
            for rate in (self.drop_path_rates if self.training else ())
        ]
        run_block = run_block or (run_training_block if self.training else block_reference)
        with torch.autocast(device, enabled=False):
            return fold_encoder(self).compute_pyramid(x, dtype, run_block, drop_path_scales)

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_pyramid(x)[-1]

    @staticmethod
    def pool_features(feature_map: Tensor) -> Tensor:
        """Average `feature_map` [B, h, w, D] to the fp32 embedding [B, D]."""
        return feature_map.float().mean((1, 2))
