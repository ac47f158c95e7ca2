"""The CUDA path of a training step, on tensors that have a device and no values."""

import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

from hrvrl_fast.training.settings import Settings
from hrvrl_fast.training.stepper import Stepper
from tests.training.toy import ToyTask
from tools.fake_training import CPU_PLAN, TASKS, count_step_costs, create_task, write_dataset

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data") / "cache", 6, 64)


@pytest.mark.parametrize(("name", "recipe"), TASKS)
def test_a_step_stays_on_the_device_with_few_calls_and_no_synchronization(name, recipe, data, av_data):
    counts = count_step_costs(*create_task(name, recipe, "atto", data, av_data))
    assert counts.sync_count == 0
    assert 0 < counts.call_count <= 200


def test_loss_scaling_does_not_synchronize():
    assert count_step_costs(ToyTask(), Settings(9, 0.1, muon=True, clip=1.0), "fp16").sync_count == 0


def test_a_download_a_blocking_upload_and_a_device_mismatch_are_detected():
    def count_with_hook(hook):
        task = ToyTask()
        task.on_step = lambda step: hook(task.average)
        return count_step_costs(task, Settings(9, 0.1))

    assert count_with_hook(lambda tensor: tensor.cpu()).sync_count == 1
    assert count_with_hook(lambda tensor: torch.ones(2).to(tensor.device)).sync_count == 1
    with pytest.raises(DataDependentOutputException):
        count_with_hook(lambda tensor: tensor.sum().item())
    with pytest.raises(RuntimeError, match="device"):
        count_with_hook(lambda tensor: tensor + torch.ones(16))


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("tuning", "paper"), ("regression", "default"), ("multilabel", "default"), ("distillation", "default")],
)
def test_augmentation_and_loss_trace_as_one_graph(name, recipe, data, av_data):
    task, _ = create_task(name, recipe, "atto", data, av_data)
    batch = {key: torch.as_tensor(value) for key, value in task.create_batch(0).items()}
    assert torch.compile(task.train(), backend="eager", fullgraph=True)(batch)["loss"].isfinite()


@pytest.mark.parametrize(("name", "recipe"), TASKS)
def test_a_step_meets_the_constraints_of_cuda_graphs(name, recipe, data, av_data):
    """Static shapes and addresses, no mutated batch, and no output or gradient that the next replay would overwrite."""
    task, settings = create_task(name, recipe, "atto", data, av_data)
    stepper, outputs = Stepper(task, settings, CPU_PLAN), []
    task.register_forward_hook(lambda *arguments: outputs.extend(map(weakref.ref, arguments[2].values())))
    first, second = ({key: torch.as_tensor(value) for key, value in task.create_batch(step).items()} for step in (0, 1))
    assert [value.shape for value in first.values()] == [value.shape for value in second.values()]

    def get_signature():
        return [value.data_ptr() for value in task.state_dict().values()], [value._version for value in first.values()]

    expected = get_signature()
    stepper(0, first)
    assert get_signature() == expected
    assert outputs and all(output() is None for output in outputs)
    assert all(parameter.grad is None for parameter in task.parameters())
