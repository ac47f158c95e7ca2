"""Photographs decoded once, into a file that training reads by row index with constant memory."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hrvrl_fast.datasets.duplicates import FINGERPRINT_SIZE, compute_fingerprint
from hrvrl_fast.errors import HrvrlError, UngradableError, UnreadableError
from hrvrl_fast.runtime.files import read_json, write_atomically, write_json
from hrvrl_fast.runtime.progress import track_progress
from hrvrl_fast.runtime.redaction import redact_message
from hrvrl_fast.runtime.threads import map_parallel

PIXELS_FILE, FINGERPRINTS_FILE, INDEX_FILE = "pixels.bin", "fingerprints.npy", "index.json"


@dataclass(frozen=True)
class DecodedCache:
    """Rows of uint8 [size, size, channels]: RGB, and then region bits if there is a fourth channel."""

    directory: Path
    shape: tuple[int, int, int]
    slots: dict[int, int]  # the record index in the file of each decoded row
    rejected_rows: dict[int, tuple[str, str]]  # the status and reason of each row that could not be used

    @classmethod
    def open(cls, directory: Path) -> "DecodedCache":
        """Open a `directory` that `write_decoded_cache` wrote."""
        index = read_json(directory / INDEX_FILE)
        rejections = {row: (status, reason) for row, status, reason in index["refusals"]}
        slots = {row: slot for slot, row in enumerate(index["rows"]) if row not in rejections}
        return cls(directory, tuple(index["shape"]), slots, rejections)

    def read(self, row: int) -> np.ndarray:
        """Return the pixels of `row`, uint8 of `shape`. Raises KeyError if the row was not decoded."""
        count = math.prod(self.shape)
        pixels = np.fromfile(self.directory / PIXELS_FILE, np.uint8, count, offset=self.slots[row] * count)
        return pixels.reshape(self.shape)

    def read_rows(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Read `rows` into the contiguous uint8 array `out` [len(rows), *shape], without an intermediate copy."""
        with (self.directory / PIXELS_FILE).open("rb") as file:
            for row, pixels in zip(rows, out, strict=True):
                file.seek(self.slots[row] * pixels.nbytes)
                if file.readinto(pixels) < pixels.nbytes:
                    raise HrvrlError(f"{file.name}: is truncated; remove its directory to decode the photographs again")

    def has_regions(self, row: int) -> bool:
        return bool(self.read(row)[0, 0, 3:].any())  # a segmented row has a region bit in every pixel

    def load_fingerprints(self, count: int) -> np.ndarray:
        """Return the fingerprints of the first `count` rows, with zeros for a row that was not decoded."""
        fingerprints = np.zeros((count, FINGERPRINT_SIZE), np.float32)
        fingerprints[list(self.slots)] = np.load(self.directory / FINGERPRINTS_FILE, mmap_mode="r")[
            list(self.slots.values())
        ]
        return fingerprints


def write_decoded_cache(
    directory: Path, rows: list[int], shape: tuple[int, int, int], decode: Callable[[int], np.ndarray]
) -> None:
    """Call `decode(row)` for each of `rows` on all cores, and create the cache `directory` atomically.

    Channels that a result lacks are zero. A row that is unreadable or ungradable is recorded in `rejected_rows`.
    Raises HrvrlError, before any decoding, if the disk has too little free space.
    """
    row_bytes = math.prod(shape)
    fingerprints, rejections = np.zeros((len(rows), FINGERPRINT_SIZE), np.float32), []
    with write_atomically(directory) as temporary:
        temporary.mkdir()
        _require_disk_space(temporary, len(rows) * row_bytes)
        (temporary / PIXELS_FILE).touch()

        def decode_slot(slot: int) -> None:
            row = rows[slot]
            try:
                pixels = decode(row)
            except (UnreadableError, UngradableError) as error:
                status = "unreadable" if isinstance(error, UnreadableError) else "ungradable"
                rejections.append((row, status, redact_message(str(error))))
                return
            fingerprints[slot] = compute_fingerprint(pixels)
            with (temporary / PIXELS_FILE).open("r+b") as file:
                file.seek(slot * row_bytes)
                file.write(np.pad(pixels, [(0, 0), (0, 0), (0, shape[2] - pixels.shape[2])]).tobytes())

        with track_progress("Decoding", len(rows), "photographs") as advance:
            for _ in map_parallel(decode_slot, range(len(rows)), all_cores=True):
                advance()
        np.save(temporary / FINGERPRINTS_FILE, fingerprints)
        write_json(temporary / INDEX_FILE, {"shape": shape, "rows": rows, "refusals": sorted(rejections)})


def _require_disk_space(directory: Path, byte_count: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if byte_count > free_bytes:
        raise HrvrlError(
            f"{directory.parent}: the decoded photographs take {byte_count / 1e9:.1f} GB while the run lasts, but "
            f"{free_bytes / 1e9:.1f} GB are free; put the output on a larger disk"
        )
