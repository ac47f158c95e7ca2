"""`segment` and `explain`, which write directories."""

import json
import re
import shutil
from urllib.parse import unquote

import numpy as np
import pytest

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import apply_frame_to_labels, read_av
from hrvrl_fast.engines.pytorch.segmenter import TorchSegmenter
from hrvrl_fast.reports import gallery
from tests.inference_fixtures import read_rows, with_settings
from tools.synthetic import save_image

REGIONS = ("artery", "vein", "background")


@pytest.fixture
def perfect_segmenter(monkeypatch, photos, masks):
    """A test double for the segmenter's network, which returns the true mask."""
    outputs = {}
    for photo, mask in zip(photos, masks, strict=True):
        pixels, frame = load_framed(photo, "disc", 256)
        labels = apply_frame_to_labels(read_av(mask), frame)
        outputs[pixels.tobytes()] = np.float32([labels & bits > 0 for bits in (1, 2, 3)])
    monkeypatch.setattr(
        TorchSegmenter, "run", lambda self, batch, plan: np.stack([outputs[photo.tobytes()] for photo in batch])
    )


def test_segment_writes_and_scores_masks_at_the_photographs_size(
    cli, segmenter_model, own_eyes, tmp_path, perfect_segmenter
):
    (own_eyes / "av/eye_001.png").unlink()
    (own_eyes / "av/eye_002.png").write_text("damaged")
    (own_eyes / "images/eye_003.png").write_text("damaged")
    output_directory = tmp_path / "out"
    result = cli(
        "segment", own_eyes / "images", "-m", segmenter_model, "-o", output_directory, "--truth", own_eyes / "av"
    )
    rows, scores = (
        read_rows(output_directory / "segmentations.csv"),
        json.loads((output_directory / "scores.json").read_text()),
    )
    assert [(bool(row["mask"]), bool(row["dice_vein"]), bool(row["reason"])) for row in rows[:4]] == [
        (True, True, False), (True, False, True), (True, False, True), (False, False, True),
    ]  # fmt: skip
    predicted, truth = (
        read_pixels(directory / "eye_000.png")[..., :2].any(-1) for directory in (output_directory, own_eyes / "av")
    )
    assert float(rows[0]["dice_artery"]) == pytest.approx(
        2 * (predicted & truth).sum() / (predicted.sum() + truth.sum())
    )
    assert (scores["photographs"], scores["not_scored"]) == (3, 3)
    assert scores["dice_vein"]["value"] > 0.8 and scores["av_accuracy"]["value"] > 0.97
    assert f"{scores['dice_vein']['value']:.3f}" in result.stdout and "not scored" in result.stderr
    assert (output_directory / "report.html").read_text().count("data:image/jpeg") == 5


def test_segment_output_inside_the_input_directory_is_usable_as_masks(
    cli, model, segmenter_model, own_eyes, perfect_segmenter
):
    output_directory = own_eyes / "images/masks"
    for _ in range(2):
        cli("segment", own_eyes / "images", "-m", segmenter_model, "-o", output_directory, "--overlays")
        assert len(read_rows(output_directory / "segmentations.csv")) == 6
    explain = ["explain", own_eyes / "images/eye_000.png", "-m", model, "--av"]
    cli(*explain, output_directory, "-o", own_eyes / "explained")
    assert "holds the output of segment" in cli(*explain, own_eyes / "av", "-o", output_directory, status=1).stderr


def test_no_output_replaces_an_input_or_a_file_that_the_command_did_not_write(cli, segmenter_model, own_eyes):
    images, av = own_eyes / "images", own_eyes / "av"
    before = {path: path.read_bytes() for path in own_eyes.rglob("*.png")}
    for arguments, message in [
        ([images, "-o", images], "holds photographs of the input"),
        ([own_eyes, "-o", av], "holds photographs of the input"),
        ([images / "eye_000.png", "-o", images], "is one of the inputs"),
        ([images, "-o", av], "no manifest shows that segment wrote it"),
        ([images, "-o", av, "--truth", av], "would mix with the masks"),
        ([images, "-o", av / "eye_000.png"], "is a file"),
    ]:
        assert message in cli("segment", *arguments, "-m", segmenter_model, status=1).stderr
    assert {path: path.read_bytes() for path in own_eyes.rglob("*") if path.is_file()} == before


def test_explain_writes_the_screeners_results(cli, model, screener, own_eyes, photos, masks, tmp_path):
    (own_eyes / "av/eye_005.png").unlink()
    table, output_directory = tmp_path / "grades.csv", tmp_path / "out"
    table.write_text("image,grade\neye_000,mild\neye_001,mild\neye_002,severe\n")
    options = ["--av", own_eyes / "av", "--labels", table, "--precision", "fp32", "--class", "predicted"]
    cli("explain", own_eyes / "images", "-m", model, "-o", output_directory, *options)
    rows, results = (
        read_rows(output_directory / "explanations.csv"),
        list(screener.explain(photos[:5], masks[:5], "predicted")),
    )
    assert (rows[5]["status"], rows[5]["refer"], rows[5]["share_vein"]) == ("unreadable", "yes", "")
    for row, result in zip(rows, results, strict=False):
        actual = [float(row[f"{kind}_{region}"]) for kind in ("shapley", "share") for region in REGIONS]
        np.testing.assert_allclose(actual, [*result.shapley.values(), *result.shares.values()], atol=1e-3)
        assert float(row["f_7"]) - float(row["f_0"]) == pytest.approx(sum(actual[:3]), abs=1e-7)
        saved = read_pixels(output_directory / "maps/fused" / row["image"])[..., 0]
        np.testing.assert_allclose(saved / 255, result.heatmap, atol=0.005)
    mild = [result.shares["vein"] for result in results[:2] if any(result.shares.values())]
    (row,) = (
        row for row in read_rows(output_directory / "shares.csv") if (row["class"], row["region"]) == ("mild", "vein")
    )
    assert float(row["median"]) == pytest.approx(np.median(mild), abs=1e-3)


