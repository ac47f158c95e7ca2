import base64
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, roc_auc_score

from hrvrl_fast.jobs.evaluate import evaluate
from hrvrl_fast.reports.plots import create_plot, encode_figure_url
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, Referral
from tests.evaluation_cases import simulate_posterior, simulate_predictions, write_table


def remove_referral_columns(path):
    """Rewrite a table as earlier releases wrote it."""
    columns = ["referral_score", "referable_classes", "quality_score"]
    pd.read_csv(path, dtype=str).drop(columns=columns).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    ("name", "macro", "micro"),
    [
        ("idrid_hrvrl", 0.8459, 0.8725),
        ("idrid_retfound", 0.8241, 0.8503),
        ("messidor2_hrvrl", 0.9425, 0.9669),
        ("messidor2_retfound", 0.8885, 0.9345),
        ("papila_hrvrl", 0.8991, 0.9395),
        ("papila_retfound", 0.8544, 0.9063),
    ],
)
def test_published_predictions_give_the_reference_auroc(cli, real_data, name, macro, micro):
    result = json.loads(cli("evaluate", real_data / "paper-predictions" / f"{name}.csv", "--json").stdout)
    assert (round(result["auroc_macro"]["value"], 4), round(result["auroc_micro"]["value"], 4)) == (macro, micro)


def test_row_counts_sum_to_the_table_length(cli, tmp_path):
    targets, probabilities = simulate_predictions(np.random.default_rng(0), 60)
    statuses = ["ungradable"] * 3 + ["unreadable"] + ["ok"] * 56
    names = [f"{row // 2}_{'right' if row % 2 else 'left'}" for row in range(60)]
    path = write_table(
        tmp_path / "p.csv", None, probabilities, names=[f"{name}.jpeg" for name in names], statuses=statuses
    )
    rows = [f"{name};{target}.0" for name, target in zip(names[:-2], targets, strict=False)]
    (tmp_path / "l.csv").write_text("\n".join(["image;level", *rows[::-1], "99_left;1"]))

    result = json.loads(cli("evaluate", path, "--labels", tmp_path / "l.csv", "--json").stdout)
    counts = {"rows": 60, "scored": 54, "ungradable": 3, "unreadable": 1, "unlabelled": 2, "patients": 27}
    assert result["counts"] == counts | {"labels_without_prediction": 1}
    assert result["auroc_macro"]["value"] == pytest.approx(
        roc_auc_score(targets[4:-2], probabilities[4:-2], multi_class="ovr")
    )
    assert result["confusion"] == confusion_matrix(targets[4:-2], probabilities[4:-2].argmax(1)).tolist()
    assert sum(actual["not_graded"] for actual in result["per_class"].values()) == 4
    printed = cli("evaluate", path, "--labels", tmp_path / "l.csv").stdout
    assert "54 scored, 3 ungradable, 1 unreadable, 2 unlabelled" in printed
    assert "resamples of 27 patients" in printed


def test_result_is_invariant_to_row_and_column_order(tmp_path):
    path = write_table(tmp_path / "p.csv", *simulate_predictions(np.random.default_rng(1), 40))
    before = evaluate(path)
    header, *rows = (",".join(line.split(",")[::-1]) for line in path.read_text().splitlines())
    path.write_text("\n".join([header, *rows[::-1]]))
    assert evaluate(path) == before
    assert evaluate(path, seed=1)["auroc_macro"]["low"] != before["auroc_macro"]["low"]


