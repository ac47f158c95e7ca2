"""The encoder on the fused CPU kernels."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.models.folding import FoldedEncoder
from hrvrl_fast.ops.cpu import forward
from hrvrl_fast.ops.cpu.matmul import pack_linear
from hrvrl_fast.ops.cpu.memory import BufferPool
from hrvrl_fast.ops.cpu.quantization import Observer, QuantizedLayer
from hrvrl_fast.ops.cpu.threads import Launcher, map_on_kernel_threads
from hrvrl_fast.ops.cpu.tiles import pack_taps
from hrvrl_fast.ops.devices import DTYPES
from hrvrl_fast.ops.reference.block import BlockWeights, depthwise_norm_reference
from hrvrl_fast.regions import normalize_pixels
from hrvrl_fast.spec import STRIDE

GELU_LOWER_BOUND = -0.17


class CpuBackend:
    """The encoder `folded`, packed for matrix products in `precision`: "fp32", "bf16" or "int8".

    int8 needs `quantized_layers`, from `quantize_encoder`. Its downsampling layers and its first `fp32_block_count`
    blocks run in fp32 on every CPU.
    """

    name = "fused CPU kernels"

    def __init__(
        self,
        folded: FoldedEncoder,
        precision: str,
        quantized_layers: Sequence[QuantizedLayer] = (),
        fp32_block_count: int = 0,
    ) -> None:
        self.precision, self.buffer_pool = precision, BufferPool()
        dtype, weights = DTYPES.get(precision, torch.float32), _list_blocks(folded)
        blocks = (
            _pack_quantized_block(block, *quantized_layers[2 * index : 2 * index + 2])
            if precision == "int8" and index >= fp32_block_count
            else forward.pack_block(block, dtype)
            for index, block in enumerate(weights)
        )
        self.stem, self._width = forward.pack_stem(folded.stem), len(weights[-1].depthwise)
        self._stages = [
            (stage.downsample and pack_linear(*stage.downsample, dtype), [next(blocks) for _ in stage.blocks])
            for stage in folded.stages
        ]

    def compute_pyramid(self, x: np.ndarray, launcher: Launcher) -> list[np.ndarray]:
        """Return the stem's output `x` [1, H / 4, W / 4, C], followed by the feature map after each stage."""
        maps = [x]
        for downsample, blocks in self._stages:
            if downsample:
                x = forward.run_downsample(x, downsample, launcher)
            for block in blocks:
                x = forward.run_block(x, block, launcher)
            maps.append(x)
        return maps

    def __call__(self, photos: Tensor, regions: Tensor | None, subsets: Sequence[int]) -> Tensor:
        """Encode uint8 `photos` [B, H, W, 3], with region bits [B, H, W], to fp32 [B * len(subsets), h, w, D]."""
        pixels, bits = photos.contiguous().numpy(), None if regions is None else regions.contiguous().numpy()
        count, height, width, _ = pixels.shape
        maps = np.empty((count * len(subsets), height // STRIDE, width // STRIDE, self._width), np.float32)

        def encode_input(index: int, launcher: Launcher) -> None:
            photo, subset = divmod(index, len(subsets))
            photo_bits = None if bits is None else bits[photo]
            x = forward.run_stem(pixels[photo], self.stem, launcher, photo_bits, int(subsets[subset]))
            maps[index] = self.compute_pyramid(x, launcher)[-1]

        map_on_kernel_threads(encode_input, len(maps), self.buffer_pool)
        return torch.from_numpy(maps)


def _list_blocks(folded: FoldedEncoder) -> list[BlockWeights]:
    return [block for stage in folded.stages for block in stage.blocks]


def quantize_encoder(folded: FoldedEncoder, inputs: np.ndarray) -> list[QuantizedLayer]:
    """Quantise the two linear layers of each block, for network `inputs` (uint8 [n, H, W, 3], already masked)."""
    observers, layers = _observe_activations(folded, inputs), []
    for block in _list_blocks(folded):
        normed, hidden = observers[id(block)]
        layers += [normed.quantize_layer(block.expand), hidden.quantize_layer(block.project, GELU_LOWER_BOUND)]
    return layers


def _observe_activations(folded: FoldedEncoder, inputs: np.ndarray) -> dict[int, tuple[Observer, Observer]]:
    """Return the observers of each block's two linear layers, keyed by the `id` of the block's weights."""
    observers: dict[int, tuple[Observer, Observer]] = defaultdict(lambda: (Observer(), Observer()))

    def observe_block(x: Tensor, weights: BlockWeights, dtype: torch.dtype, drop_path_scale: Tensor | None) -> Tensor:
        normed = depthwise_norm_reference(x, weights.depthwise, weights.depthwise_bias, dtype)
        hidden = functional.gelu(weights.expand(normed))
        for observer, values in zip(observers[id(weights)], (normed, hidden), strict=True):
            observer.record_inputs(values)
        return x + weights.project(hidden)

    for pixels in inputs:
        folded.compute_pyramid(torch.from_numpy(normalize_pixels(pixels[None])), torch.float32, observe_block)
    return observers


def _pack_quantized_block(weights: BlockWeights, expand: QuantizedLayer, project: QuantizedLayer) -> forward.Block:
    taps = pack_taps(weights.depthwise, weights.depthwise_bias)
    return forward.Block(taps, expand.pack_weights(weights.expand), project.pack_weights(weights.project))
