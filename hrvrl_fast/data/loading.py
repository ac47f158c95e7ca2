"""From a photograph to a model's input: the one preprocessing that training, prediction and every engine share."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from hrvrl_fast.data.crops import CropUploader, upload_frames
from hrvrl_fast.data.decoding import Source, open_image
from hrvrl_fast.data.framing import Frame, get_decoding_factor, resample_frame
from hrvrl_fast.data.fundus import find_fundus
from hrvrl_fast.data.gate import check_gradable
from hrvrl_fast.data.images import OpenImage
from hrvrl_fast.data.kernels import get_kernels
from hrvrl_fast.spec import Framing

__all__ = ["Framed", "Source", "load_framed", "load_framings"]


class Framed(NamedTuple):
    """A model's input, RGB uint8 `pixels` [size, size, 3], and the `frame` that positions it on the photograph."""

    pixels: np.ndarray
    frame: Frame


def load_framed(source: Source, framing: Framing, size: int, gate: bool = True, compiled: bool = False) -> Framed:
    """Decode a photograph, locate its fundus and crop a model's input. It is thread-safe.

    Args:
        source: An image file as a path, bytes or a binary file object; a PIL image; or an RGB uint8 array [H, W, 3].
        framing: "disc", "center" or "pad".
        size: The side of the square, in pixels.
        gate: Whether to refuse an image that is blank, too small, too dark or in BGR order.
        compiled: Whether to use the Numba kernels. They give the same result faster, but take time to import.

    Returns:
        The pair (`pixels`, `frame`).

    Raises:
        UnreadableError: `source` cannot be decoded. The message is the reason, without the path.
        UngradableError: The image holds several photographs, or `gate` is true and it fails a rule.
    """
    return load_framings(source, [(framing, size)], gate, compiled)[0]


def load_framings(
    source: Source | OpenImage,
    framings: Sequence[tuple[Framing, int]],
    gate: bool = True,
    compiled: bool = False,
    modalities: Collection[str] | None = None,
    upload_crop: CropUploader | None = None,
) -> list[Framed]:
    """Decode `source` once, and return the result of `load_framed` for each (framing, size) in `framings`.

    `gate` also refuses grey and red-free images that `modalities` does not list. None accepts them.
    With `upload_crop`, `pixels` may be lazy: give engines a list of them, or read them with `np.asarray`.
    """
    image, kernels = open_image(source), get_kernels(compiled)
    # The fundus is located and checked at a fixed scale, so neither result depends on `framings`.
    raster = image.reduce_by(get_decoding_factor(min(image.shape)), kernels.average_blocks)
    fundus = find_fundus(raster, image.shape, kernels)
    if gate:
        check_gradable(raster, fundus, kernels, modalities)
    keys = list(dict.fromkeys(framings))
    frames = [(Frame.create_around(fundus, image.shape, framing, size), framing) for framing, size in keys]
    squares = upload_frames(image, frames, kernels, upload_crop) if upload_crop else None
    squares = squares or [resample_frame(image, frame, framing, kernels) for frame, framing in frames]
    return [Framed(squares[index], frames[index][0]) for index in map(keys.index, framings)]
