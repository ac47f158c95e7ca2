"""Finding photographs on disk, and assigning them and their outputs names that never collide."""

import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hrvrl_fast.data.earlier_outputs import separate_outputs
from hrvrl_fast.data.file_types import EXTENSIONS, has_image_suffix, may_be_photo
from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.files import path_exists
from hrvrl_fast.runtime.progress import log

# Metadata and thumbnails of operating systems, deleted files, and files that `write_atomically` has not finished.
_SYSTEM_NAME = re.compile(
    r"__MACOSX|@eaDir|\$RECYCLE\.BIN|DICOMDIR|(?i:thumbs\.db)|\._.*|\.trashed-.*|\..*\.partial\.\w+", re.DOTALL
)
_UNSAFE_CHARACTER = re.compile(r'[\x00-\x1f<>:"\\|?*]')  # in a file name, on some system
MAX_STEM_BYTES = 200  # leaves room for a suffix within the usual 255


@dataclass(frozen=True, slots=True)
class PhotoFile:
    """An input file, and its name in the outputs."""

    path: Path
    name: str  # unique among the photographs found together; the text of the `image` column


def find_photos(inputs: Iterable[str | Path]) -> list[PhotoFile]:
    """Return the files in `inputs` and every possible photograph under its directories, each once, sorted by name.

    A name is the path relative to the deepest directory that contains every input. Whatever is skipped is logged. Raise
    `HrvrlError` if an input is missing or cannot be listed, or if there is no photograph.
    """
    input_paths = [Path(item) for item in inputs]
    roots = []
    candidates: list[Path] = []
    skipped: list[Path] = []
    for path in input_paths:
        if not path_exists(path):
            raise HrvrlError(f"{path}: no such file or directory")
        is_directory = path.is_dir()
        roots.append(os.path.abspath(path if is_directory else path.parent))
        files, ignored = _walk_directory(path) if is_directory else ([], [path]) if _is_ignored(path) else ([path], [])
        skipped += ignored
        for file in files:
            (candidates if not is_directory or may_be_photo(file) else skipped).append(file)
    candidates, outputs = separate_outputs(candidates)
    if not candidates:
        location = ", ".join(map(str, input_paths[:3])) or "the input"
        detail = ", only outputs of hrvrl-fast" if outputs else " (JPEG, PNG, TIFF, PPM, BMP, WebP or DICOM)"
        raise HrvrlError(f"{location}: no photographs found{detail}")

    root = os.path.commonpath(roots)
    paths, links = _deduplicate_paths(candidates, root)
    photos = {_get_relative_name(path, root): path for path in paths}
    groups = {"not photographs": skipped, "earlier outputs": outputs, "links to files that are already listed": links}
    for description, group in groups.items():
        if names := sorted({_get_relative_name(path, root) for path in group} - photos.keys()):
            names.sort(key=lambda name: name.startswith(".") or "/." in name)  # the line lists hidden files last
            log.info("Skipped as %s: %s", description, format_names(names))
            log.debug("All %d skipped: %s", len(names), names)
    return [PhotoFile(photos[name], name) for name in sorted(photos)]


def _deduplicate_paths(paths: Iterable[Path], root: str) -> tuple[list[Path], list[Path]]:
    """Return one of `paths` for each file, and the others. A path with no symbolic link below `root` is preferred."""
    resolve_directory, aliases = functools.cache(os.path.realpath), defaultdict(list)
    for path in paths:
        parent, name = os.path.split(os.path.realpath(path) if path.is_symlink() else path)
        aliases[os.path.join(resolve_directory(parent), name)].append(path)
    for target, group in aliases.items():
        if len(group) > 1:
            direct_path = os.path.normpath(os.path.join(root, os.path.relpath(target, resolve_directory(root))))
            group.sort(key=lambda path: (os.path.abspath(path) != direct_path, os.path.abspath(path)))
    return [group[0] for group in aliases.values()], [path for group in aliases.values() for path in group[1:]]


def list_files(directory: Path, extensions: Collection[str]) -> list[Path]:
    """Return the files under `directory` with one of the lowercase `extensions`, ignoring case and following links."""
    return sorted(path for path in _walk_directory(directory)[0] if path.suffix.lower() in extensions)


def _walk_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the files under `directory`, following links, and the hidden or system files and directories it omits."""

    def raise_listing_error(error: OSError) -> None:
        raise HrvrlError(f"{error.filename}: cannot be listed ({error.strerror})") from error

    files: list[Path] = []
    ignored: list[Path] = []
    for parent, directory_names, file_names in os.walk(directory, onerror=raise_listing_error, followlinks=True):
        current = Path(parent)
        for path in [current / name for name in directory_names]:
            if path.name.startswith(".") or _is_ignored(path) or _is_link_cycle(path):
                directory_names.remove(path.name)
                ignored.append(path)
        for path in (current / name for name in file_names):
            (ignored if _is_ignored(path) else files).append(path)
    return files, ignored


def _is_ignored(path: Path) -> bool:
    """A hidden file is ignored unless it has an image's name, as a cloud placeholder (`.eye.jpg.icloud`) does."""
    return bool(_SYSTEM_NAME.fullmatch(path.name)) or (path.name.startswith(".") and not has_image_suffix(path))


def _is_link_cycle(directory: Path) -> bool:
    """Return whether `directory` is a link to one of its ancestors."""
    return directory.is_symlink() and any(directory.samefile(ancestor) for ancestor in directory.absolute().parents)


def _get_relative_name(path: Path, root: str) -> str:
    """Return `path` relative to its ancestor `root`, with forward slashes, escaping each byte that is not UTF-8."""
    name = os.path.abspath(path)[len(root.rstrip(os.sep)) + 1 :]
    return os.fsencode(name.replace(os.sep, "/")).decode(errors="backslashreplace")


def normalize_file_name(name: str) -> str:
    """Return a key that is equal for two names that some file system treats as the same."""
    return unicodedata.normalize("NFC", name).casefold()


def strip_extension(name: str) -> str:
    """Remove the extension from `name` if it is an image's."""
    stem, extension = os.path.splitext(name)
    return stem if extension.lower() in EXTENSIONS else name


def assign_output_stems(photos: Sequence[PhotoFile]) -> list[str]:
    """Return each photograph's name without its extension, as the relative path to which outputs append a suffix.

    Photographs whose stems would collide keep their extensions (`eye_jpg`, `eye_png`), and then take a number.
    """
    base_stems = [_sanitize_path(strip_extension(photo.name)) for photo in photos]
    counts = Counter(map(normalize_file_name, base_stems))
    used_keys = {key for key, count in counts.items() if count == 1}
    stems = []
    for photo, stem in zip(photos, base_stems, strict=True):
        if counts[normalize_file_name(stem)] > 1:
            stem = base = stem + _sanitize_path(photo.name[len(strip_extension(photo.name)) :].replace(".", "_"))
            number = 1
            while normalize_file_name(stem) in used_keys:
                number += 1
                stem = f"{base}_{number}"
            used_keys.add(normalize_file_name(stem))
        stems.append(stem)
    return stems


def _sanitize_path(name: str) -> str:
    parts = (
        _UNSAFE_CHARACTER.sub("_", part).encode()[:MAX_STEM_BYTES].decode(errors="ignore") for part in name.split("/")
    )
    return "/".join(part for part in parts if part.strip("."))
