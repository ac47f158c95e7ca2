import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.jobs.evaluate import evaluate
from hrvrl_fast.spec import ClassifierSpec, Referral
from tests.evaluation_cases import list_eye_names, simulate_predictions, write_table

TARGETS, PROBABILITIES = simulate_predictions(np.random.default_rng(0), 240, classes=2)
AGES = np.repeat(np.arange(120) // 2 + 20, 2)


@pytest.fixture
def tables(tmp_path):
    names, probabilities = list_eye_names(240), PROBABILITIES.copy()
    probabilities[:2] = np.nan
    spec = ClassifierSpec(("0", "1"), referral=Referral(("1",), 0.4, 0.9))
    path = write_table(tmp_path / "p.csv", None, probabilities, spec, names, folds=np.arange(240) // 20)
    sites = np.where(np.arange(240) < 200, "<north>", np.where(TARGETS, "South", "NA"))
    sites[:2] = "broken"
    columns = {
        "grade": TARGETS,
        "Site": sites,
        "age": AGES,
        "score": 1 - 1 / AGES,
        "text": [*AGES[1:], "90+"],
        "empty": "",
    }
    pd.DataFrame(columns, names).to_csv(tmp_path / "l.csv", index_label="image")
    return path, tmp_path / "l.csv"


def test_subgroups_of_either_table_match_sklearn_and_state_their_caveats(cli, tables, tmp_path):
    result = evaluate(*tables, by=["site", "fold"], output=tmp_path / "out")
    sites = result["subgroups"]["site"]
    assert set(sites) == {"<north>", "broken", "South", "(blank)"}
    actual, expected = sites["<north>"]["auroc_referral"], roc_auc_score(TARGETS[2:200], PROBABILITIES[2:200, 1])
    assert actual["low"] < actual["value"] == pytest.approx(expected)
    assert (sites["<north>"]["notes"], sites["broken"]["notes"]) == ([], ["nothing scored"])
    assert sites["broken"]["referral"]["referred"]["value"] == 1
    assert (sites["South"]["auroc_referral"]["value"], sites["South"]["notes"][-1]) == (None, "only class '1'")
    assert list(result["subgroups"]["fold"]) == list(map(str, range(12)))
    assert "<th>&lt;north&gt;</th>" in (tmp_path / "out" / "report.html").read_text()
    printed = cli("evaluate", tables[0], "--labels", tables[1], "--by", "site", "--level", "patient").stdout
    assert re.search(r"\n  South +\d+ +0 +undefined .* only \d+ patients; only class '1'", printed)


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("age", {"< 35": 60, "35 to < 50": 60, "50 to < 65": 60, "65 and above": 60}),
        ("age:70,30.5", {"< 30.5": 44, "30.5 to < 70": 156, "70 and above": 40}),
        ("score", {"< 0.97142": 60, "0.97142 to < 0.98": 60, "0.98 to < 0.98461": 60, "0.98461 and above": 60}),
        ("eye", {"left": 120, "right": 120}),
    ],
)
def test_rows_are_divided_by_range_or_by_eye(tables, by, expected):
    (subgroups,) = evaluate(*tables, by=by)["subgroups"].values()
    assert [(name, subgroup["counts"]["rows"]) for name, subgroup in subgroups.items()] == list(expected.items())


def test_patient_with_photographs_in_two_subgroups_is_mixed(tables):
    assert list(evaluate(*tables, by="eye", level="patient")["subgroups"]["eye"]) == ["(mixed)"]


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("camera", "is in neither"),
        ("empty", "is blank for every"),
        ("age:each", "60 subgroups, but the limit is 50"),
        ("text", r"'90\+' is not a number"),
        (["age", "Age:50"], "twice"),
    ],
)
def test_unusable_column_is_rejected(tables, by, message):
    with pytest.raises(HrvrlError, match=message):
        evaluate(*tables, by=by)
