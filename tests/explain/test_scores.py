import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import accuracy_score, average_precision_score, f1_score

from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.explain.lesions import ALL_LESIONS, COLUMNS, compare_lesions, compute_average_precision, score_lesions
from hrvrl_fast.stats.means import estimate_mean
from hrvrl_fast.stats.segmentation import compute_segmentation_scores

random_generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def create_square_mask(top, left, size=10):
    mask = np.zeros((280, 320), bool)
    mask[top : top + size, left : left + size] = True
    return mask


@pytest.mark.parametrize("seed", range(3))
def test_segmentation_scores_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.choice(np.uint8([0, 1, 2, 3, 8]), 400), rng.choice(np.uint8([0, 1, 2, 3]), 400)
    is_artery, has_type = rng.random(400) < 0.5, np.isin(truth, [1, 2])
    dice_scores = [
        f1_score(np.isin(truth, kinds), np.isin(predicted, kinds)) for kinds in ([1, 3], [2, 3], [1, 2, 3, 8])
    ]
    accuracy = accuracy_score(truth[has_type] == 1, is_artery[has_type])
    assert list(compute_segmentation_scores(predicted, is_artery, truth).values()) == pytest.approx(
        [*dice_scores, accuracy]
    )


def test_scores_of_empty_masks_are_undefined():
    empty = np.zeros(9, np.uint8)
    assert np.isnan(list(compute_segmentation_scores(empty, empty > 0, empty).values())).all()


@given(random_generators)
def test_pixel_aupr_agrees_with_scikit_learn(rng):
    levels, lesion = rng.integers(0, rng.integers(1, 256), 200), np.append(rng.random(199) < 0.2, True)
    counts = (np.bincount(levels[kind], minlength=256) for kind in (lesion, ~lesion))
    assert compute_average_precision(*counts) == pytest.approx(average_precision_score(lesion, levels))


def test_mean_interval_agrees_with_scipy():
    values = np.random.default_rng(0).random(12)
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert list(estimate_mean([*values, np.nan]).values()) == pytest.approx([values.mean(), *interval])
    assert estimate_mean([0.5]) == {"value": 0.5, "low": None, "high": None} and estimate_mean([])["value"] is None


@pytest.mark.parametrize("framing", ["disc", "pad", "center"])
def test_lesion_scores_of_a_map_that_covers_the_left_half(photos, framing):
    frame = load_framed(photos[0], framing, 128).frame
    heatmap = np.zeros((128, 128), np.float32)
    heatmap[:, :64] = 0.6
    left, middle, right = (
        create_square_mask(135, 35),
        create_square_mask(135, 180),
        create_square_mask(135, 275),
    )  # the fundus spans x = 26 to 294
    masks = {"a": left, "b": middle | right, "none": np.zeros_like(left)}
    rows = score_lesions(heatmap, frame, masks, [("a", left), ("b", middle), ("b", right)])
    assert list(rows) == ["a", "b", ALL_LESIONS]
    assert rows[ALL_LESIONS]["covered"] == pytest.approx(0.5, abs=0.01)
    assert rows["a"]["prevalence"] == pytest.approx(100 / (np.pi * 134.4**2), rel=0.03)
    assert rows["a"]["aupr"] == pytest.approx(2 * rows["a"]["prevalence"], rel=0.03)
    assert [rows[name]["quarter_recall"] for name in "ab"] == pytest.approx([0.5, 0], abs=0.02)  # half of a flat half
    assert [rows[name]["quarter_disc_recall"] for name in "ab"] == [0, 0.5]
    for name, recall, disc in [("a", 1, 0), ("b", 0, 0.5), (ALL_LESIONS, 1 / 3, 1 / 3)]:
        actual = [rows[name][column] for column in ("recall", "concordance", "disc_recall", "disc_concordance")]
        assert actual == pytest.approx([recall, recall, disc, disc])


@pytest.mark.parametrize("level", [0, 1])
def test_a_constant_map_scores_the_same_as_the_disc(photos, level):
    frame = load_framed(photos[0], "disc", 128).frame
    row = score_lesions(np.full((128, 128), level, np.float32), frame, {"a": create_square_mask(100, 100)})[ALL_LESIONS]
    assert row["recall"] == row["disc_recall"] == row["covered"] == level
    assert row["aupr"] == pytest.approx(row["prevalence"]) and np.isnan(row["concordance"])


def test_two_runs_are_compared_on_the_photographs_that_they_share():
    first, second = np.random.default_rng(0).random((2, 12)) + np.array([[0.3], [0]])

    def create_run(recalls, start):
        blank = dict.fromkeys(COLUMNS, np.nan)
        return {str(image): {ALL_LESIONS: blank | {"recall": recall}} for image, recall in enumerate(recalls, start)}

    (test,) = compare_lesions(create_run(first, 0), create_run(second, 2))
    assert (test["photographs"], test["median"]) == (10, np.median(first[2:]))
    assert test["p"] == pytest.approx(stats.mannwhitneyu(first[2:], second[:10]).pvalue)
