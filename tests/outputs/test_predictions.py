"""The formats of `predict`: JSON Lines, the other tasks' tables, and DICOM's eyes and patients."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from scipy.special import expit

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.quality import locate_quality_model
from hrvrl_fast.jobs.predict import predict
from hrvrl_fast.models.serialization import load_model, save_model
from hrvrl_fast.regions import normalize_pixels
from hrvrl_fast.spec import ClassifierSpec, ModelSpec
from tests.data.image_files import create_dicom, save_dicom
from tests.inference_fixtures import approximate_floats, read_rows, with_settings
from tests.outputs.test_interruptions import interrupt_after  # noqa: F401
from tools.random_weights import create_random_network


def read_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text("ascii").splitlines()]


def test_json_lines_equal_the_results_after_an_interruption(model, screener, own_eyes, tmp_path, interrupt_after):  # noqa: F811
    directory, output = own_eyes / "images", tmp_path / "out/p.jsonl"
    (directory / "=é.jpg").write_text("not an image")
    interrupt_after(3, predict, directory, model, output, precision="fp32")
    assert predict(directory, model, output, precision="fp32").resumed == 3
    for actual, result in zip(read_lines(output), screener.predict(sorted(directory.iterdir())), strict=True):
        assert actual == approximate_floats(result.to_dict())
    assert sorted(os.listdir(output.parent)) == [".p.jsonl.hrvrl-fast", "p.jsonl"]
    output.write_text(edited := output.read_text() + "{}\n")
    with pytest.raises(HrvrlError, match="was changed after predict wrote it"):
        predict(directory, model, output)
    assert output.read_text() == edited


def test_rows_of_another_gate_are_not_reused(model, photos, tmp_path, interrupt_after, monkeypatch):  # noqa: F811
    gate = shutil.copytree(locate_quality_model(model), tmp_path / "bundled/quality-atto")
    monkeypatch.setattr("hrvrl_fast.inference.quality.BUNDLED_DIRECTORY", gate.parent)
    for expected_count in 1, 0:
        interrupt_after(1, predict, photos[:2], model, tmp_path / "p.csv")
        if not expected_count:
            with_settings(gate, tmp_path / "recalibrated", temperature=1.234)
            shutil.copy(tmp_path / "recalibrated/config.json", gate)
        assert predict(photos[:2], model, tmp_path / "p.csv").resumed == expected_count


@pytest.mark.parametrize(("task", "classes"), [("regression", ("age",)), ("multilabel", ("cataract", "myopia"))])
def test_other_tasks_in_both_formats(cli, photos, tmp_path, task, classes):
    spec, model = ModelSpec("atto", ClassifierSpec(classes, input_size=128, task=task)), tmp_path / "model"
    save_model(create_random_network(spec), model)
    network, pixels = load_model(model), load_framed(photos[0], "disc", 128).pixels[None]
    with torch.no_grad():
        (logits,) = network.compute_scores(network.encoder(torch.from_numpy(normalize_pixels(pixels))))[0].numpy()
    shutil.copy(photos[0], tmp_path / "a.png")
    (tmp_path / "b.png").write_text("damaged")
    command = ["predict", tmp_path / "a.png", tmp_path / "b.png", "-m", model, "-o"]
    cli(*command, tmp_path / "p.csv")
    cli(*command, tmp_path / "p.jsonl")
    (row, failed_row), (line, failed_line) = read_rows(tmp_path / "p.csv"), read_lines(tmp_path / "p.jsonl")
    assert (failed_row["prediction"], failed_line["prediction"], failed_line["refer"]) == ("", None, None)
    if task == "regression":
        np.testing.assert_allclose([float(row["prediction"]), line["prediction"]], logits[0], atol=1e-4)
        assert row["target_name"] == line["target_name"] == "age"
    else:
        actual = [[float(row[f"p_{name}"]) for name in classes], [line["probabilities"][name] for name in classes]]
        np.testing.assert_allclose(actual, [expit(logits)] * 2, atol=1e-4)
        assert line["prediction"] == [name for name, logit in zip(classes, logits, strict=True) if logit >= 0]
    assert "no referral decision" in cli(*command, tmp_path / "p.csv", "--patients", "folders", status=1).stderr


@pytest.fixture
def write_dicom(photos, tmp_path):
    (tmp_path / "in").mkdir()

    def write_file(name, pixels=None, **attributes):
        dataset = create_dicom(read_pixels(photos[0]) if pixels is None else pixels)
        dataset.update(attributes)
        return save_dicom(tmp_path / "in" / name, dataset)

    return write_file


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"ImageLaterality": "L"}, "left"),
        ({"Laterality": "R", "ImageLaterality": ""}, "right"),
        ({"Laterality": "L", "ImageLaterality": "R"}, "right"),
        ({"Laterality": "L", "ImageLaterality": "B"}, None),
        ({}, None),
    ],
)
def test_eye_is_the_dicom_laterality(screener, write_dicom, attributes, expected):
    (result,) = screener.predict(write_dicom("eye.dcm", **attributes).read_bytes())
    assert result.ok and result.eye == expected


def test_dicom_patients_are_grouped_without_writing_a_patient_field(model, write_dicom, tmp_path, interrupt_after):  # noqa: F811
    write_dicom("a_right.dcm", ImageLaterality="L", PatientBirthDate="19510203")  # the header overrides the name
    write_dicom("b.dcm", ImageLaterality="R", PatientID="PRIVATE-8")
    write_dicom("c.dcm", np.zeros((300, 300, 3), np.uint8), ImageLaterality="R", PatientID=" PRIVATE-7")
    write_dicom("d.dcm", IssuerOfPatientID="PRIVATE-SITE")
    arguments = tmp_path / "in", model, tmp_path / "out/p.csv"

    def read_outputs():
        return b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()).lower()

    interrupt_after(3, predict, *arguments, patients="dicom")
    journal = read_outputs()
    predict(*arguments, patients="dicom")
    predict(*arguments[:2], tmp_path / "out/p.jsonl", patients="dicom")
    for content in journal, read_outputs():
        assert b"a_right.dcm" in content and b"private" not in content and b"19510203" not in content
    assert [(row["eye"], row["patient"]) for row in read_rows(tmp_path / "out/p.csv")] == [
        ("left", "a_right.dcm"),
        ("right", "b.dcm"),
        ("right", "a_right.dcm"),
        ("", "d.dcm"),
    ]
    columns = "patient", "refer", "refer_left", "refer_right"
    assert [[row[name] for name in columns] for row in read_rows(tmp_path / "out/p.patients.csv")] == [
        ["a_right.dcm", "yes", "no", "yes"],
        ["b.dcm", "no", "", "no"],
        ["d.dcm", "no", "", ""],
    ]
    first = read_lines(tmp_path / "out/p.patients.jsonl")[0]
    assert [first[name] for name in (*columns, "reason")] == ["a_right.dcm", True, False, True, "1 ungradable"]


def test_patient_ids_are_written_on_request(cli, model, write_dicom, tmp_path):
    write_dicom("a.dcm", PatientID="=1+1")
    write_dicom("b.dcm", PatientID="007", IssuerOfPatientID="north")
    write_dicom("c.dcm", PatientID="007", IssuerOfPatientID="south")
    command = ["predict", tmp_path / "in", "-m", model, "-o", tmp_path / "p.csv", "--write-patient-ids"]
    cli(*command, status=2)
    cli(*command, "--patients", "dicom")
    for name in "p.csv", "p.patients.csv":
        assert [row["patient"] for row in read_rows(tmp_path / name)] == ["'=1+1", "007 (north)", "007 (south)"]


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"PatientID": ""}, "empty or a placeholder"),
        ({"PatientID": "Anonymous"}, "empty or a placeholder"),
        ({"PatientBirthDate": "19620304"}, "another birth date"),
        (None, "not a DICOM file"),
    ],
)
def test_ambiguous_dicom_patient_stops_the_job(cli, model, photos, write_dicom, tmp_path, attributes, cause):
    write_dicom("a.dcm", PatientBirthDate="19510203")
    path = write_dicom("b.dcm", **attributes) if attributes else shutil.copy(photos[0], tmp_path / "in/b.dcm")
    command = ["predict", tmp_path / "in", "-m", model, "-o", tmp_path / "p.csv", "--patients", "dicom"]
    error = cli(*command, status=1).stderr.replace(str(path), "FILE")
    assert "FILE" in error and cause in error and "PRIVATE" not in error and "19" not in error
    assert os.listdir(tmp_path) == ["in"]
