import itertools
import json

import cv2
import numpy as np
import pytest
import torch
from captum.attr import ShapleyValues
from hypothesis import given
from hypothesis import strategies as st
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

from hrvrl_fast import Screener
from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.loading import Framed
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.explain.deletion import FRACTIONS, erase_by_maps, generate_random_map
from hrvrl_fast.explain.maps import View, normalize_maps, upsample_map
from hrvrl_fast.explain.shapley import compute_positive_shares, compute_shapley_values, get_equivalent_subsets
from hrvrl_fast.inference.explanation import Explainer, Explanation
from hrvrl_fast.models.serialization import load_model, save_model
from hrvrl_fast.regions import REGIONS, mask_subsets, normalize_pixels
from hrvrl_fast.reports.montages import render_explanation_montage
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, Referral
from tools.random_weights import create_random_network

subset_scores = st.lists(st.floats(0, 1), min_size=8, max_size=8).map(np.array)


class ChannelsFirstNetwork(torch.nn.Module):
    """The network with the interface that Captum and pytorch-grad-cam expect: NCHW input, logits output."""

    def __init__(self, directory):
        super().__init__()
        self.network, self.last_map = load_model(directory), torch.nn.Identity()

    def forward(self, x):
        last = self.last_map(self.network.encoder(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
        return self.network.head(last.mean((2, 3)))


def create_subset_input(view, subset):
    pixels = mask_subsets(view.photo[None], view.regions[None], [subset])[0]
    return torch.from_numpy(normalize_pixels(pixels)).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def explanation(screener, photos, masks):
    return next(screener.explain(photos[0], av=masks[0], class_name="predicted"))


def compute_log_odds(logits):
    """The log-odds of classes 1 and 2, straight from their definition."""
    return torch.logit((logits / 1.7).softmax(-1)[..., 1:].sum(-1))


# For each outcome: the changes to the classifier, `class_name`, the score and the quantity whose Grad-CAM is the map.
OUTCOMES = {
    "referral": (
        {"referral": Referral(("1", "2"), 0.001, 0.9)},
        None,
        lambda logits: compute_log_odds(logits).sigmoid(),
        compute_log_odds,
    ),
    "label": (
        {"task": "multilabel", "thresholds": (0.5, 0.001, 0.5)},
        "1",
        lambda logits: (logits[..., 1] / 1.7).sigmoid(),
        lambda logits: logits[..., 1],
    ),
    "value": (
        {"task": "regression", "classes": ("age",), "target_deviation": 12.0},
        None,
        lambda logits: logits[..., 0],
        lambda logits: logits[..., 0],
    ),
}


@pytest.fixture(scope="module", params=list(itertools.product(OUTCOMES, ["probe", "mlp"])), ids="-".join)
def outcome_case(request, photos, masks, tmp_path_factory):
    """An explanation of one outcome, with its screener, and the network, score and map quantity for the oracles."""
    outcome, head = request.param
    changes, class_name, compute_score, compute_map_quantity = OUTCOMES[outcome]
    classifier = ClassifierSpec(
        **{"classes": ("0", "1", "2"), "input_size": 128, "temperature": 1.7, "head": head} | changes
    )
    directory = tmp_path_factory.mktemp(outcome) / "model"
    save_model(create_random_network(ModelSpec("atto", classifier)), directory)
    with Screener(directory, "cpu", "fp32", gate=False) as screener:
        (result,) = screener.explain(photos[1], masks[1], class_name)
        assert result.outcome == outcome
        yield result, screener, ChannelsFirstNetwork(directory), compute_score, compute_map_quantity


def test_every_outcome_has_the_shapley_values_of_captum(outcome_case):
    result, _, network, compute_score, _ = outcome_case

    def score_subset(present):
        return compute_score(network(create_subset_input(result.view, int(present[0] @ torch.tensor([1.0, 2, 4])))))

    expected = ShapleyValues(score_subset).attribute(torch.ones(1, 3))[0]
    assert expected.abs().max() > 0.003
    np.testing.assert_allclose(list(result.shapley.values()), expected, atol=1e-4)


def test_every_outcome_has_the_maps_of_pytorch_grad_cam(outcome_case):
    result, _, network, _, compute_map_quantity = outcome_case
    with GradCAM(network, [network.last_map]) as cam:
        inputs = torch.cat([create_subset_input(result.view, subset) for subset in (1, 2, 4, 7)])
        expected = cam(inputs, [compute_map_quantity] * 4)
        (activations,), (gradients,) = cam.activations_and_grads.activations, cam.activations_and_grads.gradients
    assert expected.max((1, 2)).min() > 0.98
    np.testing.assert_allclose([*result.region_maps.values(), result.whole_map], expected, atol=2e-3)
    if result.outcome == "value":
        signed = (np.asarray(activations) * np.asarray(gradients)).sum(1)[:3]
        fused = cv2.resize(np.tensordot(list(result.shares.values()), signed, 1), (128, 128))
        np.testing.assert_allclose(result.signed_map, fused, atol=2e-3 * np.abs(fused).max())


def test_every_outcome_has_deletion_curves_and_a_dictionary(outcome_case):
    result, screener, network, compute_score, _ = outcome_case
    view = result.view
    erased = erase_by_maps(
        view.photo, [view.heatmap, generate_random_map(view.photo)], view.frame.compute_fundus_mask()
    )
    with torch.no_grad():
        pixels = torch.from_numpy(normalize_pixels(np.stack([view.photo, erased[2]])))
        expected = compute_score(network(pixels.permute(0, 3, 1, 2)))
    np.testing.assert_allclose(screener.deletion_curves(result)[0, [0, 3]], expected, atol=1e-4)
    values = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    for name in "outcome", "explained_class", "shapley", "shares", "has_evidence", "strength":
        assert values[name] == getattr(result, name)
    assert not {"view", "target", "heatmap"} & values.keys()


GRADES = ClassifierSpec(
    ("0", "1", "2"), referral=Referral(("1", "2"), 0.3, 0.9), display_names=("no", "mild", "severe")
)


def explain_scores(explanation, scores, class_name=None):
    """Explain the referral `scores` [8] on the photograph of `explanation`, with one peak in each map."""
    scores, view = np.array(scores), explanation.view
    maps = np.zeros((7, 3, 8, 8), np.float32)
    maps[:, :, 4, 4] = -1, 1, 1
    logits = np.log(np.stack([1 - scores, scores / 2, scores / 2], 1))
    inputs = [Framed(view.photo, view.frame)], view.regions[None], logits[None], maps[None]
    return Explainer(GRADES, class_name).create_explanations(*inputs)[0]


def measure_colors(result):
    """Return the largest red excess and the largest chroma in the panel of the fused map."""
    pixels = read_pixels(render_explanation_montage(result.view, result.target, result.strength)).astype(int)
    panel = pixels[16:-16, 528:1008]
    return (panel[..., 0] - panel[..., 1]).max(), np.ptp(panel, axis=-1).max()


def test_a_healthy_eye_has_no_shares_and_no_color(explanation):
    result = explain_scores(explanation, [0.01] * 7 + [0.04])  # the three Shapley values are equal and positive
    assert result.explained_class == "referral" and result.shapley == pytest.approx(dict.fromkeys(REGIONS, 0.01))
    assert not (result.has_evidence or result.strength or any(result.shares.values()) or result.heatmap.any())
    assert measure_colors(result)[1] <= 2


def test_the_peak_and_its_color_follow_the_referral_score(explanation):
    results = [explain_scores(explanation, [0.01] * 4 + [score] * 4) for score in (0.225, 0.3001, 0.65, 0.9999)]
    assert [result.refer for result in results] == [False, True, True, True]
    assert [result.strength for result in results] == pytest.approx([0.25, 0.5, 0.75, 1], abs=1e-3)
    assert [result.heatmap.max() for result in results] == pytest.approx([0.25, 0.5, 0.75, 1], abs=1e-3)
    assert [measure_colors(result)[0] > 40 for result in results] == [False, False, True, True]
    assert all(result.shares["background"] == 1 for result in results)


def test_a_class_keeps_a_peak_of_one_and_is_colored_by_its_probability(explanation):
    unlikely, likely = (explain_scores(explanation, [0.001] * 4 + [score] * 4, class_name="2") for score in (0.02, 0.9))
    assert [unlikely.heatmap.max(), likely.heatmap.max()] == pytest.approx([1, 1])
    assert measure_colors(unlikely)[1] < 10 and measure_colors(likely)[1] > 60


def test_a_referred_eye_without_a_positive_effect_is_pictured_with_the_whole_map(explanation):
    result = explain_scores(explanation, [0.99] * 7 + [0.9])
    assert not (result.has_evidence or result.heatmap.any()) and measure_colors(result)[0] > 40


def test_a_notebook_gets_a_png_of_a_graded_photograph_and_text_otherwise(explanation):
    picture = read_pixels(explanation._repr_png_())
    np.testing.assert_allclose(picture[256, 256], explanation.view.photo[63:65, 63:65].mean((0, 1)), atol=12)
    assert picture.shape[1] == 1536 and Explanation("ungradable", "is blank")._repr_png_() is None
    with pytest.raises(HrvrlError, match="ungradable: is blank"):
        Explanation("ungradable", "is blank").to_png()


def test_rectified_maps_of_an_old_engine_give_nearly_the_same_referral_map(real_data, monkeypatch):
    arguments, create_explanations = [], Explainer.create_explanations
    monkeypatch.setattr(
        Explainer, "create_explanations", lambda *values: arguments.append(values) or create_explanations(*values)
    )
    photo = real_data / "idrid/lesions/images/IDRiD_07.jpg"
    with Screener("dr-atto", "cpu", gate=False) as screener:
        (expected,) = screener.explain(photo)
    *others, maps = arguments[0]
    (actual,) = create_explanations(*others, maps.clip(0))
    assert maps.min() < 0 and actual.refer and actual.shares == expected.shares
    assert np.corrcoef(actual.heatmap.ravel(), expected.heatmap.ravel())[0, 1] > 0.9


@given(subset_scores)
def test_shapley_values_are_mean_marginal_contributions_and_sum_to_the_total(scores):
    contributions = dict.fromkeys(REGIONS.values(), 0.0)
    for order in itertools.permutations(contributions):
        for index, bit in enumerate(order):
            contributions[bit] += (scores[sum(order[: index + 1])] - scores[sum(order[:index])]) / 6
    values = compute_shapley_values(scores)
    np.testing.assert_allclose(values, list(contributions.values()), atol=1e-12)
    assert values.sum() == pytest.approx(scores[7] - scores[0], abs=1e-12)
    shares = compute_positive_shares(values)
    assert shares.sum() == pytest.approx(float(values.max() > 0)) and not shares[values <= 0].any()


@given(subset_scores, st.integers(1, 7))
def test_an_absent_region_has_a_shapley_value_of_exactly_zero(scores, present):
    values = compute_shapley_values(scores[get_equivalent_subsets(present)])
    assert all(value == 0 for value, bit in zip(values, REGIONS.values(), strict=True) if not bit & present)
    assert values.sum() == pytest.approx(scores[7] - scores[0], abs=1e-12)


def test_shapley_values_agree_with_captum(model, explanation):
    network = ChannelsFirstNetwork(model)

    def compute_probabilities(present):
        subset = int(present[0] @ torch.tensor([1.0, 2, 4]))
        return (network(create_subset_input(explanation.view, subset)) / 1.7).softmax(1)

    values = ShapleyValues(compute_probabilities).attribute(torch.ones(1, 3), target=int(explanation.explained_class))
    assert values.abs().max() > 0.01
    np.testing.assert_allclose(list(explanation.shapley.values()), values[0], atol=1e-4)
    assert explanation.subset_scores[7] == explanation.probabilities[explanation.prediction]


@pytest.mark.parametrize("name", ["0", "1", "2"])
def test_maps_agree_with_pytorch_grad_cam(screener, model, photos, masks, name):
    (result,) = screener.explain(photos[1], av=masks[1], class_name=name)
    network = ChannelsFirstNetwork(model)
    with GradCAM(network, [network.last_map]) as cam:
        inputs = torch.cat([create_subset_input(result.view, subset) for subset in (1, 2, 4, 7)])
        maps = cam(inputs, [ClassifierOutputTarget(int(name))] * 4)
    assert result.explained_class == name and maps.max() > 0.99
    np.testing.assert_allclose([*result.region_maps.values(), result.whole_map], maps, atol=2e-3)
    fused = np.tensordot(list(result.shares.values()), maps[:3], 1)
    np.testing.assert_allclose(result.heatmap, (fused - fused.min()) / max(np.ptp(fused), 1e-9), atol=3e-3)


@given(st.integers(0, 1000), st.integers(2, 9))
def test_normalizing_before_upsampling_equals_normalizing_after_it(seed, size):
    coarse = np.random.default_rng(seed).standard_normal((size, size), np.float32)
    full = torch.nn.functional.interpolate(torch.from_numpy(coarse)[None, None], scale_factor=16, mode="bilinear")[0, 0]
    np.testing.assert_allclose(
        upsample_map(normalize_maps(coarse)), (full - full.min()) / np.ptp(full.numpy()), atol=1e-5
    )
    assert not normalize_maps(np.full_like(coarse, coarse.max())).any()


def test_a_batch_gives_the_explanations_of_its_photographs(explanation):
    random, view = np.random.default_rng(0), explanation.view
    regions = np.stack([view.regions, np.full_like(view.regions, 4), np.where(view.regions & 2, 2, 4).astype(np.uint8)])
    inputs = (
        [Framed(view.photo, view.frame)] * 3,
        regions,
        random.normal(size=(3, 8, 3)),
        random.normal(size=(3, 7, 3, 8, 8)),
    )
    for explainer in Explainer(GRADES, None), Explainer(GRADES, "predicted"):
        for index, actual in enumerate(explainer.create_explanations(*inputs)):
            (expected,) = explainer.create_explanations(*(values[index : index + 1] for values in inputs))
            assert actual.shapley == pytest.approx(expected.shapley) and actual.strength == expected.strength
            np.testing.assert_allclose(actual.heatmap, expected.heatmap, atol=1e-6)


def test_an_empty_artery_mask_gets_zero(screener, photos, masks):
    veins = read_pixels(masks[0]) * np.array([0, 0, 1], np.uint8)
    (result,) = screener.explain(photos[0], av=veins)
    assert result.shapley["artery"] == 0 and result.shapley["vein"] != 0 and not result.region_maps["artery"].any()


def test_no_positive_evidence_gives_a_zero_map_and_not_nan(explanation):
    view = explanation.view
    for coarse, shares in [(view.coarse, np.zeros(3)), (np.zeros_like(view.coarse), np.ones(3) / 3)]:
        heatmap = View(view.photo, view.frame, view.regions, coarse, shares).heatmap
        assert heatmap.shape == (128, 128) and not heatmap.any()


def test_an_explanation_costs_seven_passes_and_repeats_exactly(model, photos, masks, monkeypatch):
    with Screener(model, precision="fp32") as screener:
        first = list(screener.explain(photos[:2], masks[:2], "predicted"))
        passes, run = [], screener._engine.submit
        monkeypatch.setattr(
            screener._engine, "submit", lambda *args: passes.append(len(args[0]) * len(args[2])) or run(*args)
        )
        second = list(screener.explain(photos[:2], masks[:2], "predicted"))
    assert sum(passes) == 14
    assert all(np.array_equal(one.heatmap, other.heatmap) for one, other in zip(first, second, strict=True))


def test_deletion_erases_the_pixels_with_the_highest_values(explanation):
    photo, fundus = (
        np.random.default_rng(0).choice(np.uint8([0, 255]), (128, 128, 3)),
        explanation.view.frame.compute_fundus_mask(),
    )
    heatmap = np.tile(np.linspace(1, 0, 128, dtype=np.float32), (128, 1))
    changed = (erase_by_maps(photo, [heatmap, generate_random_map(photo)], fundus) != photo).any(-1)
    fractions = FRACTIONS[1:-1]
    np.testing.assert_allclose(changed.sum((1, 2)) / fundus.sum(), [*fractions, *fractions, 1], atol=1e-3)
    assert not changed[:, ~fundus].any()
    assert all(heatmap[erased].min() >= heatmap[fundus & ~erased].max() for erased in changed[: len(fractions)])


def test_deletion_curves_score_the_erased_photographs(screener, model, explanation):
    view, curves = explanation.view, screener.deletion_curves(explanation)
    erased = erase_by_maps(
        view.photo, [view.heatmap, generate_random_map(view.photo)], view.frame.compute_fundus_mask()
    )
    with torch.no_grad():
        logits = ChannelsFirstNetwork(model)(
            torch.from_numpy(normalize_pixels(np.stack([view.photo, *erased[[2, 9, 14]]]))).permute(0, 3, 1, 2)
        )
    start, map_score, random_score, end = (logits / 1.7).softmax(1)[:, int(explanation.explained_class)]
    np.testing.assert_allclose(curves[:, [0, 3, 8]], [[start, map_score, end], [start, random_score, end]], atol=1e-4)
