"""Keeping absolute paths, which may name a user or a patient, out of reports and tables."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_TOKEN_START = r"""(?<![^\s'"`(\[=])"""
_ANY_DIRECTORY = re.compile(_TOKEN_START + r"""/(?:[^\s/'"]+/)+""")


def redact_path(path: str | Path) -> str:
    """Return a relative `path` unchanged, and the last component of an absolute one."""
    return redact_paths([Path(path)])[0]


def redact_paths(paths: Sequence[Path]) -> list[str]:
    """Name `paths` for a report: a relative one as given, an absolute one by the last components that identify it."""
    relative = [path.parts[bool(path.anchor) :] for path in paths]
    length = 1
    while len({parts[-length:] for parts in relative}) < len(set(relative)):
        length += 1
    return [(Path(*path.parts[1:][-length:]) if path.anchor else path).as_posix() for path in paths]


def redact_message(message: str, directories: Iterable[str | Path] = ()) -> str:
    """Remove the directories from the absolute paths in `message`, and escape what UTF-8 cannot encode.

    A directory name with spaces or quotes is recognised only as part of one of `directories`.
    """
    if os.sep in message:
        spellings = set()
        for path in map(Path, directories):
            for prefix in (os.path.join(form, "") for form in (path.absolute(), os.path.abspath(path), path.resolve())):
                spellings |= {prefix, repr(prefix)[1:-1], repr(f'"{prefix}')[2:-1]}  # exceptions show a path's repr
        for prefix in sorted(spellings - {os.sep}, key=len, reverse=True):
            if prefix in message:
                message = re.sub(_TOKEN_START + re.escape(prefix), "", message)
    return _ANY_DIRECTORY.sub("", message).encode(errors="backslashreplace").decode()
