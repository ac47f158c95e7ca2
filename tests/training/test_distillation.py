import json

import numpy as np
import pytest
import torch

from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.training import finetuning
from hrvrl_fast.training.distillation import compute_evidence_maps, flip_maps, jitter_views, saturate_maps


def test_saturation_equalizes_weak_and_strong_peaks():
    maps = torch.zeros(1, 1, 1024)
    maps[..., 0], maps[..., 1:21] = 100, 5
    saturated = saturate_maps(maps - maps.mean())[0, 0]
    assert (saturated >= saturated.max() / 2).nonzero().flatten().tolist() == list(range(21))
    assert (saturated.mean(), saturated.norm()) == pytest.approx((0, 1), abs=1e-6)


def test_evidence_maps_ignore_weights_that_change_no_probability(classifier_model):
    network, feature_map = (
        load_model(classifier_model),
        torch.randn(2, 4, 4, 160, generator=torch.Generator().manual_seed(0)),
    )
    with torch.no_grad():
        before = compute_evidence_maps(network, feature_map, is_ordinal=True)
        network.head.out.weight += torch.linspace(-1, 1, 160)
        torch.testing.assert_close(
            compute_evidence_maps(network, feature_map, is_ordinal=True), before, atol=1e-4, rtol=0
        )


def test_distillation_lowers_the_map_loss_and_keeps_the_auroc(
    cli, finetune_arguments, segmenter_model, tmp_path, monkeypatch, disable_reports
):
    monkeypatch.setattr(finetuning, "MAX_LOSS_INCREASE", np.inf)
    regions = ["--region-share", 0.1, "--segmenter", segmenter_model]
    cli("finetune", *finetune_arguments, "-o", tmp_path, "--epochs", 3, *regions)
    rows = map(json.loads, (tmp_path / "distilling" / "metrics.jsonl").read_text().splitlines())
    first, *_, last = map(np.mean, np.array_split([row["map_loss"] for row in rows if "rate" in row], 4))
    assert last < first
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert results["distilled"] and results["test"]["auroc_macro"]["value"] > 0.8


def test_a_student_with_a_higher_validation_loss_is_discarded(
    cli, finetune_arguments, tmp_path, monkeypatch, disable_reports
):
    monkeypatch.setattr(finetuning, "MAX_LOSS_INCREASE", -10)
    assert "is discarded" in cli("finetune", *finetune_arguments, "-o", tmp_path / "discarded", "--epochs", 1).stderr
    cli("finetune", *finetune_arguments, "-o", tmp_path / "undistilled", "--epochs", 1, "--no-distil")
    discarded, undistilled = (
        (tmp_path / name / "model" / "model.safetensors").read_bytes() for name in ("discarded", "undistilled")
    )
    assert discarded == undistilled and not (tmp_path / "undistilled" / "distilling").exists()


def test_jitter_matches_numpy_and_flipping_back_aligns_the_teacher_with_the_student():
    views = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    flips, offsets = (
        torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]) > 0,
        torch.tensor([[0, 0], [2, -1], [-2, 1], [1, 2]]),
    )
    restored = flip_maps(jitter_views(views, offsets, flips).movedim(1, 3), flips)
    for actual, view, offset in zip(restored, views.movedim(1, 3).numpy(), offsets.tolist(), strict=True):
        np.testing.assert_array_equal(actual, np.roll(view, offset, (0, 1)))
    assert torch.equal(jitter_views(views, 0 * offsets, flips)[1], views[1].flip(2))
