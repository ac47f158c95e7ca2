"""`resampling.average_blocks` for RGB uint8 pixels. OpenCV vectorises only blocks of 2 x 2 pixels."""

import numpy as np

from hrvrl_fast.data import resampling
from hrvrl_fast.runtime.jit import jit_kernel

MAX_BLOCK_SIZE = 16  # whose sum fits 16 bits


@jit_kernel
def _average_blocks(rows: np.ndarray, block: int) -> np.ndarray:
    """Average `rows` [H, 3 W] by summing the rows of a block, and then pairs of sums 1, 2, 4 and 8 pixels apart."""
    (height, length), shift = rows.shape, 2 * int(np.log2(block))
    out = np.empty((-(-height // block), -(-length // (3 * block)), 3), np.uint8)
    sums, pairs = np.empty(3 * block * out.shape[1], np.uint16), np.empty(3 * block * out.shape[1], np.uint16)
    for y in range(len(out)):
        sums[:] = 0
        for top in range(block * y, block * (y + 1), 2):
            first, second = rows[min(top, height - 1)], rows[min(top + 1, height - 1)]
            for x in range(length):
                sums[x] += np.uint16(first[x]) + np.uint16(second[x])
        for x in range(length, len(sums)):
            sums[x] = sums[x - 3]
        for level in range(shift // 2):
            shifted = sums[3 << level :]
            for x in range(len(shifted)):
                pairs[x] = sums[x] + shifted[x]
            sums, pairs = pairs, sums
        for x in range(out.shape[1]):
            for channel in range(3):
                total = np.int64(sums[np.uint64(3 * block * x + channel)])
                out[y, x, channel] = (total + (1 << (shift - 1)) - 1 + (total >> shift & 1)) >> shift  # ties to even
    return out


def average_blocks(pixels: np.ndarray, block: int) -> np.ndarray:
    if block > MAX_BLOCK_SIZE:
        return resampling.average_blocks(pixels, block)
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    rows.flags.writeable = False  # some decoders return read-only arrays, and Numba compiles once for each array type
    return _average_blocks(rows, block)