def test_referral_counts_ungraded_photographs_as_referred(cli, tmp_path):
    targets, probabilities = simulate_predictions(np.random.default_rng(2), 200, classes=4)
    probabilities[:20] = np.nan
    spec = ClassifierSpec(("0", "1", "2", "3"), referral=Referral(("1", "3"), 0.4, 0.9))
    actual = evaluate(write_table(tmp_path / "p.csv", targets, probabilities, spec))["referral"]
    referred, referable = ~(probabilities[:, [1, 3]].sum(1) < 0.4), targets % 2 == 1
    assert actual["classes"] == ["1", "3"]
    assert actual["sensitivity"]["value"] == referred[referable].mean()
    assert actual["specificity"]["value"] == np.mean(~referred[~referable])
    assert actual["graded"]["specificity"]["value"] == np.mean(~referred[20:][~referable[20:]])
    assert actual["ppv"]["value"] == referable[referred].mean()

    refer_all = ClassifierSpec(spec.classes, referral=Referral(("3",), 0.0, 0.9))
    path = remove_referral_columns(write_table(tmp_path / "p.csv", targets, probabilities, refer_all))
    assert "name them with --refer" in cli("evaluate", path).stdout
    assert re.search(r"Specificity +0\.000", cli("evaluate", path, "--refer", "3").stdout)


def test_two_models_are_compared_on_the_photographs_that_both_graded(cli, tmp_path):
    rng = np.random.default_rng(3)
    targets, strong = simulate_predictions(rng, 200, classes=2, signal=2)
    weak = simulate_posterior(rng, targets, 2, signal=0.5)
    weak[:10] = np.nan
    first = write_table(tmp_path / "a.csv", targets, strong, ClassifierSpec(("healthy", "ill")))
    names = [f"site/EYE{row:05}.png" for row in range(200)]
    second = write_table(
        tmp_path / "b.csv", 1 - targets[::-1], weak[::-1, ::-1], ClassifierSpec(("Ill", "Healthy")), names[::-1]
    )

    actual = evaluate(first, against=second)["against"]
    difference = roc_auc_score(targets[10:], strong[10:, 1]) - roc_auc_score(targets[10:], weak[10:, 1])
    assert actual["shared"] == 190
    assert actual["difference"]["auroc_macro"]["value"] == pytest.approx(difference) == actual["delong"]["value"]
    assert actual["difference"]["auroc_macro"]["low"] == pytest.approx(actual["delong"]["low"], abs=0.015)
    assert actual["delong"]["p"] < 1e-3
    assert "leaves out 10" in cli("evaluate", first, "--against", second).stdout
    assert evaluate(first, against=first)["against"]["difference"]["accuracy"] == {"value": 0, "low": 0, "high": 0}

    write_table(second, 1 - targets, weak, ClassifierSpec(("healthy", "ill")))
    assert "labels differ" in cli("evaluate", first, "--against", second, status=1).stderr


def test_report_is_self_contained_and_escapes_user_text(cli, tmp_path):
    targets, probabilities = simulate_predictions(np.random.default_rng(4), 10_000)
    spec = ClassifierSpec(("<script>", r"$\bad{$", "absent"), referral=Referral(("<script>",), 0.3, 0.9))
    path = write_table(tmp_path / "<b>.csv", targets % 2, probabilities, spec)
    printed = cli("evaluate", path, "--against", path, "--json", "-o", tmp_path / "out").stdout
    page = (tmp_path / "out" / "report.html").read_text()
    assert json.loads(printed) == json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * 4
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "undefined" in page
    assert len(page) < 600_000


def test_single_row_report_overwrites_only_an_earlier_evaluation(cli, tmp_path):
    path = write_table(tmp_path / "p.csv", [1], np.array([[0.2, 0.8]]))
    (tmp_path / "report.html").write_text("explanations")
    assert "no manifest shows that evaluate wrote it" in cli("evaluate", path, "-o", tmp_path, status=1).stderr
    assert "is a file" in cli("evaluate", path, "-o", path, status=1).stderr
    for _ in range(2):
        assert re.search("AUROC, macro +undefined", cli("evaluate", path, "-o", tmp_path / "out").stdout)


def test_plot_with_missing_glyphs_is_encoded_as_svg():
    url = encode_figure_url(create_plot("轻度", "y")[0])
    assert ">轻度<" in base64.b64decode(url.partition(",")[2]).decode()


