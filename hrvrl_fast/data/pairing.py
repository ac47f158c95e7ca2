"""Matching mask files to photographs by name, and orienting a mask like its photograph."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import cv2
import numpy as np

from hrvrl_fast.data.decoding import Source, open_image
from hrvrl_fast.data.framing import get_decoding_factor
from hrvrl_fast.data.images import OpenImage, apply_orientation
from hrvrl_fast.data.photos import PhotoFile, assign_output_stems, list_files, normalize_file_name, strip_extension
from hrvrl_fast.data.resampling import Raster
from hrvrl_fast.errors import HrvrlError

_SEPARATOR = re.compile(r"[_\-. ]")
_EYE_OR_NUMBER = re.compile(r"(\d+|left|right|l|r|od|os)(?![a-z])")  # such a suffix names another photograph


def find_files_by_photo(
    photos: Sequence[PhotoFile], directory: Path, extensions: Collection[str]
) -> list[dict[Path, str]]:
    """For each photograph, map the files under `directory` that have its name to their suffixes after that name.

    A file matches the longest name that it starts with, so `eye_1_av.png` belongs to `eye_1.jpg` rather than `eye.jpg`.
    Among photographs of one name, it matches the one with the most parent directory names in common. Raise `HrvrlError`
    if that is ambiguous.
    """
    if not directory.is_dir():
        raise HrvrlError(f"{directory}: no such directory of masks")
    # file name -> trailing parent directory names -> indices into `photos`
    owners: dict[str, dict[tuple[str, ...], set[int]]] = defaultdict(lambda: defaultdict(set))
    for index, (photo, stem) in enumerate(zip(photos, assign_output_stems(photos), strict=True)):
        for parents in _list_path_suffixes(photo.path.absolute().parent):
            for name in (photo.name, strip_extension(photo.name), stem):
                owners[normalize_file_name(name.rpartition("/")[2])][parents].add(index)

    matches: list[dict[Path, str]] = [{} for _ in photos]
    photo_paths = {photo.path.absolute() for photo in photos}
    photo_directory_names = {normalize_file_name(path.parent.name) for path in photo_paths}
    for path in list_files(directory, extensions):
        stem = normalize_file_name(path.stem)
        ends = [len(stem), *(match.start() for match in _SEPARATOR.finditer(stem))]
        end = max((end for end in ends if stem[:end] in owners), default=None)
        if end is None or _EYE_OR_NUMBER.match(stem[end + 1 :]) or path.absolute() in photo_paths:
            continue
        keys = _list_path_suffixes(path.parent.relative_to(directory))
        common_parents = next(key for key in keys if key in owners[stem[:end]])
        if keys[0] and not common_parents and keys[0][-1] in photo_directory_names:
            continue  # it is in another photograph's subdirectory
        indices = owners[stem[:end]][common_parents]
        if len({photos[index].path.parent for index in indices}) > 1:
            names = " and ".join(photos[index].name for index in sorted(indices)[:2])
            raise HrvrlError(f"{path}: fits both {names}; put the masks in subdirectories named as the photographs'")
        for index in indices:
            matches[index][path] = stem[end + 1 :]
    return matches


def _list_path_suffixes(path: Path) -> list[tuple[str, ...]]:
    """Return the trailing components of `path`, normalised, from all of them to none."""
    parts = tuple(map(normalize_file_name, path.parts))
    return [parts[start:] for start in range(len(parts) + 1)]


def select_unique_file(photo: PhotoFile, paths: Sequence[Path]) -> Path | None:
    """Return the only one of `paths`, preferring the subdirectory of `photo`. Raise `HrvrlError` if several remain."""
    parent_name = normalize_file_name(photo.path.parent.name)
    paths = [path for path in paths if normalize_file_name(path.parent.name) == parent_name] or paths
    if len(paths) > 1:
        raise HrvrlError(f"{photo.path}: both {paths[0]} and {paths[1]} could be its mask; remove or rename one")
    return paths[0] if paths else None


def align_mask(
    mask: np.ndarray, name: str, shape: tuple[int, int] | None, photo: Source | None, has_orientation: bool = False
) -> np.ndarray:
    """Orient the uint8 `mask` like `photo`. Raise `HrvrlError`, with `name`, if it cannot have the given `shape`.

    Some annotation tools apply a photograph's EXIF orientation and some ignore it. A mask without its own orientation
    tag (`has_orientation` is false) may therefore follow either. Its size decides, or else the detail that it covers.
    """
    candidates = [mask]
    image = None if photo is None or isinstance(photo, np.ndarray) else open_image(photo)
    if image and image.orientation != 1 and not has_orientation:
        candidates.append(apply_orientation(mask, image.orientation))
    shape = shape or (image.shape if image else None)
    candidates = [candidate for candidate in candidates if shape is None or candidate.shape == tuple(shape)]
    if shape and not candidates:
        raise create_size_error(name, mask.shape, shape)
    return _select_by_contrast(candidates, image) if image and len(candidates) > 1 else candidates[0]


def create_size_error(name: str, size: Sequence[int], shape: Sequence[int]) -> HrvrlError:
    """Create the error for annotation `name`, whose (height, width) is `size` instead of its photograph's `shape`."""
    return HrvrlError(f"{name}: made for {size[1]} x {size[0]} pixels, but its photograph is {shape[1]} x {shape[0]}")


def _select_by_contrast(masks: list[np.ndarray], image: OpenImage) -> np.ndarray:
    """Return the mask that covers the most local contrast, since vessels and lesions differ from their background."""
    factor = get_decoding_factor(min(image.shape))
    green = cv2.extractChannel(image.reduce_by(factor).pixels, 1)
    detail = cv2.absdiff(green, cv2.medianBlur(green, 31)).astype(np.float32)
    return max(masks, key=lambda mask: (Raster((mask > 0) * np.uint8(255)).reduce_by(factor).pixels * detail).sum())
