"""The grouping of a fine-tuning split by patient, through the command line."""

import re
import signal

import pandas as pd
import pytest

from hrvrl_fast.tables.patients import PhotoIdentity
from hrvrl_fast.training.classification import ClassificationTask
from tools.synthetic import draw_fundus, save_image

pytestmark = pytest.mark.usefixtures("disable_reports")
PATIENT_COUNT = 12


@pytest.fixture
def create_arguments(classifier_model, tmp_path):
    """Write two photographs of each patient, named by `templates`, and return the options that train on them."""

    def write_dataset(*templates, has_table=True):
        rows = ["image,label"]
        for patient in range(PATIENT_COUNT):
            for index, template in enumerate(templates):
                name, label = template.format(patient + 1), patient % 2
                path = tmp_path / "photos" / ("" if has_table else str(label)) / f"{name}.jpg"
                save_image(path, draw_fundus(2 * patient + index, 200, 180)[0])
                rows.append(f"{name},{label}")
        (tmp_path / "labels.csv").write_text("\n".join(rows))
        data = [tmp_path / "photos", *["--labels", tmp_path / "labels.csv"] * has_table, "-o", tmp_path / "run"]
        return [*data, "--init", classifier_model, "--input-size", 64, "--device", "cpu", "--region-share", 0]

    return write_dataset


def count_straddling_patients(run):
    manifest = pd.read_csv(run / "data.csv")
    assert set(manifest["split"]) == {"train", "val"}
    patients = manifest["image"].str.extract(r"(\d{4})")[0]
    return (manifest.groupby(patients)["split"].nunique() > 1).sum()


@pytest.mark.parametrize("has_table", [True, False])
def test_fellow_eyes_stay_in_one_split(cli, create_arguments, tmp_path, has_table):
    result = cli("finetune", *create_arguments("{:04}_OD_f_1", "{:04}_OI_f_1", has_table=has_table), "--frozen")
    assert count_straddling_patients(tmp_path / "run") == 0
    assert "grouped by patient: 24 photographs of 12 patients, from the eye tokens" in result.stderr


@pytest.mark.parametrize("command", [["finetune"], ["study", "label-efficiency", "--fractions", "1"]])
@pytest.mark.parametrize("has_table", [True, False])
def test_repeated_identifier_requires_the_suggested_pattern(cli, create_arguments, tmp_path, command, has_table):
    arguments = [*command, *create_arguments("{:04}_disc", "{:04}_macula", has_table=has_table), "--frozen"]
    (pattern,) = re.findall(r"--patient-pattern '(.+?)'", cli(*arguments, status=1).stderr)
    assert not (tmp_path / "run").exists()
    assert "of 12 patients, from --patient-pattern" in cli(*arguments, "--patient-pattern", pattern).stderr
    assert count_straddling_patients(tmp_path / "run") == 0


def test_pattern_must_match_every_labelled_photograph_or_be_none(cli, create_arguments, tmp_path):
    arguments = ["finetune", *create_arguments("{:04}_disc", "{:04}_macula"), "--frozen", "--patient-pattern"]
    assert "0001_macula.jpg: --patient-pattern" in cli(*arguments, r"(\d+)_disc", status=1).stderr
    assert "not a valid regular expression" in cli(*arguments, "(", status=1).stderr
    assert "grouped by photograph: 24 photographs with no known patient" in cli(*arguments, "none").stderr
    assert pd.read_csv(tmp_path / "run" / "data.csv")["patient"].isna().all()


@pytest.mark.parametrize("templates", [("{:04}_OD_f_1", "{:04}_OI_f_1"), ("{:04}_disc", "{:04}_macula")])
def test_run_that_started_without_patients_resumes_with_its_split(cli, create_arguments, tmp_path, templates):
    arguments = ["finetune", *create_arguments(*templates), "--epochs", 2, "--no-distil"]
    update_averages = ClassificationTask.update_averages

    def send_sigterm(task, step):
        update_averages(task, step)
        signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:  # an earlier release found no patient in these names, and went on
        patch.setattr("hrvrl_fast.datasets.layouts.identify_photos", lambda names, _: [PhotoIdentity()] * len(names))
        patch.setattr("hrvrl_fast.datasets.grouping.find_repeated_identifier", lambda cases: None)
        patch.setattr(ClassificationTask, "update_averages", send_sigterm)
        assert "stopped at step 1" in cli(*arguments, status=1).stderr
    manifest = (tmp_path / "run" / "data.csv").read_text()
    assert "other settings" in cli(*arguments, "--patient-pattern", r"^\d+", status=1).stderr
    messages = cli(*arguments).stderr
    assert "resuming at step 1 of" in messages and "the names suggest other patients" in messages
    assert (tmp_path / "run" / "data.csv").read_text() == manifest
