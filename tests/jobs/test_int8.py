"""`finetune` and `calibrate --photos` store the int8 calibration."""

import numpy as np
import pytest

from hrvrl_fast import Screener
from hrvrl_fast.inference.segmenter import Segmenter
from hrvrl_fast.ops.cpu import features
from hrvrl_fast.outputs import int8
from hrvrl_fast.spec import CONFIG_FILE, ENGINE_FILE, INT8_FILE
from tests.finetuning_fixtures import write_tinted_photos
from tests.inference_fixtures import read_rows, with_settings

pytestmark = pytest.mark.skipif(not features.SUPPORTED, reason="this CPU has no fused kernels")


@pytest.fixture(scope="module")
def labelled_photos(tmp_path_factory):
    photos, labels = write_tinted_photos(tmp_path_factory.mktemp("int8"), 60, 0)
    (photos / "broken.jpg").write_bytes(b"not a photograph")
    return photos, labels


@pytest.fixture
def recorded_examples(monkeypatch, segmenter_model):
    """The examples that get calibrated on, with a small segmenter for their regions."""
    examples, calibrate_int8 = [], int8.calibrate_int8

    def record_examples(directory, generator):
        examples.extend(generator)
        return calibrate_int8(directory, iter(examples))

    monkeypatch.setattr(int8, "calibrate_int8", record_examples)
    monkeypatch.setattr(int8, "Segmenter", lambda _, device, gate: Segmenter(segmenter_model, device, gate))
    return examples


def test_finetune_calibrates_on_training_and_verifies_on_all_validation_photographs(
    cli, labelled_photos, classifier_model, recorded_examples, disable_reports, tmp_path, monkeypatch
):
    photos, labels = labelled_photos
    paths, load_framings = [], int8.load_framings
    monkeypatch.setattr(int8, "map_in_batches", lambda load, items, *_: [list(map(load, items))])
    monkeypatch.setattr(int8, "load_framings", lambda path, *a, **k: paths.append(path) or load_framings(path, *a, **k))
    arguments = "--init", classifier_model, "--frozen", "--input-size", 128, "--device", "cpu", "--region-share", 0
    result = cli("finetune", photos, "--labels", labels, *arguments, "-o", tmp_path)
    splits = {row["image"].removesuffix(".jpg"): row["split"] for row in read_rows(tmp_path / "data.csv")}
    used = [splits[str(path)[-11:-4]] for path in paths]
    assert len(set(paths)) == 56 and used[:24] == ["train"] * 24
    assert used.count("val") == list(splits.values()).count("val") > 0
    assert all(example.regions is not None and example.target >= 0 for example in recorded_examples)
    assert "int8 agrees with fp32 on 32 whole photographs" in result.stderr
    assert (tmp_path / "model" / INT8_FILE).is_file()


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_finetune_verifies_int8_for_values(
    cli, labelled_photos, classifier_model, recorded_examples, disable_reports, tmp_path, monkeypatch, task
):
    """The regression target is in the thousands, so only a tolerance relative to its deviation can be met."""
    monkeypatch.setattr(int8, "MAX_MASKED_PHOTO_COUNT", 28)
    header, cells = ("x", ["0", "2000", "4000"]) if task == "regression" else ("a,b", ["1,0", "0,", "0,1"])
    (labels := tmp_path / "labels.csv").write_text(
        f"image,{header}\n" + "".join(f"eye_{n:03},{cells[n % 3]}\n" for n in range(60))
    )
    arguments = "--init", classifier_model, "--frozen", "--input-size", 128, "--device", "cpu", "--region-share", 0
    result = cli("finetune", labelled_photos[0], "--labels", labels, "--task", task, *arguments, "-o", tmp_path / "run")
    assert "int8 agrees with fp32 on 32 whole photographs" in result.stderr
    assert "masked subsets" in result.stderr
    assert {example.target.shape for example in recorded_examples} == {(len(header.split(",")),)}


def test_calibrate_adds_int8_and_leaves_the_settings(
    cli, labelled_photos, classifier_model, recorded_examples, tmp_path, monkeypatch
):
    monkeypatch.setattr(int8, "MAX_MASKED_PHOTO_COUNT", 20)
    monkeypatch.setattr(features, "PREFERS_INT8", True)
    model, output = with_settings(classifier_model, tmp_path / "model", temperature=2.0), tmp_path / "new"
    cli("calibrate", model, "--photos", labelled_photos[0], "-o", output)
    assert [example.regions is not None for example in recorded_examples] == [True] * 20 + [False] * 40
    assert (output / CONFIG_FILE).read_bytes() == (model / CONFIG_FILE).read_bytes()
    assert not (model / INT8_FILE).exists()
    with Screener(output, "cpu") as screener:
        list(screener.predict(iter([labelled_photos[0] / "eye_000.jpg"])))
        assert "int8" in screener.describe()


def test_calibrate_verifies_at_the_new_temperature_with_the_labels(
    cli, labelled_photos, classifier_model, recorded_examples, tmp_path
):
    photos, labels = labelled_photos
    cli("predict", *sorted(photos.glob("eye*")), "-m", classifier_model, "--device", "cpu", "-o", tmp_path / "p.csv")
    result = cli(
        "calibrate",
        classifier_model,
        tmp_path / "p.csv",
        "--labels",
        labels,
        "--photos",
        photos,
        "-o",
        tmp_path / "new",
    )
    assert "Temperature 1.000 ->" in result.stdout
    assert np.bincount([example.target for example in recorded_examples]).tolist() == [20] * 3


def test_calibrate_refuses_unusable_arguments(cli, labelled_photos, classifier_model, tmp_path):
    photos, engine = labelled_photos[0], with_settings(classifier_model, tmp_path / "engine")
    (engine / ENGINE_FILE).write_text("{}")
    for arguments, message in [
        ([classifier_model], "give PREDICTIONS"),
        ([classifier_model, "--photos", photos, "--refer", "2"], "give PREDICTIONS"),
        ([classifier_model, "--photos", photos / "eye_000.jpg"], "56 gradable photographs, not 1"),
        ([engine, "--photos", photos], "is an engine directory"),
    ]:
        assert message in cli("calibrate", *arguments, "-o", tmp_path / "new", status=1).stderr
        assert not (tmp_path / "new").exists()
