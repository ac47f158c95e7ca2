"""`sample`: count the pretraining instances of labelled photographs, and draw montages of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hrvrl_fast.data.masks import find_av_pairs
from hrvrl_fast.reports.sampling import write_instance_montage, write_segmentation_montage
from hrvrl_fast.runtime.files import require_empty_directory, write_json
from hrvrl_fast.runtime.redaction import redact_paths
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.sampling.index import SIDES, draw_index
from hrvrl_fast.spec import SegmenterSpec


def sample(
    av_data: Sequence[str | Path],
    output: str | Path,
    fundus_width: int = SegmenterSpec.fundus_width,
    convention: str = "rite",
    seed: int = 0,
) -> dict[str, Any]:
    """Write `counts.json`, `instances.png` and `segmentation.png`, and return the contents of `counts.json`.

    Args:
        av_data: Directories that each hold `images/` and `av/`.
        output: A new or empty directory.
        fundus_width: The width in pixels that every fundus is scaled to.
        convention: The colour convention of the masks.
        seed: The seed of the patches and of the montages.

    Raises:
        HrvrlError: `output` is not empty, or a photograph or a mask is unusable.
    """
    output = Path(output)
    require_empty_directory(output)
    pairs = find_av_pairs(av_data)
    atlas = Atlas.build(pairs, fundus_width, convention)
    index = draw_index(atlas, seed)
    by_side, by_photo = index.count_by("side", SIDES), index.count_by("photo", range(len(pairs)))
    counts: dict[str, Any] = {"photographs": len(pairs), "fundus_width": fundus_width, "seed": seed}
    counts |= {kind: sum(row[kind] for row in by_side) for kind in by_side[0]}
    counts["by_side"] = dict(zip(map(str, SIDES), by_side, strict=True))
    counts["by_photograph"] = dict(zip(redact_paths([photo for photo, _ in pairs]), by_photo, strict=True))
    write_instance_montage(output / "instances.png", atlas, index, seed)
    write_segmentation_montage(output / "segmentation.png", atlas, seed)
    write_json(output / "counts.json", counts)
    return counts
