import re
import shutil

import numpy as np
import pytest
from scipy import stats
from scipy.special import logit

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.jobs.calibrate import calibrate
from hrvrl_fast.jobs.evaluate import evaluate
from hrvrl_fast.spec import ENGINE_FILE, RUN_FILE, WEIGHTS_FILE, ClassifierSpec, ModelSpec
from hrvrl_fast.stats.calibration import fit_temperature, softmax
from hrvrl_fast.stats.outputs import compute_outputs
from hrvrl_fast.stats.referral import decide_referral, fit_referral
from hrvrl_fast.stats.thresholds import decide_labels
from hrvrl_fast.tables.predictions import write_predictions
from tests.evaluation_cases import list_eye_names, simulate_labels, simulate_predictions, write_table

CLASSES = ("0", "1", "2")


@pytest.mark.parametrize("temperature", [0.4, 1, 6])
def test_a_known_temperature_is_recovered(temperature):
    targets, probabilities = simulate_predictions(np.random.default_rng(0), 5000)
    assert fit_temperature(np.log(probabilities) * temperature, targets) == pytest.approx(temperature, rel=0.05)


def test_small_separable_set_gives_probabilities_below_one():
    logits = 3 * np.eye(2)[[0, 1] * 5]
    assert 0.8 < softmax(logits, fit_temperature(logits, logits.argmax(1))).max() < 0.95


def test_the_threshold_is_the_highest_whose_lower_bound_meets_the_target():
    targets, probabilities = simulate_predictions(np.random.default_rng(1), 300)
    referral = fit_referral(probabilities, targets, CLASSES, ["1", "2"], 0.9)
    detected, cases = (
        int(decide_referral(probabilities, CLASSES, referral)[targets > 0].sum()),
        int(np.sum(targets > 0)),
    )
    low, one_fewer = (stats.binomtest(hits, cases).proportion_ci().low for hits in (detected, detected - 1))
    assert one_fewer < 0.9 <= low == pytest.approx(referral.evidence["sensitivity_low"])


def test_target_sensitivity_holds_on_held_out_cases():
    rng = np.random.default_rng(2)
    targets, probabilities = simulate_predictions(rng, 20_000)
    held_out = probabilities[targets == 2]
    sensitivities = []
    for _ in range(300):
        targets, probabilities = simulate_predictions(rng, 300)
        sensitivities.append(
            decide_referral(held_out, CLASSES, fit_referral(probabilities, targets, CLASSES, ["2"], 0.9)).mean()
        )
    assert np.mean(np.array(sensitivities) >= 0.9) >= 0.96
    assert np.mean(sensitivities) < 0.975


