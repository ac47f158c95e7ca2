"""Lesion annotations: an image for each type of lesion, or shapes drawn in LabelMe."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from hrvrl_fast.data.file_types import EXTENSIONS
from hrvrl_fast.data.masks import open_mask
from hrvrl_fast.data.pairing import align_mask, create_size_error, find_files_by_photo, select_unique_file
from hrvrl_fast.data.photos import PhotoFile, normalize_file_name
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.files import read_json

LESION_TYPES = {"ma": "microaneurysms", "he": "haemorrhages", "ex": "hard exudates", "se": "soft exudates"}
MAX_LESION_FRACTION = 0.75  # of a mask's area
LINE_WIDTH, POINT_RADIUS = 10, 5  # in pixels, as in LabelMe's export


class LesionDirectory:
    """The annotations of `photos` under `directory`. Every method raises `HrvrlError` for an invalid file.

    A mask's lesion type is the suffix of its name (`eye_MA.png`), or else its subdirectory.
    """

    def __init__(self, directory: str | Path, photos: Sequence[PhotoFile]) -> None:
        self.directory = directory = Path(directory)
        self._mask_paths: dict[PhotoFile, dict[str, Path | None]] = {}
        self._labelme_paths: dict[PhotoFile, Path | None] = {}
        matches = find_files_by_photo(photos, directory, EXTENSIONS | {".json"})
        if not any(matches):
            raise HrvrlError(f"{directory}: no mask or LabelMe file here has the name of one of the photographs")
        for photo, files in zip(photos, matches, strict=True):
            paths_by_type = defaultdict(list)
            for path, suffix in files.items():
                has_type_directory = path.parent != directory and path.parent.name != photo.path.parent.name
                name = suffix or (normalize_file_name(path.parent.name) if has_type_directory else "lesions")
                paths_by_type["" if path.suffix.lower() == ".json" else LESION_TYPES.get(name, name)].append(path)
            self._labelme_paths[photo] = select_unique_file(photo, paths_by_type.pop("", []))
            self._mask_paths[photo] = {
                name: select_unique_file(photo, paths) for name, paths in sorted(paths_by_type.items())
            }

    def read_masks(self, photo: PhotoFile, shape: tuple[int, int]) -> dict[str, np.ndarray]:
        """Return a bool mask of `shape` for each lesion type that `photo` has a mask file or a LabelMe label for."""
        masks = {name: _read_mask(path, shape, photo.path) for name, path in self._mask_paths[photo].items() if path}
        for label, mask in self.read_shapes(photo, shape):
            masks[label] = masks.get(label, False) | mask
        return masks

    def read_shapes(self, photo: PhotoFile, shape: tuple[int, int]) -> list[tuple[str, np.ndarray]]:
        """Return the label and the bool mask, of `shape`, of each shape in the LabelMe file of `photo`."""
        path = self._labelme_paths[photo]
        return _read_labelme(path, shape) if path else []


def _read_mask(path: Path, shape: tuple[int, int], photo: Path) -> np.ndarray:
    """Any colour but black marks a lesion. Smoothed or compressed edges are thresholded at half of the maximum."""
    pixels, image = open_mask(path, str(path))
    red, green, blue = cv2.split(pixels)
    value = cv2.max(cv2.max(red, green), blue)
    foreground = (value > int(value.max()) // 2).view(np.uint8)
    if cv2.countNonZero((value > 8).view(np.uint8)) > MAX_LESION_FRACTION * value.size or _is_shaded(value):
        raise HrvrlError(f"{path}: not a lesion mask, which marks one type of lesion in one colour on black")
    return align_mask(foreground, str(path), shape, photo, has_orientation=image.orientation != 1).view(bool)


def _is_shaded(value: np.ndarray) -> bool:
    """Return whether over 10% of `value` lies between black and the foreground colour, as in a photograph."""
    sample = value[::8, ::8]
    return np.mean((sample > 16) & (sample < 0.85 * value.max())) > 0.1


def _read_labelme(path: Path, shape: tuple[int, int]) -> list[tuple[str, np.ndarray]]:
    document = read_json(path)
    try:
        annotated_shape = (int(document.get("imageHeight") or shape[0]), int(document.get("imageWidth") or shape[1]))
        if annotated_shape != tuple(shape):
            raise create_size_error(str(path), annotated_shape, shape)
        shapes = [(str(item["label"]).strip(), _draw_shape(item, shape)) for item in document["shapes"]]
    except (KeyError, IndexError, TypeError, ValueError, OSError) as error:
        raise HrvrlError(f"{path}: not a LabelMe file that can be read ({error!r})") from error
    return [(LESION_TYPES.get(normalize_file_name(label), label), mask) for label, mask in shapes]


def _draw_shape(item: dict[str, Any], shape: tuple[int, int]) -> np.ndarray:
    """Write only the shape's bounding box. The other zero pages stay unallocated, so hundreds of shapes are cheap."""
    points, shape_type = np.array(item["points"], float).reshape(-1, 2), item.get("shape_type") or "polygon"
    radius = math.dist(*points) if shape_type == "circle" else POINT_RADIUS
    margin = math.ceil(radius) + LINE_WIDTH
    left, top = np.clip(points.min(0) - margin, 0, shape[::-1]).astype(int).tolist()
    right, bottom = np.clip(points.max(0) + margin, 0, shape[::-1]).astype(int).tolist()
    points -= (left, top)
    canvas = Image.new("1", (right - left, bottom - top))
    draw, outline = ImageDraw.Draw(canvas), points.ravel().tolist()
    if shape_type in ("polygon", "oriented_rectangle"):
        draw.polygon(outline, fill=1, outline=1)
    elif shape_type == "rectangle":
        draw.rectangle([*points.min(0), *points.max(0)], fill=1)
    elif shape_type in ("line", "linestrip"):
        draw.line(outline, fill=1, width=LINE_WIDTH)
    elif shape_type in ("circle", "point", "points"):
        for center in points[:1] if shape_type == "circle" else points:
            draw.circle(center.tolist(), radius, fill=1)
    elif shape_type == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(item["mask"])), formats=["PNG"])
        canvas.paste(Image.fromarray(np.asarray(patch.convert("L")) > 0), tuple(points.min(0).astype(int).tolist()))
    else:
        raise ValueError(f"unknown shape type {shape_type}")
    mask = np.zeros(shape, bool)
    mask[top:bottom, left:right] = np.asarray(canvas.convert("L")) > 0
    return mask