def test_table_without_scorable_rows_is_rejected(cli, tmp_path):
    path = write_table(tmp_path / "p.csv", None, np.eye(2))
    assert "--labels" in cli("evaluate", path, status=1).stderr
    (tmp_path / "l.csv").write_text("image,label\nother,1\n")
    assert "none of its names" in cli("evaluate", path, "--labels", tmp_path / "l.csv", status=1).stderr
    assert "was graded" in cli("evaluate", write_table(path, [0], np.full((1, 2), np.nan)), status=1).stderr


def test_evaluate_and_calibrate_import_no_unused_library(tmp_path):
    write_table(tmp_path / "p.csv", *simulate_predictions(np.random.default_rng(5), 20))
    ModelSpec("atto", ClassifierSpec(("0", "1", "2"))).write(tmp_path / "model")
    script = """
import os, sys
from hrvrl_fast.cli import main
os.chdir(sys.argv[1])
main("calibrate model p.csv -o new".split(), standalone_mode=False)
assert "numba" not in sys.modules
main("evaluate p.csv".split(), standalone_mode=False)
assert not {"torch", "pandas", "sklearn", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_recorded_referable_classes_give_the_leading_metrics(cli, tmp_path):
    rng = np.random.default_rng(6)
    targets, strong = simulate_predictions(rng, 300, classes=5, signal=2)
    weak, positive = simulate_posterior(rng, targets, 5, signal=0.7), targets >= 2
    # With a threshold of 0 every row is referred, so the decisions cannot reveal the classes.
    specs = [ClassifierSpec(tuple("01234"), referral=Referral(tuple("234"), threshold, 0.9)) for threshold in (0, 0.6)]
    first = write_table(tmp_path / "a" / "p.csv", targets, strong, specs[0])
    second = write_table(tmp_path / "b" / "p.csv", targets, weak, specs[1])

    result = evaluate(first, against=second, output=tmp_path / "out")
    aurocs = [roc_auc_score(positive, probabilities[:, 2:].sum(1)) for probabilities in (strong, weak)]
    referred, against = weak[:, 2:].sum(1) >= 0.6, result["against"]
    assert result["referral"]["classes"] == ["2", "3", "4"]
    assert result["auroc_referral"]["low"] < result["auroc_referral"]["value"] == pytest.approx(aurocs[0])
    assert against["difference"]["auroc_referral"]["value"] == pytest.approx(aurocs[0] - aurocs[1])
    assert against["delong_referral"]["low"] == pytest.approx(against["difference"]["auroc_referral"]["low"], abs=0.015)
    assert against["other"]["sensitivity_referral"]["value"] == referred[positive].mean()
    assert against["difference"]["specificity_referral"]["value"] == pytest.approx(-np.mean(~referred[~positive]))
    assert (result["predictions"], against["predictions"]) == ("a/p.csv", "b/p.csv")
    page = (tmp_path / "out" / "report.html").read_text()
    assert str(tmp_path) not in page + (tmp_path / "out" / "metrics.json").read_text()
    for text in (page, cli("evaluate", first, "--against", second).stdout):
        titles = ["Referable AUROC", "Sensitivity", "Specificity", "Referral sensitivity", "AUROC, macro"]
        assert sorted(titles, key=text.index) == titles


def test_table_without_recorded_classes_infers_them_or_takes_them_from_refer(tmp_path):
    targets, probabilities = simulate_predictions(np.random.default_rng(7), 100)
    expected = pytest.approx(roc_auc_score(targets > 0, probabilities[:, 1:].sum(1)))
    spec = ClassifierSpec(("0", "1", "2"), referral=Referral(("1", "2"), 0.5, 0.9))
    path = remove_referral_columns(write_table(tmp_path / "old.csv", targets, probabilities, spec))
    assert path.read_text().startswith("image,status,reason,prediction,refer,p_0,p_1,p_2,label\n")
    assert evaluate(path)["auroc_referral"]["value"] == expected
    plain = write_table(tmp_path / "plain.csv", targets, probabilities)
    assert evaluate(plain)["auroc_referral"]["value"] is None
    assert evaluate(plain, referable=["1", "2"])["auroc_referral"]["value"] == expected
    assert evaluate(plain, against=path)["against"]["this"]["auroc_referral"]["value"] == expected
