"""The segmenter on the fused CPU kernels."""

from typing import Any

import numpy as np
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hrvrl_fast.engines.pytorch.cpu import CpuBackend
from hrvrl_fast.models.folding import FoldedEncoder
from hrvrl_fast.models.segmenter import VESSEL_TYPE_COUNT, Segmenter
from hrvrl_fast.ops.cpu.contrast import compute_local_contrast
from hrvrl_fast.ops.cpu.decoder import Conv, compute_probabilities, normalize_maps, pack_conv, run_conv
from hrvrl_fast.ops.cpu.forward import pack_stem, run_stem
from hrvrl_fast.ops.cpu.threads import Launcher, map_on_kernel_threads
from hrvrl_fast.ops.devices import DTYPES


class CpuSegmenter:
    """The decoder `segmenter` on `encoder`, the packed form of `folded`. A call ignores any context stream."""

    def __init__(self, encoder: CpuBackend, folded: FoldedEncoder, segmenter: Segmenter) -> None:
        def pack_layer(layer: Any, map_count: int = 1) -> Conv:
            relu = not hasattr(layer, "weight")  # a sequence of a convolution, BatchNorm and ReLU
            conv = fuse_conv_bn_eval(layer[0], layer[1]) if relu else layer
            return pack_conv(conv.weight, conv.bias, relu, DTYPES[encoder.precision], map_count)

        self._encoder, self._local_contrast = encoder, segmenter.local_contrast
        self._stem, self._out = pack_stem(folded.stem, from_bytes=not self._local_contrast), pack_layer(segmenter.out)
        levels = (segmenter.middle, 1), (segmenter.fine, 2)
        self._levels = [(pack_layer(up.coarse), pack_layer(up.skip, count), pack_layer(up.mix)) for up, count in levels]

    def __call__(self, photos: np.ndarray) -> list[np.ndarray]:
        """Return the artery, vein and vessel probabilities, fp32 [3, H, W], of each of uint8 `photos` [B, H, W, 3]."""
        photos, pool = np.ascontiguousarray(photos), self._encoder.buffer_pool
        return map_on_kernel_threads(lambda i, launcher: self._segment_photo(photos[i], launcher), len(photos), pool)

    def compute_pyramid(self, photo: np.ndarray, thread_count: int) -> list[np.ndarray]:
        """Return the encoder's four feature maps, fp32 [1, h, w, C], for uint8 `photo` [H, W, 3]."""
        launcher = Launcher(thread_count, self._encoder.buffer_pool)
        pixels = compute_local_contrast(photo, launcher.allocate) if self._local_contrast else photo
        return self._encoder.compute_pyramid(run_stem(pixels, self._stem, launcher), launcher)

    def _segment_photo(self, photo: np.ndarray, launcher: Launcher) -> np.ndarray:
        stem, first, second, last = self.compute_pyramid(photo, launcher.thread_count)
        dtype = self._out.panels.dtype
        x = normalize_maps([last], dtype, launcher)
        for (coarse, skip, mix), maps in zip(self._levels, ([second], [stem, first]), strict=True):
            x = run_conv(x, coarse, np.float32, launcher)
            x = run_conv(normalize_maps(maps, dtype, launcher), skip, dtype, launcher, coarse=x)
            x = run_conv(x, mix, dtype, launcher)
        return compute_probabilities(run_conv(x, self._out, np.float32, launcher), VESSEL_TYPE_COUNT, launcher)
