import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from hrvrl_fast.training import distributed
from tests.training.two_processes import run_contrastive_step, run_segmentation_stage


@pytest.fixture(scope="module")
def single_rank(av_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("single_rank")
    run_segmentation_stage(av_data, run)
    return run_contrastive_step(av_data), run


@pytest.fixture(scope="module")
def two_ranks(av_data, single_rank, tmp_path_factory):
    """Runs after `single_rank`, so that the kernels are compiled once."""
    directory = tmp_path_factory.mktemp("two_ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "tests.training.two_processes", av_data, directory]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=environment, timeout=900)
    return [torch.load(directory / f"{rank}.pt") for rank in (0, 1)], directory / "run"


def test_two_processes_give_the_loss_and_gradients_of_the_joint_batch(single_rank, two_ranks):
    for results in two_ranks[0]:
        assert results["contrastive"]["loss"] == pytest.approx(single_rank[0]["loss"], rel=1e-5)
        for name in single_rank[0].keys() - {"loss"}:
            expected = single_rank[0][name]
            assert (results["contrastive"][name] - expected).norm() < 1e-3 * expected.norm(), name


def test_two_processes_train_the_segmenter_as_well_as_one(single_rank, two_ranks):
    expected, actual = (
        [json.loads(line)["loss"] for line in (run / "segmentation/metrics.jsonl").read_text().splitlines()]
        for run in (single_rank[1], two_ranks[1])
    )
    assert len(expected) == len(actual) == 30
    assert np.mean(actual[-10:]) < 0.95 * np.mean(actual[:5])
    assert np.mean(actual[-10:]) == pytest.approx(np.mean(expected[-10:]), rel=0.05)


def test_a_nonfinite_batch_or_a_signal_on_one_rank_affects_both(two_ranks):
    first, second = (results["toy"] for results in two_ranks[0])
    for toy in (first, second):
        assert "stopped at step 6 of 10" in toy["stop"]
        assert [row["step"] for row in toy["rows"] if row["skipped"]] == [3]
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)


@pytest.mark.parametrize(("device", "destroy_count"), [("cuda:0", 0), ("cpu", 1)])
def test_a_failing_rank_enters_no_nccl_collective(device, destroy_count, monkeypatch, set_environment):
    set_environment(WORLD_SIZE=2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(distributed, "dist", dist := mock.Mock(is_initialized=lambda: False))
    with pytest.raises(torch.OutOfMemoryError), distributed.join_process_group(device):
        raise torch.OutOfMemoryError
    assert (dist.barrier.call_count, dist.destroy_process_group.call_count) == (0, destroy_count)
    with distributed.join_process_group(device):
        pass
    assert (dist.barrier.call_count, dist.destroy_process_group.call_count) == (1, destroy_count + 1)
