import os
import shutil

import numpy as np
import pytest

from hrvrl_fast.models.serialization import load_model, save_model
from hrvrl_fast.spec import Referral
from tests.inference_fixtures import read_rows, with_settings
from tools.synthetic import save_image


def write_unusable_files(directory):
    (directory / "=1+1.jpg").write_text("not an image")
    save_image(directory / "blank.png", np.zeros((300, 300, 3), np.uint8))


def test_predict_writes_a_row_for_every_input(cli, model, screener, own_eyes, photos, tmp_path):
    write_unusable_files(own_eyes / "images")
    result = cli("predict", own_eyes / "images", "-m", model, "-o", tmp_path / "out/p.csv", "--precision", "fp32")
    rows = read_rows(tmp_path / "out/p.csv")
    assert (
        ",".join(rows[0])
        == "image,status,reason,prediction,refer,p_0,p_1,p_2,referral_score,referable_classes,quality_score"
    )
    assert [row["image"] for row in rows] == ["'=1+1.jpg", "blank.png", *(photo.name for photo in photos)]
    assert [(row["status"], row["refer"]) for row in rows[:3]] == [
        ("unreadable", "yes"),
        ("ungradable", "yes"),
        ("ok", "no"),
    ]
    assert rows[0]["reason"] and not rows[0]["prediction"] and not rows[1]["p_0"]
    expected = [result.probabilities["1"] for result in screener.predict(photos)]
    np.testing.assert_allclose([float(row["p_1"]) for row in rows[2:]], expected, atol=1e-5)
    assert sorted(os.listdir(tmp_path / "out")) == [".p.csv.hrvrl-fast", "p.csv"]
    assert result.stdout == "" and "6 ok, 1 ungradable, 1 unreadable" in result.stderr


def test_no_usable_photograph_exits_with_1_and_keeps_the_reasons(cli, model, tmp_path):
    write_unusable_files(tmp_path)
    assert (
        "no photograph was usable" in cli("predict", tmp_path, "-m", model, "-o", tmp_path / "p.csv", status=1).stderr
    )
    assert len(read_rows(tmp_path / "p.csv")) == 2


def test_invalid_arguments_print_one_error_line_and_change_no_file(
    cli, model, classifier_model, segmenter_model, photos, tmp_path
):
    table = tmp_path / "p.csv"
    table.write_text(f"image,patient\n{photos[0].name},a\n")
    before = photos[0].read_bytes(), table.read_bytes()
    for arguments, message in [
        (["-m", model, "-o", photos[0]], "must end in .csv"),
        (["-m", model, "-o", tmp_path], "is a directory"),
        (["-m", segmenter_model, "-o", table], "has no classifier"),
        (["-m", model, "-o", tmp_path / "new.csv", "--device", "abacus"], "unknown device"),
        (["-m", model, "-o", table, "--patients", table], "is one of the inputs"),
        (["-m", model, "-o", table, "--patients", "names"], "has no patient"),
        (["-m", classifier_model, "-o", table, "--patients", "folders"], "no referral threshold"),
    ]:
        error = cli("predict", photos[0], *arguments, status=1).stderr
        assert message in error and error.count("\n") == 1
    cli("predict", tmp_path / "nowhere", "-m", model, "-o", table, status=2)
    assert (photos[0].read_bytes(), table.read_bytes()) == before and os.listdir(tmp_path) == ["p.csv"]


@pytest.mark.parametrize("source", ["names", "folders", "table"])
def test_a_patient_is_cleared_only_if_every_photograph_is(cli, model, photos, tmp_path, source):
    names = [f"{patient}/{patient}_{eye}.png" for patient in "1234" for eye in ("left", "right")]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photos[0], tmp_path / "in" / name)
    (tmp_path / "in/2/2_left.png").write_text("damaged")
    save_image(tmp_path / "in/3/3_right.png", np.zeros((300, 300, 3), np.uint8))
    (tmp_path / "in/4/4_left.png").unlink()
    table = tmp_path / "patients.csv"
    table.write_text("File;Person\n" + "".join(f"{name[2:-4]};{name[0]}\n" for name in names) + "9_left;9\n")
    source_options = [table, "--patient-column", "person"] if source == "table" else [source]
    cli("predict", tmp_path / "in", "-m", model, "-o", tmp_path / "p.csv", "--patients", *source_options)
    actual = [(row["patient"], row["refer"], row["reason"]) for row in read_rows(tmp_path / "p.patients.csv")]
    last_row = ("4", "yes", "1 missing") if source == "table" else ("4", "no", "")
    assert actual == [("1", "no", ""), ("2", "yes", "1 unreadable"), ("3", "yes", "1 ungradable"), last_row]


