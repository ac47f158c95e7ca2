"""The link between a mask that `segment` wrote and its photograph. The mask carries it, so it survives a copy."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from PIL.PngImagePlugin import PngImageFile

PNG_KEYWORD = "hrvrl-fast photograph"  # of the tEXt chunk that holds the fingerprint
SAMPLE_BYTES = 1 << 16


def compute_photo_fingerprint(path: Path) -> str:
    """Digest the size of the file `path` and its middle `SAMPLE_BYTES`, which are never just a header or a border."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - SAMPLE_BYTES, 0) // 2)
        return hashlib.blake2b(b"%d %b" % (size, file.read(SAMPLE_BYTES)), digest_size=16).hexdigest()


def describe_mask_mismatch(photo: Path, mask: Path | None) -> str:
    """Return an error message if `segment` wrote `mask` for a file other than `photo`, or else ""."""
    if mask is not None:
        # A mask that is no PNG has no fingerprint, and a damaged file is reported when it is decoded.
        with suppress(OSError, SyntaxError, ValueError), PngImageFile(mask) as image:
            if (fingerprint := image.info.get(PNG_KEYWORD)) and fingerprint != compute_photo_fingerprint(photo):
                return f"`segment` wrote {mask} for another photograph of the same name; run it on this one"
    return ""
