"""Labelled photographs, decoded once at one scale and memory-mapped, so that they need not fit in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock

from hrvrl_fast import __version__
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import apply_frame_to_labels, read_av
from hrvrl_fast.errors import HrvrlError, UngradableError, UnreadableError
from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN, compute_region_bits
from hrvrl_fast.runtime.files import write_atomically
from hrvrl_fast.runtime.plan import should_compile_loading
from hrvrl_fast.runtime.progress import track_progress
from hrvrl_fast.runtime.threads import map_parallel

REGION_SHIFT, LABEL_SHIFT = 24, 28  # a packed pixel is red | green << 8 | blue << 16 | region bits | labels
STRIP = 64  # columns in a word of the vessel planes
MAX_WIDTH = 8192

# The field names are part of the cache key in `Atlas.build`.
SUMMARY = np.dtype(
    [
        ("top", "i8"),  # the bounding box of the photograph within its square
        ("left", "i8"),
        ("bottom", "i8"),
        ("right", "i8"),
        ("points", "i8"),  # the number of skeleton points
        ("colour", "f8", 3),  # the mean RGB value of the vessel pixels
    ]
)
_FILES = ("pixels", "vessels", "skeleton", "summary")
Entry = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # one photograph's record in each of _FILES


@dataclass(frozen=True, eq=False)
class Atlas:
    """N photographs in the `disc` framing, each a square of side S."""

    pixels: np.ndarray  # uint32 [N, S, S], packed
    vessels: np.ndarray  # uint64 [N, S / 64, 2, S]: artery and vein bit planes, in strips of 64 columns
    skeleton: np.ndarray  # int16 [points, 2]: x and y, concatenated over the photographs
    summary: np.ndarray  # SUMMARY [N]
    first_point: np.ndarray  # int64 [N]: each photograph's offset in `skeleton`

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def width(self) -> int:
        return self.pixels.shape[1]

    @classmethod
    def build(
        cls,
        pairs: Sequence[tuple[Path, Path]],
        fundus_width: int = 1024,
        convention: str = "rite",
        directory: Path | None = None,
    ) -> "Atlas":
        """Decode photographs and their artery/vein masks into an atlas.

        Args:
            pairs: (photograph, mask) paths, as `data.masks.find_av_pairs` returns them.
            fundus_width: The side S, in pixels, that every fundus is scaled to; at most 8,192.
            convention: The colour convention of the masks.
            directory: A cache that later calls and other processes reuse. By default, temporary files are used.

        Returns:
            The atlas, whose arrays are read-only memory maps.

        Raises:
            HrvrlError: `pairs` is empty, `fundus_width` is too large, a file is unusable, or a mask has no vessel.
        """
        if not pairs:
            raise HrvrlError("there are no photographs with artery/vein masks to sample")
        if fundus_width > MAX_WIDTH:
            raise HrvrlError(f"a fundus width of {fundus_width} is over the limit of {MAX_WIDTH}")
        entries = _decode_all(pairs, fundus_width, convention)
        if directory is None:
            return cls.from_entries(entries, fundus_width)
        signatures = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for p in pairs for file in p]
        key = ascii((__version__, SUMMARY, fundus_width, convention, signatures))
        cache_path = directory / hashlib.sha256(key.encode()).hexdigest()[:16]
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_path.with_suffix(".lock")):
            if not cache_path.exists():
                with write_atomically(cache_path) as temporary:
                    _write_entries(entries, temporary)
        return cls._map_files(cache_path, fundus_width)

    @classmethod
    def from_entries(cls, entries: Iterable[Entry], width: int) -> "Atlas":
        """Store `entries` in temporary files, which are unlinked at once and freed when the last mapping closes."""
        with TemporaryDirectory(prefix="hrvrl-atlas-", ignore_cleanup_errors=True) as directory:
            _write_entries(entries, Path(directory))
            return cls._map_files(Path(directory), width)

    @classmethod
    def _map_files(cls, directory: Path, width: int) -> "Atlas":
        def map_file(name: str, dtype: type, *shape: int) -> np.ndarray:
            return np.asarray(np.memmap(directory / name, dtype, "r")).reshape(-1, *shape)

        pixels, skeleton = map_file("pixels", np.uint32, width, width), map_file("skeleton", np.int16, 2)
        vessels = map_file("vessels", np.uint64, -(-width // STRIP), 2, width)
        summary = np.fromfile(directory / "summary", SUMMARY)
        return cls(pixels, vessels, skeleton, summary, summary["points"].cumsum() - summary["points"])


def make_entry(pixels: np.ndarray, labels: np.ndarray, content: tuple[int, int, int, int]) -> Entry:
    """Pack a framed photograph [S, S, 3] and its labels [S, S]. `content` is (top, left, bottom, right)."""
    from skimage.morphology import skeletonize

    top, left, bottom, right = content
    packed = np.dstack([pixels, compute_region_bits(labels) | labels << (LABEL_SHIFT - REGION_SHIFT)])
    planes = np.stack([labels & (bit | UNKNOWN) != 0 for bit in (ARTERY, VEIN)])
    planes = np.pad(planes, [(0, 0), (0, 0), (0, -len(labels) % STRIP)])
    strips = np.packbits(planes, axis=-1, bitorder="little").view(np.uint64).transpose(2, 0, 1)
    vessel = labels[top:bottom, left:right] != 0
    if not vessel.any():
        raise ValueError("marks no vessel on the fundus")
    points = np.argwhere(skeletonize(vessel))[:, ::-1] + (left, top)
    color = pixels[top:bottom, left:right][vessel].mean(0)
    return packed, strips, points.astype(np.int16), np.array((*content, len(points), color), SUMMARY)


def _decode_pair(pair: tuple[Path, Path], width: int, convention: str, compiled: bool) -> Entry:
    photo, mask = pair
    try:
        framed = load_framed(photo, "disc", width, gate=False, compiled=compiled)  # labelled, hence gradable
    except (UnreadableError, UngradableError) as error:
        raise HrvrlError(f"{photo}: {error}") from error
    labels = apply_frame_to_labels(read_av(mask, convention, framed.frame.shape, photo=photo), framed.frame)
    try:
        return make_entry(framed.pixels, labels, framed.frame.content)
    except ValueError as error:
        raise HrvrlError(f"{mask}: {error}") from error


def _decode_all(pairs: Sequence[tuple[Path, Path]], width: int, convention: str) -> Iterator[Entry]:
    """Yield the entry of each of `pairs` in order, with a bounded number in memory."""
    compiled = should_compile_loading(len(pairs))
    with track_progress("Decoding", len(pairs), "photographs") as advance:
        for entry in map_parallel(lambda pair: _decode_pair(pair, width, convention, compiled), pairs, all_cores=True):
            yield entry
            advance()


def _write_entries(entries: Iterable[Entry], directory: Path) -> None:
    """Append with `write`, which raises OSError on a full disk, where a memory map would raise SIGBUS."""
    directory.mkdir(exist_ok=True)
    with ExitStack() as stack:
        files = [stack.enter_context((directory / name).open("wb")) for name in _FILES]
        for entry in entries:
            for file, part in zip(files, entry, strict=True):
                file.write(part.tobytes())
