"""Failures that a user can act on. Each message is one line that names the file, the cause and, if known, the fix."""

from collections.abc import Sequence


class HrvrlError(Exception):
    """Bad input or a request that cannot be met. The command line prints the message and exits with status 1."""


class UnreadableError(HrvrlError):
    """A file that cannot be decoded as a photograph."""


class UngradableError(HrvrlError):
    """An image that decodes, but shows no fundus that could be graded."""


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Quote and join the first `max_count` of `names` for a one-line message."""
    rest = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(repr(name[:80]) for name in names[:max_count]) + rest