def test_patient_pattern_groups_names_without_an_eye(cli, model, photos, tmp_path):
    for name in ("p7-macula", "p7-disc", "p8-macula"):
        shutil.copy(photos[0], tmp_path / f"{name}.png")
    command = ["predict", tmp_path, "-m", model, "-o", tmp_path / "p.csv", "--patients"]
    assert "--patient-pattern" in cli(*command, "names", status=1).stderr
    assert "p8-macula.png" in cli(*command, "names", "--patient-pattern", "^p7", status=1).stderr
    cli(*command, "folders", "--patient-pattern", "^p7", status=2)
    cli(*command, "names", "--patient-pattern", "^p([0-9]+)-")
    assert [(row["patient"], row["ok"]) for row in read_rows(tmp_path / "p.patients.csv")] == [("7", "2"), ("8", "1")]


def test_one_referable_photograph_refers_its_patient(cli, model, screener, eyes, photos, tmp_path):
    *_, second, highest = sorted(result.probabilities["2"] for result in screener.predict(photos))
    strict_model = with_settings(model, tmp_path / "model", referral=Referral(("2",), (second + highest) / 2, 0.9))
    cli(
        "predict",
        eyes / "images",
        "-m",
        strict_model,
        "-o",
        tmp_path / "p.csv",
        "--patients",
        "folders",
        "--precision",
        "fp32",
    )
    assert sorted(row["refer"] for row in read_rows(tmp_path / "p.csv")) == ["no"] * 5 + ["yes"]
    (row,) = read_rows(tmp_path / "p.patients.csv")
    assert (row["refer"], row["reason"], row["ok"]) == ("yes", "1 referable", "6")
    assert float(row["referral_score"]) == pytest.approx(highest, abs=1e-5)


def test_embed_gives_the_same_values_in_each_format(cli, model, screener, photos, tmp_path):
    shutil.copy(photos[0], tmp_path)
    (tmp_path / "bad.jpg").write_text("damaged")
    for name in ("e.npz", "e.npy", "e.csv"):
        cli("embed", tmp_path, "-m", model, "-o", tmp_path / name, "--precision", "fp32")
    archive = np.load(tmp_path / "e.npz")
    assert list(archive["image"]) == ["bad.jpg", photos[0].name] and list(archive["status"]) == ["unreadable", "ok"]
    assert np.isnan(archive["embedding"][0]).all()
    np.testing.assert_allclose(archive["embedding"][1], next(screener.embed(photos[0])).embedding, atol=1e-4)
    np.testing.assert_array_equal(np.load(tmp_path / "e.npy"), archive["embedding"])
    assert [row["image"] for row in read_rows(tmp_path / "e.npy.csv")] == list(archive["image"])
    cells = [[cell or "nan" for cell in list(row.values())[3:]] for row in read_rows(tmp_path / "e.csv")]
    np.testing.assert_array_equal(np.array(cells, np.float32), archive["embedding"])


def test_embed_needs_no_classifier(cli, segmenter_model, photos, tmp_path):
    cli("embed", photos[0], "-m", segmenter_model, "-o", tmp_path / "e.npz")
    assert np.load(tmp_path / "e.npz")["embedding"].shape == (1, 160)


def test_nonfinite_outputs_stop_the_job_and_leave_no_file(cli, model, photos, tmp_path):
    network = load_model(model)
    network.head.out.weight.data.fill_(3e38)
    save_model(network, tmp_path / "model")
    assert (
        "not finite" in cli("predict", photos[0], "-m", tmp_path / "model", "-o", tmp_path / "p.csv", status=1).stderr
    )
    assert os.listdir(tmp_path) == ["model"]
