import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.sampling.atlas import Atlas, make_entry
from hrvrl_fast.sampling.index import draw_index
from tests.sampling.conftest import make_random_entry
from tests.sampling.reference import draw_reference_index, prepare_photos, unpack_atlas

seeds = st.integers(0, 2**32 - 1)


@settings(max_examples=12)
@given(seeds, st.integers(130, 400), st.tuples(*[st.integers(0, 16)] * 4), st.integers(5, 30))
def test_index_matches_numpy_reference(seed, width, margins, lines):
    content = (*margins[:2], width - margins[2], width - margins[3])
    atlas = Atlas.from_entries([make_random_entry(seed + n, width, content, lines) for n in range(2)], width)
    index = draw_index(atlas, seed)
    assert (index.vascular.tolist(), index.non_vascular.tolist()) == draw_reference_index(prepare_photos(atlas), seed)


@settings(max_examples=4)
@given(seeds)
def test_patches_satisfy_bounds_overlap_and_vessel_count(atlas, seed):
    index, labels = draw_index(atlas, seed), unpack_atlas(atlas)[1]
    patches = [row for row in index.non_vascular.tolist() if row[4] == 4]
    assert {row[:4] for row in index.vascular.tolist()} <= {row[:4] for row in patches}
    for (photo, side), group in itertools.groupby(patches, lambda row: (row[0], row[3])):
        corners, box = np.array([row[1:3] for row in group]), atlas.summary[photo]
        assert (corners >= (box["left"], box["top"])).all()
        assert (corners + side <= (box["right"], box["bottom"])).all()
        overlaps = (side - np.abs(corners[:, None] - corners)).clip(0).prod(-1)
        assert (np.triu(overlaps, 1) < side * side / 2).all()
        for left, top in corners:  # the window's centre is in the patch or touches it
            assert labels[photo, top : top + side + 1, left : left + side + 1].any()
    for photo, left, top, side, subset in index.vascular.tolist():
        visible_count = np.count_nonzero(labels[photo, top : top + side, left : left + side] & (subset & 3 | 8))
        assert visible_count >= (150 if side < 256 else np.count_nonzero(labels[photo]) / 560**2 * 256**2)


def test_a_side_that_does_not_fit_is_skipped(atlas):
    rows = draw_index(atlas, 0).non_vascular
    sides = [set(rows["side"][rows["photo"] == photo].tolist()) for photo in range(2)]
    assert sides == [{96, 128, 256, 384, 512}, {96, 128, 256, 384}]


def test_a_patch_without_vessel_is_non_vascular_as_a_whole():
    labels = np.zeros((400, 400), np.uint8)
    labels[200, 200] = 1
    entries = [make_random_entry(0, 400, (0, 0, 400, 400))]
    entries += [make_entry(np.ones((400, 400, 3), np.uint8), labels, (0, 0, 400, 400))] * 40
    atlas = Atlas.from_entries(entries, 400)
    rows = draw_index(atlas, 0).non_vascular
    whole = rows[(rows["subset"] == 7) & (rows["photo"] > 0)].tolist()
    assert whole
    assert not any(labels[top : top + side, left : left + side].any() for _, left, top, side, _ in whole)


def test_atlas_smaller_than_every_side_is_rejected():
    with pytest.raises(HrvrlError, match="fundus width of 64"):
        draw_index(Atlas.from_entries([make_random_entry(0, 64, (0, 0, 64, 64))], 64), 0)
