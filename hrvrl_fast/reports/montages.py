"""The montage of one photograph in a report, as JPEG.

An explanation's montage is drawn in JPEG's own YCbCr 4:2:0 planes. The grey photograph under a map has no chroma, so
blending touches one full-size plane instead of three, and the encoder converts nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import simplejpeg

from hrvrl_fast.explain.maps import View, scale_signed_maps, weigh_signed_maps
from hrvrl_fast.explain.targets import Target
from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN
from hrvrl_fast.reports.colors import DIVERGING, HEAT, LEVELS, MEAN_GRAY_LEVEL, SIGNED_ZERO, Palette

PANEL_SIZE = 512  # an explanation also has four panels of half that size
OVERLAY_PANEL_SIZE = 640
BRIGHTNESS_SIZE = 64  # the resolution at which a photograph's mean brightness is measured
JPEG_QUALITY = 88
NEUTRAL_CHROMA = 128
VESSEL_OPACITY, VESSEL_BACKGROUND_OPACITY = 1.0, 0.4

Planes = Sequence[np.ndarray]  # luma [N, N], then blue and red chroma [N / 2, N / 2]

_LABEL_COLORS = np.zeros((256, 3), np.uint8)
_LABEL_COLORS[[ARTERY, VEIN, ARTERY | VEIN, UNKNOWN]] = (255, 40, 40), (0, 130, 255), (60, 220, 60), (255, 255, 255)


def _create_tables(palette: Palette) -> np.ndarray:
    """Return uint8 [4, 256]: each level's transparency, and its luma, blue and red chroma when blended over black."""
    luma, red, blue = cv2.cvtColor(palette.colors[None], cv2.COLOR_RGB2YCrCb)[0].T.astype(float)
    chroma = [NEUTRAL_CHROMA + (plane - NEUTRAL_CHROMA) * palette.opacity for plane in (blue, red)]
    return np.rint([255 * (1 - palette.opacity), luma * palette.opacity, *chroma]).astype(np.uint8)


_HEAT_TABLES, _DIVERGING_TABLES = _create_tables(HEAT), _create_tables(DIVERGING)
_VESSEL_TABLES = _create_tables(Palette(_LABEL_COLORS, np.where(LEVELS, VESSEL_OPACITY, VESSEL_BACKGROUND_OPACITY)))


def get_panel_titles(shares: Sequence[float] | np.ndarray, strength: float) -> dict[str, tuple[float, float]]:
    """Return the title of each panel of an explanation, with its top and left edges as fractions of the montage."""
    main_title = "Map of the whole photograph" if strength and not any(shares) else "Combined map"
    grid = {"Arteries and veins": (0, 4), "Artery map": (0, 5), "Vein map": (1, 4), "Background map": (1, 5)}
    cells = {"Photograph": (0, 0), main_title: (0, 2), **grid}
    return {title: (row / 2, column / 6) for title, (row, column) in cells.items()}


def _resize_square(image: np.ndarray, size: int) -> np.ndarray:
    """Area averaging is slow, so it is used only where bilinear sampling would skip pixels."""
    if len(image) == size:
        return image
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA if len(image) > 2 * size else cv2.INTER_LINEAR)


def _convert_to_gray(photo: np.ndarray, fundus: np.ndarray) -> np.ndarray:
    """Return the green channel, which shows vessels and lesions best, scaled to `MEAN_GRAY_LEVEL` inside `fundus`.

    `fundus` is a boolean square of any size.
    """
    green = cv2.extractChannel(photo, 1)
    mean = cv2.mean(cv2.resize(green, fundus.shape), fundus.view(np.uint8))[0]
    return cv2.convertScaleAbs(green, alpha=MEAN_GRAY_LEVEL / max(mean, 1))


