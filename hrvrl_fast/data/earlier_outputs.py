"""Recognising the files that this package wrote, so that they are never read as photographs."""

import csv
import operator
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import compress
from pathlib import Path

from hrvrl_fast.runtime.files import unescape_cell
from hrvrl_fast.runtime.manifest import MANIFEST_NAME, read_entries, resolve_paths
from hrvrl_fast.spec import RUN_FILE

LEGACY_MARKER_PREFIX = ".hrvrl-fast-"  # with the command's name, an empty file that preceded manifests

# Outputs without a manifest: a file that identifies their directory, and the names of the other files in it.
_UNLISTED_NAMES = {
    f"{LEGACY_MARKER_PREFIX}explain": r"maps/(fused|artery|vein|background|whole)/.+\.png",
    f"{LEGACY_MARKER_PREFIX}segment": r"overlays/[0-9a-f]{16}\.jpg",
    RUN_FILE: r"curves\.png|scratch/(photographs/pixels\.bin|[0-9a-f]{16}/(pixels|vessels|skeleton|summary))",
    "counts.json": r"instances\.png|segmentation\.png",
}


def separate_outputs(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Split `paths` into the files that no command wrote, and those that one did, wherever its output directory is.

    A file that differs from its manifest entry is in the first list, since it may have been replaced by a photograph.
    """

    @cache
    def find_listings(directory: str) -> tuple[str, ...]:
        """Return the manifests and marker files in `directory` and its ancestors."""
        parent = os.path.dirname(directory)
        try:
            names = [name for name in os.listdir(directory) if name in _UNLISTED_NAMES or MANIFEST_NAME.fullmatch(name)]
        except OSError:
            names = []
        inherited = find_listings(parent) if parent != directory else ()
        return inherited + tuple(os.path.join(directory, name) for name in names)

    groups: dict[str, list[int]] = defaultdict(list)
    real_paths = list(resolve_paths(paths))
    for index, path in enumerate(real_paths):
        groups[path.rpartition(os.sep)[0] or os.sep].append(index)
    # Several listings in one directory share its candidates.
    candidates: dict[str, dict[str, str]] = defaultdict(dict)
    for directory, indices in groups.items():
        for root in {os.path.dirname(listing) for listing in find_listings(directory)}:
            start = len(os.path.join(root, ""))
            candidates[root] |= {real_paths[index][start:].replace(os.sep, "/"): real_paths[index] for index in indices}
    listings = {listing for directory in groups for listing in find_listings(directory)}
    outputs = {path for item in listings for path in _select_outputs(Path(item), candidates[os.path.dirname(item)])}
    is_output = [path in outputs for path in real_paths]
    return list(compress(paths, map(operator.not_, is_output))), list(compress(paths, is_output))


def _select_outputs(listing: Path, paths: Mapping[str, str]) -> Iterator[str]:
    """Yield those of `paths`, keyed by their names relative to the directory of `listing`, that it lists."""
    directory = os.fspath(listing.parent)
    if pattern := _UNLISTED_NAMES.get(listing.name):
        yield from (paths[name] for name in filter(re.compile(pattern).fullmatch, paths))
    elif os.access(listing, os.R_OK):
        entries = (entry for entry in read_entries(listing) if entry.name in paths)
        yield from (paths[entry.name] for entry in entries if entry.verify_file(directory))
    if listing.name == f"{LEGACY_MARKER_PREFIX}explain":  # `pictures` may also hold the user's photographs
        matches = filter(None, map(re.compile(r"pictures/(.+)\.jpg").fullmatch, paths))
        yield from (paths[match[0]] for match in matches if Path(directory, f"maps/fused/{match[1]}.png").exists())
    if listing.name == f"{LEGACY_MARKER_PREFIX}segment" and (table := listing.with_name("segmentations.csv")).is_file():
        with table.open(encoding="utf-8", errors="replace", newline="") as file:
            names = (unescape_cell(row.get("mask") or "") for row in csv.DictReader(file))
            yield from (paths[name] for name in names if name in paths)
