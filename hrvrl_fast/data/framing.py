"""The position of a model's square input on a photograph, and resampling between the two."""

from dataclasses import dataclass

import numpy as np

from hrvrl_fast.data.bicubic import Span
from hrvrl_fast.data.fundus import Fundus
from hrvrl_fast.data.images import OpenImage
from hrvrl_fast.data.kernels import LoadingKernels, get_kernels
from hrvrl_fast.data.opacity import Axis
from hrvrl_fast.data.resampling import MIN_OVERSAMPLING, get_covered_slice, get_reduction_factor, resample_image
from hrvrl_fast.spec import ClassifierSpec, Framing


@dataclass(frozen=True)
class Frame:
    """A square of `size` pixels that covers `side` pixels of a photograph from (`left`, `top`), and may overhang it.

    The resampling methods take uint8, float32 or bool [H, W] or [H, W, C], and return the same type. They interpolate,
    so use `masks.apply_frame_to_labels` and `masks.restore_labels` for labels.
    """

    shape: tuple[int, int]  # the height and width of the upright, full-size photograph
    size: int
    left: float
    top: float
    side: float
    fundus: Fundus

    @classmethod
    def create_around(cls, fundus: Fundus, shape: tuple[int, int], framing: Framing, size: int) -> "Frame":
        """Position a square of `size` pixels by `framing`, on a photograph of `shape` that shows `fundus`."""
        if framing == "disc":
            (x, y), side = fundus.center, fundus.width
            return cls(shape, size, x - side / 2, y - side / 2, side, fundus)
        side = {"center": min, "pad": max}[framing](shape)
        return cls(shape, size, int((shape[1] - side) / 2), int((shape[0] - side) / 2), side, fundus)

    @property
    def step(self) -> float:
        """The width of one pixel of the square, in pixels of the photograph."""
        return self.side / self.size

    @property
    def content(self) -> tuple[int, int, int, int]:
        """The part of the square that the photograph covers: top, left, bottom, right."""
        rows = get_covered_slice(self.top, self.step, self.size, self.shape[0])
        columns = get_covered_slice(self.left, self.step, self.size, self.shape[1])
        return rows.start, columns.start, rows.stop, columns.stop

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Resample `image`, which has the photograph's height and width, to [size, size, ...]."""
        _check_shape(image, self.shape)
        return resample_image(image, (self.left, self.top), self.step, (self.size, self.size))

    def restore(self, square: np.ndarray, rows: range | None = None) -> np.ndarray:
        """Resample a map from the square to the photograph.

        Args:
            square: uint8, float32 or bool [size, size] or [size, size, C].
            rows: The rows of the photograph to return. The default is all of them.

        Returns:
            An array of the same type with the photograph's height and width. It is zero outside the square.

        Raises:
            ValueError: `square` has another height or width.
        """
        _check_shape(square, (self.size, self.size))
        rows = range(self.shape[0]) if rows is None else rows
        origin = (-self.left / self.step, (rows.start - self.top) / self.step)
        return resample_image(square, origin, 1 / self.step, (len(rows), self.shape[1]))

    def transfer_to(self, square: np.ndarray, other: "Frame") -> np.ndarray:
        """Resample `square`, [size, size, ...], to the `other` frame of the same photograph."""
        _check_shape(square, (self.size, self.size))
        origin = ((other.left - self.left) / self.step, (other.top - self.top) / self.step)
        return resample_image(square, origin, other.step / self.step, (other.size, other.size))

    def compute_fundus_mask(self, compiled: bool = False) -> np.ndarray:
        """Return bool [size, size], true on the fundus. `compiled` selects the Numba kernel."""
        return self.compute_opacity(get_kernels(compiled)) > 0

    def compute_opacity(self, kernels: LoadingKernels) -> np.ndarray:
        """Return uint8 [size, size]: 255 inside the fundus, falling to 0 at its edge."""
        x_axis, y_axis = (Axis(*map(float, axis)) for axis in self.get_axes())
        return kernels.draw_opacity(self.size, self.step, float(self.fundus.width), x_axis, y_axis)

    def get_axes(self) -> tuple[Axis, Axis]:
        """Return the coordinates of the square and the fundus along x and y."""
        (left, top, right, bottom), (x, y), radii = self.fundus.box, self.fundus.center, self.fundus.radii or (0, 0)
        return Axis(self.left, left, right, x, radii[0]), Axis(self.top, top, bottom, y, radii[1])


def _check_shape(image: np.ndarray, expected: tuple[int, int]) -> None:
    if image.shape[:2] != expected:
        raise ValueError(f"expected an image of {expected}, not {image.shape}")


def get_decoding_factor(side: float, size: int = ClassifierSpec.input_size) -> int:
    """Return the reduction factor at which to decode a fundus `side` pixels wide, for a square of `size` pixels.

    A classifier is sensitive to the alignment of the reduction's blocks, so its input is oversampled twice as much as a
    mask. That resolution loses no anatomy, so a larger square uses the same raster for as long as it suffices.
    """
    return get_reduction_factor(side / (MIN_OVERSAMPLING * max(size, 2 * min(size, ClassifierSpec.input_size))), 1)


def get_source_factor(frame: Frame, framing: Framing) -> int:
    """Return the reduction factor of the raster from which `frame` is resampled.

    `center` and `pad` use the full size, bit for bit as the HRVRL authors' classifiers were trained. Even a reduction
    by 2 moves a sensitive classifier's output beyond the tolerance.
    """
    return get_decoding_factor(frame.side, frame.size) if framing == "disc" else 1


def locate_span(frame: Frame, framing: Framing, start: float, factor: int) -> Span:
    """Return one axis of the window of `frame`, which begins `start` full-size pixels into a raster of `factor`."""
    if framing == "disc":
        return Span.create_around(start / factor, frame.side / factor, frame.size)
    return Span(int(start), int(frame.side), 0.0, float(frame.side))


def resample_frame(image: OpenImage, frame: Frame, framing: Framing, kernels: LoadingKernels) -> np.ndarray:
    """Return the square `frame` of `image`, RGB uint8 [size, size, 3]. `disc` blackens the surround."""
    raster = image.reduce_by(get_source_factor(frame, framing), kernels.average_blocks)
    x = locate_span(frame, framing, frame.left - raster.left, raster.factor)
    y = locate_span(frame, framing, frame.top - raster.top, raster.factor)
    pixels = kernels.resize_bicubic(raster.pixels, x, y, frame.size)
    if framing == "disc":
        kernels.apply_opacity(pixels, frame.compute_opacity(kernels))
    return pixels
