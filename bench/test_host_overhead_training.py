"""What the host spends on a training step of a GPU job, at size tiny, with the device's work stubbed out.

Each benchmark records `measured` and `limit` in `extra_info`.
"""

import time

import pytest

from hrvrl_fast.training.loop import prefetch_batches
from tools.fake_training import TASKS, count_step_costs, create_task, write_dataset
from tools.synthetic import write_av_data

STEP_COUNT = 200


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    return write_dataset(directory / "cache", 64, 512), write_av_data(directory / "av", 2, width=360, height=320)


@pytest.mark.parametrize("name", ["tuning", "distillation"])
def test_host_time_for_a_view(record_cost, sources, name):
    """The CPU time of all threads to read the photographs into the upload buffer and draw their parameters."""
    task, _ = create_task(name, "default", "tiny", *sources)

    def measure_view_ms():
        started = time.process_time()
        view_count = sum(len(batch["photos"]) for batch in prefetch_batches(task, range(STEP_COUNT), pin=False))
        return 1e3 * (time.process_time() - started) / view_count

    record_cost(measure_view_ms, 0.5, "ms")


@pytest.mark.parametrize(("name", "recipe"), TASKS)
def test_operator_calls_outside_the_compiled_graph(record_cost, sources, name, recipe):
    record_cost(lambda: count_step_costs(*create_task(name, recipe, "tiny", *sources)).call_count, 200, "calls")


@pytest.mark.parametrize(("name", "recipe"), TASKS)
def test_synchronizations_in_a_step(record_cost, sources, name, recipe):
    record_cost(lambda: count_step_costs(*create_task(name, recipe, "tiny", *sources)).sync_count, 0, "waits")
