import json

import numpy as np
from PIL import Image

from hrvrl_fast.data.masks import find_av_pairs
from hrvrl_fast.sampling.atlas import Atlas
from tests.sampling.reference import draw_reference_index, prepare_photos


def test_sample_writes_counts_and_montages(cli, av_data, tmp_path):
    result = cli("sample", av_data, "-o", tmp_path / "out", "--fundus-width", 320, "--seed", 4)
    counts = json.loads((tmp_path / "out" / "counts.json").read_text())
    vascular, non_vascular = draw_reference_index(prepare_photos(Atlas.build(find_av_pairs([av_data]), 320)), 4)
    assert (counts["photographs"], counts["vascular"], counts["non_vascular"]) == (3, len(vascular), len(non_vascular))
    assert counts["by_side"]["128"]["patches"] == len({row[:4] for row in non_vascular if row[3] == 128})
    assert counts["by_side"]["512"]["vascular"] == 0
    last = counts["by_photograph"]["eye_002.png"]
    assert last["vascular"] == sum(row[0] == 2 for row in vascular)
    assert f"{len(vascular):,}" in result.stdout
    for name in "instances.png", "segmentation.png":
        red, _, blue = np.asarray(Image.open(tmp_path / "out" / name)).mean((0, 1))
        assert red > blue + 20  # mostly fundus pixels, not white or black


def test_nonempty_output_directory_is_rejected(cli, av_data):
    assert "already exists" in cli("sample", av_data, "-o", av_data, status=1).stderr


def test_invalid_directory_layout_is_rejected(cli, av_data, tmp_path):
    assert str(av_data / "images") in cli("sample", av_data / "images", "-o", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()