@pytest.mark.parametrize(
    ("cases", "patients", "met"), [(36, None, True), (35, None, False), (36, 18, False), (3, None, False)]
)
def test_too_few_referable_cases_log_a_warning(caplog, cases, patients, met):
    targets = np.repeat([0, 1], cases)
    scores = np.linspace(0.1, 0.9, 2 * cases)
    probabilities = np.stack([1 - scores, scores], 1)
    names = patients and [str(row // 2) for row in range(2 * cases)]
    referral = fit_referral(probabilities, targets, ("0", "1"), ["1"], 0.9, names)
    assert referral.evidence["target_met"] == met
    assert ("Too few referable cases" in caplog.text) != met
    assert decide_referral(probabilities, ("0", "1"), referral).tolist() == ((targets == 1) | (cases == 3)).tolist()


def test_all_classes_referable_is_rejected():
    with pytest.raises(HrvrlError, match="not all"):
        fit_referral(np.eye(3), np.arange(3), CLASSES, CLASSES, 0.9)


@pytest.fixture
def site_model(tmp_path):
    """A model at temperature 2 whose logits need 5, and a function that writes any model's predictions."""
    ModelSpec("atto", ClassifierSpec(CLASSES, temperature=2.0)).write(tmp_path / "model")
    (tmp_path / "model" / WEIGHTS_FILE).write_bytes(b"weights")
    targets, probabilities = simulate_predictions(np.random.default_rng(3), 3000)
    logits = 5 * np.log(probabilities)
    logits[0] = np.nan

    def write_model_predictions(model):
        spec = ModelSpec.read(model).classifier
        return write_table(model.with_suffix(".csv"), targets, softmax(logits, spec.temperature), spec)

    return tmp_path / "model", write_model_predictions


def test_calibrate_accounts_for_the_existing_temperature(cli, site_model, tmp_path):
    model, write_model_predictions = site_model
    result = cli(
        "calibrate",
        model,
        write_model_predictions(model),
        "--refer",
        "1,2",
        "--sensitivity",
        0.95,
        "-o",
        tmp_path / "second",
    )
    assert "not labelled: 1." in result.stderr
    second = ModelSpec.read(tmp_path / "second").classifier
    assert second.temperature == pytest.approx(5, rel=0.05)
    assert ModelSpec.read(model).classifier.temperature == 2

    printed = cli("evaluate", write_model_predictions(tmp_path / "second")).stdout
    assert f"{second.referral.evidence['sensitivity']:.3f} (0.95" in printed
    cli("calibrate", tmp_path / "second", tmp_path / "second.csv", "-o", tmp_path / "third")
    third = ModelSpec.read(tmp_path / "third").classifier
    assert (third.referral.classes, third.referral.target_sensitivity) == (("1", "2"), 0.95)
    assert (third.temperature, third.referral.threshold) == pytest.approx(
        (second.temperature, second.referral.threshold), rel=1e-3
    )
    rejected = cli("calibrate", model, tmp_path / "second.csv", "-o", tmp_path / "fourth", status=1)
    assert "calibrate the model that made this table" in rejected.stderr


def test_calibrate_copies_the_other_files_of_runs_and_engine_directories(cli, site_model, tmp_path):
    model, write_model_predictions = site_model
    predictions = write_model_predictions(model)
    (tmp_path / RUN_FILE).write_text("{}")
    cli("calibrate", tmp_path, predictions, "-o", tmp_path / "from-run")
    assert (tmp_path / "from-run" / WEIGHTS_FILE).read_bytes() == b"weights"

    (model / ENGINE_FILE).write_text("{}")
    shutil.copytree(tmp_path / "from-run", model / "segmenter")
    cli("calibrate", model, predictions, "-o", tmp_path / "engine")
    files = [path.relative_to(model) for path in model.rglob("*.*")]
    changed = [str(file) for file in files if (model / file).read_bytes() != (tmp_path / "engine" / file).read_bytes()]
    assert changed == ["config.json"]


def test_calibrate_writes_no_output_for_invalid_arguments(cli, site_model, tmp_path):
    model, write_model_predictions = site_model
    predictions, output = write_model_predictions(model), tmp_path / "new"
    other = write_table(tmp_path / "other.csv", [0, 1], np.eye(2))
    one_class = write_table(tmp_path / "alike.csv", [0, 0], np.eye(3)[:2])
    for arguments, message in [
        ([predictions, "-o", model], "already exists"),
        ([predictions, "-o", model / "inner"], "inside the model"),
        ([predictions, "--sensitivity", 0.9, "-o", output], "--refer"),
        ([predictions, "--refer", 2, "--specificity", 0.9, "--threshold", 0.5, "-o", output], "only one of"),
        ([predictions, "--photos", tmp_path], "--photos needs -o"),
        ([other, "-o", output], "has the classes '0', '1', but"),
        ([one_class, "-o", output], "needs two classes"),
    ]:
        assert message in cli("calibrate", model, *arguments, status=1).stderr
    assert not output.exists()


def test_recalibrated_card_has_the_terms_but_not_the_old_scores(cli, site_model, tmp_path):
    model, write_model_predictions = site_model
    card = "# m\n\n## Data and terms\n\nNon-commercial.\n\n### Sources\n\nIDRiD\n\n## Scores\n\nSensitivity 0.938\n"
    (model / "README.md").write_text(card)
    cli("calibrate", model, write_model_predictions(model), "--refer", "2", "-o", tmp_path / "new")
    actual, threshold = (
        (tmp_path / "new" / "README.md").read_text(),
        ModelSpec.read(tmp_path / "new").classifier.referral.threshold,
    )
    assert "Sensitivity 0.938" not in actual
    assert str(tmp_path) not in actual
    assert f"threshold {threshold:.4g}" in actual
    assert actual.endswith("## Data and terms\n\nNon-commercial.\n\n### Sources\n\nIDRiD\n")
    assert (model / "README.md").read_text() == card


def test_printed_threshold_gives_the_printed_operating_point(cli, site_model, tmp_path):
    model, write_model_predictions = site_model
    arguments, files = ["calibrate", model, write_model_predictions(model), "--refer", "2"], set(tmp_path.rglob("*"))
    printed = cli(*arguments).stdout
    assert set(tmp_path.rglob("*")) == files
    pattern = r"--sensitivity {} +(\S+) +(\S+) \(.*?\) +(\S+) \(.*?\) +(\S+)"
    threshold, sensitivity, specificity, change = map(float, re.search(pattern.format("0.98"), printed).groups())
    assert change == pytest.approx(
        specificity - float(re.search(pattern.format("0.9, chosen"), printed)[3]), abs=0.0011
    )

    cli(*arguments, "--threshold", threshold, "-o", tmp_path / "new")
    actual = evaluate(write_model_predictions(tmp_path / "new"))["referral"]["graded"]
    assert ModelSpec.read(tmp_path / "new").classifier.referral.threshold == threshold
    assert [round(actual[name]["value"], 3) for name in ("sensitivity", "specificity")] == [sensitivity, specificity]
    assert calibrate(tmp_path / "new", tmp_path / "new.csv", None).after.referral.target_sensitivity == 0.9
    assert re.search(r"--specificity 0\.9 +\S+ +\S+ \(.*?\) +0\.9\d+ \(0\.90", printed)
    assert (tmp_path / "new" / "operating_points.png").read_bytes().startswith(b"\x89PNG")


def test_target_specificity_is_met_and_stays_the_default(site_model, tmp_path):
    model, write_model_predictions = site_model
    calibrate(model, write_model_predictions(model), tmp_path / "new", referable=["2"], specificity=0.95)
    predictions = write_model_predictions(tmp_path / "new")
    actual = evaluate(predictions)["referral"]["graded"]
    assert 0.95 <= actual["specificity"]["low"] < 0.951
    (curve,) = calibrate(tmp_path / "new", predictions, None).operating_points.curves
    assert curve.chosen.specificity == curve.before.specificity == pytest.approx(actual["specificity"])
    assert curve.chosen.sensitivity["low"] == ModelSpec.read(tmp_path / "new").classifier.referral.target_sensitivity


def test_multilabel_model_gets_a_temperature_and_a_threshold_for_each_label(cli, tmp_path):
    spec = ClassifierSpec(("a|b", "c", "unknown"), task="multilabel", temperature=2.0, thresholds=(0.5, 0.6, 0.7))
    ModelSpec("atto", spec).write(model := tmp_path / "model")
    (model / "README.md").write_text("# model\n")
    targets, probabilities = simulate_labels(np.random.default_rng(4), 2000)
    logits, targets[:, 2], path = 5 * logit(probabilities), np.nan, tmp_path / "p.csv"
    write_predictions(path, spec, list_eye_names(2000), compute_outputs(spec, logits), labels=targets)

    printed = cli("calibrate", model, path, "--sensitivity", 0.8, "-o", tmp_path / "new").stdout
    after = ModelSpec.read(tmp_path / "new").classifier
    sensitivity = decide_labels(after, compute_outputs(after, logits))[targets[:, 0] == 1, 0].mean()
    assert after.temperature == pytest.approx(5, rel=0.1)
    assert 0.8 < sensitivity < 0.86
    assert re.search(rf"a\|b +\d+ +\S+ +{sensitivity:.3f}", printed)
    assert "\n| a\\|b | " in (tmp_path / "new" / "README.md").read_text()
    assert "but not --refer" in cli("calibrate", model, path, "--threshold", 0.5, status=1).stderr
    assert "the model that made this table" in cli("calibrate", tmp_path / "new", path, status=1).stderr

    ModelSpec("atto", ClassifierSpec(("age",), task="regression")).write(model)
    assert "is a regression model" in cli("calibrate", model, path, status=1).stderr
    ModelSpec("atto", ClassifierSpec(spec.classes)).write(model)
    assert "is a multilabel table" in cli("calibrate", model, path, status=1).stderr