def _convert_to_planes(photo: np.ndarray) -> Planes:
    _, red, blue = cv2.split(cv2.cvtColor(_resize_square(photo, len(photo) // 2), cv2.COLOR_RGB2YCrCb))
    return cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), blue, red


def _blend_map(gray: np.ndarray, levels: np.ndarray, tables: np.ndarray) -> Planes:
    """Blend the map `levels` over `gray`, by the `tables` of `_create_tables`."""
    transparency, luma, *chroma = tables
    if transparency.min() == 255:
        return gray, *np.full((2, len(gray) // 2, len(gray) // 2), NEUTRAL_CHROMA, np.uint8)
    levels = _resize_square(levels, len(gray))
    background = cv2.multiply(gray, cv2.LUT(levels, transparency), scale=1 / 255)
    half = _resize_square(levels, len(gray) // 2)
    return cv2.add(background, cv2.LUT(levels, luma)), *(cv2.LUT(half, table) for table in chroma)


def _draw_vessels(gray: np.ndarray, labels: np.ndarray) -> Planes:
    """Draw `labels` over `gray`. Labels are categories, so they are sampled, and their colours are averaged."""
    labels = cv2.resize(labels, gray.shape, interpolation=cv2.INTER_NEAREST)
    transparency, luma, *chroma = (cv2.LUT(labels, table) for table in _VESSEL_TABLES)
    blended = cv2.add(cv2.multiply(gray, transparency, scale=1 / 255), luma)
    return blended, *(_resize_square(plane, len(gray) // 2) for plane in chroma)


def _encode_montage(panels: Sequence[Planes]) -> bytes:
    luma, blue, red = map(cv2.hconcat, zip(*panels, strict=True))
    return simplejpeg.encode_jpeg_yuv_planes(luma, blue, red, JPEG_QUALITY)


def _get_map_layers(view: View, target: Target, strength: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the levels and the colour tables of the fused map and of the three regions' maps, on one scale."""
    if target.outcome == "value":
        parts = weigh_signed_maps(view.coarse, view.shares)
        scaled = scale_signed_maps(np.stack([parts.sum(0), *parts]), target.classifier.target_deviation)
        signed_levels = np.clip(np.rint(SIGNED_ZERO * (1 + scaled)), 0, 255).astype(np.uint8)
        return [(plane, _DIVERGING_TABLES) for plane in signed_levels]
    fused, *regions, whole = view.levels.values()
    main, main_scale = (fused, strength and strength / view.peak) if view.shares.any() else (whole, strength)
    scales = [main_scale, *(strength * view.shares)]
    tables = (_HEAT_TABLES.take(np.rint(scale * LEVELS).astype(np.intp), axis=1) for scale in map(float, scales))
    return list(zip([main, *regions], tables, strict=True))


def render_explanation_montage(view: View, target: Target, strength: float, lesions: np.ndarray | None = None) -> bytes:
    """Render the photograph, the fused map, and a 2 x 2 grid of the vessels and the three regions' maps.

    Args:
        view: The photograph and the maps of `target`.
        target: What the maps explain.
        strength: The position of the fused map's peak on the colour scale. A region's peak is its share of that.
            Without shares, the map of the whole photograph replaces the fused map.
        lesions: A mask on the frame of `view`, which is outlined on the fused map.
    """
    photo = _resize_square(view.photo, PANEL_SIZE)
    gray = _convert_to_gray(photo, replace(view.frame, size=BRIGHTNESS_SIZE).compute_fundus_mask())
    fused_layer, *region_layers = _get_map_layers(view, target, strength)
    fused = _blend_map(gray, *fused_layer)
    if lesions is not None:
        mask = (_resize_square(lesions, PANEL_SIZE) > 0).view(np.uint8)
        outline = cv2.dilate(mask, np.ones((3, 3), np.uint8)) > mask
        fused[0][outline] = 255
        for plane in fused[1:]:
            plane[outline[::2, ::2]] = NEUTRAL_CHROMA
    thumbnail = _resize_square(gray, PANEL_SIZE // 2)
    vessels = _draw_vessels(thumbnail, view.regions & np.uint8(ARTERY | VEIN))
    artery, vein, background = (_blend_map(thumbnail, *layer) for layer in region_layers)
    columns = (list(map(cv2.vconcat, zip(*pair, strict=True))) for pair in [(vessels, vein), (artery, background)])
    return _encode_montage([_convert_to_planes(photo), fused, *columns])


def render_segmentation_montage(photo: np.ndarray, fundus: np.ndarray, labels: list[np.ndarray]) -> bytes:
    """Render the RGB `photo` [S, S, 3], with its boolean `fundus` mask, and then each of `labels` [S, S] over it."""
    gray, sizes = _convert_to_gray(photo, fundus), (OVERLAY_PANEL_SIZE, *[OVERLAY_PANEL_SIZE // 2] * 2)
    overlays = (list(map(_resize_square, _draw_vessels(gray, plane), sizes)) for plane in labels)
    return _encode_montage([_convert_to_planes(_resize_square(photo, OVERLAY_PANEL_SIZE)), *overlays])
