"""The text of an evaluation's tables."""

import numpy as np
import pytest

from hrvrl_fast.jobs.evaluate import evaluate
from hrvrl_fast.reports.summary import format_summary


@pytest.mark.parametrize(("slope", "star_count"), [(1, 2), (0, 0)])
def test_only_a_difference_whose_interval_excludes_zero_has_a_star(tmp_path, slope, star_count):
    labels = np.arange(-20, 21)
    rows = "".join(f"{index}.jpg,{slope * label},{label}\n" for index, label in enumerate(labels))
    (tmp_path / "predictions.csv").write_text(f"image,prediction,label\n{rows}")
    assert format_summary(evaluate(tmp_path / "predictions.csv", task="regression")).count("*") == star_count
