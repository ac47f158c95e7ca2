import pytest
import torch

from hrvrl_fast.training.muon import MOMENTUM, Muon, orthogonalize_matrices


def test_orthogonalization_keeps_singular_vectors_and_sets_values_near_one():
    shape = 12, 40
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize_matrices(1e3 * matrix[None])[0].float() @ right.T
    assert ((core.diag() > 0.6) & (core.diag() < 1.25)).all()
    assert (core - core.diag().diag()).abs().max() < 0.06


def create_groups():
    """Return two groups with different hyperparameters, whose matrices share shapes directly and when transposed."""
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in [(8, 24), (8, 24), (24, 8), (8, 6, 2, 2)]]
    second = [torch.randn(shape) for shape in [(8, 24), (40, 4, 2, 2), (12, 12)]]
    return [
        {"params": first, "rate_scale": 1.0, "weight_decay": 0.1},
        {"params": second, "rate_scale": 0.3, "weight_decay": 0.0},
    ]


def get_weights(groups):
    return [weight for group in groups for weight in group["params"]]


def run_steps(muon, groups, steps):
    for step in steps:
        torch.manual_seed(step)
        for weight in get_weights(groups):
            weight.grad = torch.randn_like(weight)
        muon.step(0.05, torch.tensor(True))


@pytest.mark.parametrize("pad", [False, True])
def test_steps_match_pytorch_at_each_groups_rate(pad):
    groups = create_groups()
    run_steps(Muon(groups, pad), groups, range(4))
    expected = [
        {**group, "params": [weight.flatten(1) for weight in group["params"]], "lr": 0.05 * group["rate_scale"]}
        for group in create_groups()
    ]
    oracle = torch.optim.Muon(expected, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for step in range(4):
        torch.manual_seed(step)
        for weight in get_weights(expected):
            weight.grad = torch.randn_like(weight)
        oracle.step()
    for initial, weight, reference in zip(*map(get_weights, (create_groups(), groups, expected)), strict=True):
        assert (weight.flatten(1) - reference).norm() < 0.04 * (weight - initial).norm()


def test_momenta_are_stored_by_group_and_shape_and_load_into_padded_stacks():
    groups = create_groups()
    unpadded, padded = Muon(groups, pad=False), Muon(groups, pad=True)
    run_steps(unpadded, groups, [0])
    momenta = unpadded.get_momenta()
    assert [len(momentum) for momentum in momenta] == [2, 1, 1, 1, 1, 1]
    torch.manual_seed(0)
    expected = [(1 - MOMENTUM) * torch.randn_like(weight).flatten(1) for weight in get_weights(groups)]
    torch.testing.assert_close([matrix for momentum in momenta for matrix in momentum], expected)
    padded.load_momenta(momenta)
    torch.testing.assert_close(padded.get_momenta(), momenta, rtol=0, atol=0)