def test_the_report_is_paged_offline_and_keeps_names_as_text(cli, model, photos, masks, tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "FIRST_PAGE_SIZE", 1)
    monkeypatch.setattr(gallery, "PAGE_SIZE", 2)
    names = ["<script>.png", "=1+1.png", "a #1 é%20.png", "sub/a.b.png"]
    for name in names:
        save_image(tmp_path / "in" / name, read_pixels(photos[0]))
        save_image(tmp_path / "av" / name, read_pixels(masks[0]))
    model_with_unsafe_names = with_settings(
        model, tmp_path / "model", classes=("<script>$", "=2", "_<script>"), referral=None
    )
    output_directory = tmp_path / "out"
    cli(
        "explain",
        tmp_path / "in",
        "-m",
        model_with_unsafe_names,
        "-o",
        output_directory,
        "--av",
        tmp_path / "av",
        "--class",
        "=2",
    )
    pages = {path: path.read_text(encoding="utf-8") for path in sorted(output_directory.rglob("*.html"))}
    assert [text.count("<article") for text in pages.values()] == [2, 1, 0, 1]
    for path, text in pages.items():
        assert "<script" not in text and "://" not in text
        for link in re.findall(r'(?:src|href)="(?!data:)([^"#]+)', text):
            assert (path.parent / unquote(link)).is_file(), link
    assert "&lt;script&gt;.png" in pages[output_directory / "report.html"]
    row = read_rows(output_directory / "explanations.csv")[1]
    assert (row["image"], row["explained_class"]) == ("'=1+1.png", "'=2")


def test_lesion_scores_deletion_and_a_comparison(cli, model, eyes, photos, tmp_path):
    lesions, lesion_mask = tmp_path / "lesions", np.zeros((280, 320, 3), np.uint8)
    lesion_mask[100:140, 100:140] = 255
    save_image(lesions / "eye_000_MA.png", lesion_mask)
    save_image(lesions / "eye_002_EX.png", lesion_mask[:200])
    shape = {"label": "bleed", "shape_type": "rectangle", "points": [[60, 60], [260, 220]]}
    (lesions / "eye_001.json").write_text(json.dumps({"shapes": [shape]}))
    arguments = [
        "explain",
        *photos[:4],
        "-m",
        model,
        "--av",
        eyes / "av",
        "--lesions",
        lesions,
        "--class",
        "predicted",
        "-o",
    ]
    assert "eye_002_EX.png" in cli(*arguments, tmp_path / "a", "--deletion").stderr
    rows = read_rows(tmp_path / "a/lesions.csv")
    assert [(row["image"][6], row["lesion"], row["shapes"]) for row in rows] == [
        ("0", "microaneurysms", "0"), ("0", "all lesions", "0"), ("1", "bleed", "1"), ("1", "all lesions", "1"),
    ]  # fmt: skip
    fused = read_pixels(tmp_path / "a/maps/fused/eye_000.png")[..., 0]
    selected = load_framed(photos[0], "disc", 128).frame.restore(fused) > 127
    assert float(rows[0]["recall"]) == pytest.approx(selected[100:140, 100:140].mean())
    assert len(read_rows(tmp_path / "a/deletion.csv")) == 8

    message = cli(*arguments, tmp_path / "a", "--against", tmp_path / "a").stdout
    scores = json.loads((tmp_path / "a/scores.json").read_text())
    assert "Mann-Whitney" in message and "Concordance" in message and not (tmp_path / "a/deletion.csv").exists()
    assert all(test["median"] == pytest.approx(test["other_median"]) for test in scores["comparison"])
    assert scores["lesions"]["all lesions"]["photographs"] == 2


def test_explain_rejects_invalid_arguments_before_any_work(cli, model, segmenter_model, eyes, photos, tmp_path):
    shutil.copy(photos[0], tmp_path / "other.png")
    for arguments, status, message in [
        (["--av", eyes / "av", "--segmenter", segmenter_model], 2, "either"),
        (["--against", eyes], 2, "needs --lesions"),
        (["--av", tmp_path], 1, "no mask here"),
        (["--segmenter", model], 1, "has no artery/vein segmenter"),
        (["--av", eyes / "av", "--class", "9"], 1, "choose from '0', '1', '2'"),
        (["--av", eyes / "av", "--lesions", eyes / "av", "--against", eyes], 1, "has no lesions.csv"),
    ]:
        assert message in cli("explain", photos[0], "-m", model, "-o", eyes / "out", *arguments, status=status).stderr
    assert not (eyes / "out").exists()


def test_explain_warns_about_masks_without_vessels(cli, model, own_eyes, tmp_path):
    mask = own_eyes / "av/eye_002.png"
    save_image(mask, 0 * read_pixels(mask))
    message = cli("explain", own_eyes / "images", "-m", model, "-o", tmp_path / "out", "--av", own_eyes / "av").stderr
    for text in message, (tmp_path / "out/report.html").read_text(encoding="utf-8"):
        assert "to the background: 1, such as eye_002.png" in text
