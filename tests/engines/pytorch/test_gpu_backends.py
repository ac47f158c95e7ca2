# ruff: noqa: F811  (test parameters name the imported fixtures)
from dataclasses import replace

import numpy as np
import pytest
import torch

from hrvrl_fast.engines.pytorch import gpu
from hrvrl_fast.engines.pytorch.backends import EagerBackend
from hrvrl_fast.engines.pytorch.gpu_fused import TritonBackend
from hrvrl_fast.engines.pytorch.gpu_graphs import CudaGraphBackend, GraphRecorder
from hrvrl_fast.engines.pytorch.gpu_transfer import upload_pixels
from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.ops.autotune import cache, tuner
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.runtime.plan import ExecutionPlan, JobSize, create_plan
from tests.ops.gpu.conftest import inputs, isolate_autotuner  # noqa: F401
from tests.ops.gpu.helpers import DEVICE, assert_tensors_close
from tools.random_weights import randomize_parameters


@pytest.fixture(scope="module")
def encoder():
    return randomize_parameters(Encoder("atto")).to(DEVICE)


def test_the_triton_backend_matches_fp32(encoder, inputs):
    exact = EagerBackend(encoder, torch.float32)
    stages = tuple(replace(stage, blocks=stage.blocks[-1:]) for stage in exact.folded.stages)
    exact.folded = replace(exact.folded, stages=stages)  # one block a stage, as the interpreter is slow
    backend = TritonBackend(exact.folded, torch.float16, (1, 16, 32), "triton")
    arguments = inputs.draw_bytes(1, 16, 32, 3), inputs.draw_bytes(1, 16, 32, below=4) + 1, (5,)
    assert_tensors_close([backend(*arguments)], [exact(*arguments)], 2e-3)
    assert (backend.name, backend.precision) == ("Triton kernels for 6 of 6 operations", "fp16")
    x = region_mask(arguments[0], backend="reference")
    assert_tensors_close(backend.compute_pyramid(x), exact.folded.compute_pyramid(x, torch.float32), 3e-3)


def test_operations_without_a_selected_kernel_run_eagerly(encoder, inputs):
    eager = EagerBackend(encoder, torch.float16)
    backend = TritonBackend(eager.folded, torch.float16, (4, 32, 16), "cached")
    arguments = inputs.draw_bytes(2, 32, 16, 3), inputs.draw_bytes(2, 32, 16, below=4) + 1, (1, 6)
    assert_tensors_close([backend(*arguments)], [eager(*arguments)], 2e-3)
    assert "0 of 6" in backend.name


def test_the_plan_decides_whether_kernels_are_used(encoder, monkeypatch, set_environment):
    monkeypatch.setattr(tuner, "select_implementation", lambda case, *_: case.eager)

    def uses_kernels(photo_count, precision="fp16"):
        plan = create_plan(JobSize(photo_count), "tiny", 512, "cuda:0", "auto", 64)
        return isinstance(gpu.create_gpu_backend(encoder, precision, DEVICE, (64, 512, 512), plan), TritonBackend)

    assert [uses_kernels(count) for count in (1, 2_000, 20_000)] == [False, False, True]
    cache.save_cached(DEVICE, cache.AutotuneResult("mlp", cache.EAGER, {}, {}))
    assert [uses_kernels(count) for count in (1, 2_000)] == [False, True]
    assert not uses_kernels(20_000, "fp32")
    set_environment(HRVRL_FAST_BACKEND="reference")
    assert not uses_kernels(20_000)


def test_single_photo_kernels_are_selected_at_the_first_such_call(encoder, monkeypatch, inputs):
    names = []
    monkeypatch.setattr(tuner, "select_implementation", lambda case, *_: names.append(case.name) or case.eager)
    monkeypatch.setattr(gpu, "GraphRecorder", lambda device: lambda run: run)
    plan = ExecutionPlan(str(DEVICE), "fp16", "auto", cuda_graphs=True)
    backend = gpu.create_gpu_backend(encoder, "fp16", DEVICE, (64, 16, 16), plan)
    backend(inputs.draw_bytes(2, 16, 16, 3), None, (7,))
    assert not any(" 1x" in name for name in names)
    for subsets in [(7,), (7,), (4,)]:
        backend(inputs.draw_bytes(1, 16, 16, 3), None, subsets)
    assert sum(" 1x" in name for name in names) == 6


class MaskingBackend:
    name, precision = "masking", "fp32"

    def __call__(self, photos, regions, subsets):
        return region_mask(photos, regions, subsets, backend="reference")


def test_each_single_photo_shape_is_recorded_at_its_first_call(inputs):
    """With no GPU, a replay calls the recorded function again: like a graph, it reads only the recorded tensors."""
    recorded, record = [], GraphRecorder(DEVICE) if DEVICE.type == "cuda" else lambda run: run
    backend = CudaGraphBackend(MaskingBackend(), MaskingBackend, lambda run: recorded.append(run) or record(run))
    for _ in range(2):
        calls = [
            (inputs.draw_bytes(count, 4, 4, 3), inputs.draw_bytes(count, 4, 4, below=8) if masked else None, subsets)
            for count, masked, subsets in [(1, True, (1, 2)), (1, True, (2, 4)), (1, False, (2, 4)), (2, True, (1, 2))]
        ]
        expected = [MaskingBackend()(*call) for call in calls]
        assert_tensors_close([backend(*call) for call in calls], expected, 0)
        assert_tensors_close([MaskingBackend()(*call) for call in calls], expected, 0)  # the inputs are unchanged
        assert len(recorded) == 3
    assert backend.name == "masking, CUDA graphs"


@pytest.mark.parametrize("record", [lambda run: lambda: run() + 1, lambda run: torch.ones(2) @ torch.ones(3)])
def test_a_wrong_or_failed_graph_falls_back_to_direct_calls(record, inputs, caplog):
    backend = CudaGraphBackend(MaskingBackend(), MaskingBackend, record)
    for photos in inputs.draw_bytes(3, 1, 4, 4, 3):
        assert torch.equal(backend(photos, None, (7,)), MaskingBackend()(photos, None, (7,)))
    assert caplog.text.count("Not using a CUDA graph") == 1 and backend.name == "masking"


def test_upload_copies_any_view_before_returning():
    source = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    view, expected = source[:, ::-1], source[:, ::-1].copy()
    view.flags.writeable = False
    tensor = upload_pixels(view, DEVICE)
    source[:] = 0
    assert np.array_equal(tensor.cpu(), expected)
