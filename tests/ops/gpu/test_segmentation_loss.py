import numpy as np
import pytest
import torch
from scipy.special import expit, huber
from sklearn.metrics import log_loss

from hrvrl_fast.ops.segmentation_loss import segmentation_loss
from hrvrl_fast.regions import UNKNOWN
from tests.ops.gpu.helpers import HALF_DTYPES, assert_tensors_close, compute_with_gradients


def draw_batch(inputs, count, height, width):
    label_values = inputs.draw_bytes(count, height, width, below=5)
    labels = torch.where(label_values == 4, UNKNOWN, label_values)
    target = inputs.draw_uniform(count, 3, height // 2 + 1, width // 2 + 1)
    return (
        3 * inputs.draw_normal(count, 3, height, width),
        labels,
        inputs.draw_normal(*target.shape),
        target * (target > 0.4),
    )


def run_both_backends(logits, labels, distance, target):
    return [
        compute_with_gradients(
            lambda x, d, backend=backend: segmentation_loss(x, labels, d, target, backend), logits, distance
        )
        for backend in ("triton", "reference")
    ]


def test_reference_follows_the_formula(inputs):
    tensors = draw_batch(inputs, 2, 6, 7)
    logits, labels, distance, target = (tensor.double().cpu().numpy() for tensor in tensors)
    expected = 0
    for channel, (weight, positive) in enumerate([(3, [1, 3]), (3, [2, 3]), (2, [1, 2, 3, 8])]):
        counted = (labels != 8) | (channel == 2)
        p, y = expit(logits[:, channel][counted]), np.isin(labels[counted], positive)
        dice = 1 - (2 * p[y].sum() + 1) / (p.sum() + y.sum() + 1)
        inside = target[:, channel] > 0
        t = target[:, channel][inside]
        expected += weight / 8 * (5 * log_loss(y, p) + dice + (huber(1, distance[:, channel][inside] - t) / t).mean())
    assert segmentation_loss(*tensors, backend="reference").item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 37, 29)])
def test_kernel_matches_reference(inputs, shape):
    assert_tensors_close(*run_both_backends(*draw_batch(inputs, *shape)), 1e-5)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    "change_layout",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[:, 3:],
    ],
    ids=["channels last", "transposed", "slice"],
)
def test_kernel_takes_any_strides(inputs, change_layout, dtype):
    logits, labels, distance, target = draw_batch(inputs, 2, 5, 9)
    actual, expected = run_both_backends(
        change_layout(logits.to(dtype)), labels.mT.contiguous().mT, change_layout(distance.to(dtype)), target
    )
    assert_tensors_close(actual, expected, 2 * torch.finfo(dtype).eps)
    assert actual[0].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("label", [0, 3, UNKNOWN])
def test_kernel_is_stable_with_huge_logits_and_uniform_labels(inputs, label):
    logits, labels, distance, target = draw_batch(inputs, 1, 4, 5)
    assert_tensors_close(
        *run_both_backends(logits.sign() * 6e4, labels.fill_(label), distance * 1e4, target * (label == 3)), 1e-5
    )


def test_vessels_of_unknown_type_train_the_vessel_channel_only(inputs):
    logits, labels, distance, target = draw_batch(inputs, 1, 8, 8)
    for _, gradient, _ in run_both_backends(logits, labels, distance, target):
        artery, vein, vessel = gradient[0][:, labels[0] == UNKNOWN]
        assert not artery.any() and not vein.any() and (vessel < 0).all()


def test_distances_are_optional_and_may_outnumber_the_logits(inputs):
    logits, labels, _, _ = draw_batch(inputs, 2, 3, 4)
    results = [
        compute_with_gradients(lambda x, backend=backend: segmentation_loss(x, labels, backend=backend), logits)
        for backend in ("triton", "reference")
    ]
    assert_tensors_close(*results, 1e-5)
    assert_tensors_close(*run_both_backends(logits, labels, *draw_batch(inputs, 2, 70, 70)[2:]), 1e-5)


def test_mismatched_inputs_are_rejected(inputs):
    logits, labels, distance, target = draw_batch(inputs, 2, 4, 4)
    for invalid in [(logits, labels[:1]), (logits, labels.long()), (logits, labels, distance, target[:1])]:
        with pytest.raises(ValueError, match="expected"):
            segmentation_loss(*invalid)
    with pytest.raises(ValueError, match="expected"):
        segmentation_loss(logits, labels, distance[:1], target[:1])
