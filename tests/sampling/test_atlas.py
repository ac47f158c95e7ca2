import shutil
import tempfile
import tracemalloc

import numpy as np
import pytest
from skimage.morphology import skeletonize

from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import apply_frame_to_labels, find_av_pairs, read_av
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.sampling import atlas as module
from hrvrl_fast.sampling.atlas import Atlas
from tests.sampling.reference import unpack_atlas
from tools.synthetic import save_image


@pytest.fixture
def pairs(av_data, tmp_path):
    return find_av_pairs([shutil.copytree(av_data, tmp_path / "data")])


def test_atlas_stores_framed_pixels_labels_and_skeletons(pairs):
    atlas = Atlas.build(pairs, 208)
    skeletons = np.split(atlas.skeleton, atlas.first_point[1:])
    for (photo, mask), pixels, labels, points in zip(pairs, *unpack_atlas(atlas), skeletons, strict=True):
        framed = load_framed(photo, "disc", 208)
        assert np.array_equal(pixels, framed.pixels)
        assert np.array_equal(labels, apply_frame_to_labels(read_av(mask), framed.frame))
        assert np.array_equal(points[:, ::-1], np.argwhere(skeletonize(labels > 0)))


def test_cache_is_reused_until_an_input_changes(pairs, tmp_path, monkeypatch):
    first = Atlas.build(pairs, 128, directory=tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.delattr(module, "load_framed")
        assert np.array_equal(Atlas.build(pairs, 128, directory=tmp_path / "cache").pixels, first.pixels)
    shutil.copy(pairs[1][1], pairs[0][1])
    assert not np.array_equal(Atlas.build(pairs, 128, directory=tmp_path / "cache").pixels, first.pixels)


def test_memory_is_bounded_and_temporary_files_are_removed(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("hrvrl_fast.runtime.threads.MAX_WORKERS", 1)
    Atlas.build(pairs * 20, 256)  # imports and compiles the loading kernels
    tracemalloc.start()
    atlas = Atlas.build(pairs * 20, 256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < atlas.pixels.nbytes / 2
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_truncated_photograph_raises_and_leaves_no_partial_cache(pairs, tmp_path):
    whole = pairs[2][0].read_bytes()
    pairs[2][0].write_bytes(whole[:300])
    with pytest.raises(HrvrlError, match=r"images.eye_002\.png: "):
        Atlas.build(pairs, 128, directory=tmp_path / "cache")
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


def test_mask_without_vessels_raises_with_its_path(pairs):
    save_image(pairs[1][1], np.zeros((320, 360, 3), np.uint8))
    with pytest.raises(HrvrlError, match=r"av.eye_001\.png: "):
        Atlas.build(pairs, 128)


def test_empty_input_and_excessive_width_are_rejected(pairs):
    with pytest.raises(HrvrlError, match="no photographs"):
        Atlas.build([])
    with pytest.raises(HrvrlError, match="limit of 8192"):
        Atlas.build(pairs, 10_000)
