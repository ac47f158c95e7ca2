"""The losses and region masking, against plain PyTorch."""

import pytest
import torch

from bench.harness import DEVICE, Benchmark
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.spec import MEAN, STD


@pytest.mark.skipif(DEVICE == "cpu", reason="on a CPU the losses run their reference implementations")
@pytest.mark.parametrize("index", range(3))
def test_losses(run_benchmark, index):
    from bench.loss_benchmarks import create_loss_benchmarks

    run_benchmark(list(create_loss_benchmarks())[index])


def test_region_mask(run_benchmark):
    count, subsets = 32 if DEVICE == "cuda" else 2, range(1, 8)
    photos = torch.randint(256, (count, 512, 512, 3), dtype=torch.uint8, device=DEVICE)
    regions = torch.randint(1, 5, (count, 512, 512), dtype=torch.uint8, device=DEVICE)
    bits, mean, deviation = (torch.tensor(values, device=DEVICE) for values in (subsets, MEAN, STD))
    bits = bits.to(torch.uint8)[:, None, None]

    def mask_by_broadcasting():
        return (photos[:, None] * (regions[:, None] & bits != 0)[..., None]).div(255).sub_(mean).div_(deviation)

    ours = {"ours": lambda: region_mask(photos, regions, subsets)}
    run_benchmark(
        Benchmark(
            "Mask and normalise 7 subsets, 512 px", ours, {"eager PyTorch": mask_by_broadcasting}, count, rounds=9
        )
    )
