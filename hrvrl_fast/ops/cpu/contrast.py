"""`ops.reference.contrast` for uint8 pixels. OpenCV computes the gains on a coarse grid, and a kernel applies them."""

import cv2
import numpy as np

from hrvrl_fast.ops.cpu.memory import Allocator
from hrvrl_fast.ops.cpu.simd import jit
from hrvrl_fast.ops.reference.contrast import CONTRAST_GAIN, CONTRAST_LIMIT, DARK_OFFSET, POOL_SIZE, WINDOW_SIZE
from hrvrl_fast.runtime.jit import jit_kernel

_DARK, _GAIN, _LIMIT = map(np.float32, (255 * DARK_OFFSET, CONTRAST_GAIN, CONTRAST_LIMIT))


@jit
def get_bilinear_taps(index: int, scale: int, length: int) -> tuple[int, int, np.float32]:
    """Return the two source indices and the second's weight, for output `index` when upsampling by `scale`."""
    position = max((index + 0.5) / scale - 0.5, 0.0)
    return int(position), min(int(position) + 1, length - 1), np.float32(position - int(position))


@jit_kernel
def _apply_gains(photo: np.ndarray, gains: np.ndarray, out: np.ndarray) -> None:
    for y in range(len(photo)):
        above, below, weight = get_bilinear_taps(y, POOL_SIZE, len(gains))
        for x in range(photo.shape[1]):
            gain = gains[above, x] + weight * (gains[below, x] - gains[above, x])
            out[y, x] = min(max(gain * (np.float32(photo[y, x]) + _DARK) - _GAIN, -_LIMIT), _LIMIT)


def compute_local_contrast(photo: np.ndarray, allocate: Allocator) -> np.ndarray:
    """Convert `photo`, uint8 [H, W, 3] with H and W multiples of POOL_SIZE, to its float32 local contrast."""
    width = photo.shape[1]
    row_sums = photo.reshape(-1, POOL_SIZE, width, 3).sum(1, np.uint16).astype(np.float32)
    means = cv2.resize(row_sums, (width // POOL_SIZE, len(row_sums)), interpolation=cv2.INTER_AREA) / POOL_SIZE + _DARK
    window = WINDOW_SIZE, WINDOW_SIZE
    sums, counts = (cv2.blur(x, window, borderType=cv2.BORDER_CONSTANT) for x in (means, np.ones_like(means)))
    gains, out = cv2.resize(_GAIN * counts / sums, (width, len(means))), allocate(photo.shape, np.float32)
    _apply_gains(*(x.reshape(len(x), -1) for x in (photo, gains, out)))
    return out
