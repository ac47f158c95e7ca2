"""The kernels as custom operations: under `torch.compile`, and in a training run."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.ops import backends
from hrvrl_fast.ops.autotune import dispatch, training_cases, tuner
from hrvrl_fast.ops.autotune.case import RandomInputs
from hrvrl_fast.ops.block import run_training_block
from hrvrl_fast.ops.nt_xent import nt_xent
from hrvrl_fast.ops.reference.block import block_reference
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.ops.segmentation_loss import segmentation_loss
from tests.ops.gpu.helpers import DEVICE, assert_tensors_close


@pytest.fixture(autouse=True)
def reset_caches():
    yield
    dispatch._is_kernel_selected.cache_clear()
    torch.compiler.reset()


class StrideChecker(TorchDispatchMode):
    """Inductor lays out its buffers by what a custom operation declares, so the real outputs must be the same."""

    def __init__(self):
        super().__init__()
        self.checked = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        real = operation(*arguments, **options or {})
        if operation.namespace == "hrvrl":
            declared = operation(*tree_map_only(torch.Tensor, convert_to_meta, arguments))
            for value, expected in zip(tree_leaves(real), tree_leaves(declared), strict=True):
                assert (value.shape, value.stride(), value.dtype) == (expected.shape, expected.stride(), expected.dtype)
            self.checked.add(operation)
        return real


def convert_to_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def test_custom_operations_declare_their_real_outputs():
    with StrideChecker() as mode:
        for case in (
            training_cases.create_nt_xent_case(torch.float32, 8, 2),
            training_cases.create_segmentation_loss_case(torch.float16, batch=2, side=4),
            training_cases.create_region_mask_case(torch.float16, batch=2, side=4),
            training_cases.create_block_case(torch.float16, 48, 1, (2, 3)),
        ):
            case.bind_arguments(case.default_kernel, case.create_arguments(DEVICE))()
    assert len(mode.checked) == 7


def compile_fullgraph(function, called):
    """Trace forward and backward into whole graphs, as Inductor would, and list the forward graph's operations."""

    def backend(graph, examples):
        called.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    return torch.compile(function, fullgraph=True, backend=backend)


def train_linear_model(backend, wrap):
    """A linear model on both losses, for a few steps: its losses, and its weights at the end."""
    inputs = RandomInputs(DEVICE)
    photos, bits, labels = (
        inputs.draw_bytes(2, 4, 6, 3),
        inputs.draw_bytes(2, 4, 6, below=4) + 1,
        inputs.draw_bytes(6, 4, 6, below=4),
    )
    weight, target = inputs.draw_normal(3, 6).requires_grad_(), inputs.draw_uniform(6, 3, 4, 6) + 0.1

    def compute_loss():
        maps = (region_mask(photos, bits, (7, 5, 6), backend=backend) @ weight).permute(0, 3, 1, 2)
        embeddings = functional.normalize(maps.flatten(1)).chunk(3)
        return nt_xent(*embeddings, 0.1, backend) + segmentation_loss(maps[:, :3], labels, maps[:, 3:], target, backend)

    step, losses = wrap(compute_loss), []
    for _ in range(4):
        losses.append(step())
        weight.data -= 0.05 * torch.autograd.grad(losses[-1], weight)[0]
    return torch.stack(losses), weight


def test_compiled_kernel_training_matches_eager_reference_training():
    called = []
    actual, expected = (
        train_linear_model("triton", lambda compute_loss: compile_fullgraph(compute_loss, called)),
        train_linear_model("reference", lambda compute_loss: compute_loss),
    )
    assert_tensors_close(actual, expected, 1e-4)
    assert expected[0][-1] < expected[0][0]
    assert {f"hrvrl.{name}.default" for name in ("nt_xent", "segmentation_loss", "region_mask")} <= set(called)


def test_the_training_block_compiles_whole(monkeypatch):
    monkeypatch.setattr(backends, "DEFAULT_BACKEND", "triton")
    case, called = training_cases.create_block_case(torch.float16, 48, 1, (2, 3)), []
    arguments = case.create_arguments(DEVICE)[:2]
    actual = case.bind_arguments(
        compile_fullgraph(lambda x, weights: run_training_block(x, weights, torch.float16), called), arguments
    )()
    expected = case.bind_arguments(lambda x, weights: block_reference(x, weights, torch.float32), arguments)()
    assert_tensors_close(actual, expected, 3e-3)
    assert "hrvrl.block.default" in called


def test_autotuning_runs_during_tracing(monkeypatch):
    """As on a GPU's first training step. The kernel is the faster at one width and the slower at the other."""
    times = iter([2.0, 1.0, 1.0, 2.0])
    monkeypatch.setattr(tuner, "measure_milliseconds", lambda call, device: next(times))
    monkeypatch.setitem(
        training_cases.CASE_FACTORIES, "nt_xent", lambda *key: training_cases.create_nt_xent_case(*key, count=2)
    )

    def add_selections(x):
        first, second = (dispatch.is_kernel_selected("auto", "nt_xent", x.device, x.dtype, width) for width in (8, 16))
        return x + first + 2 * second

    with torch.autocast(DEVICE.type, torch.bfloat16), torch.no_grad():
        assert compile_fullgraph(add_selections, [])(torch.zeros((), device=DEVICE)) == 1


def test_triton_backend_on_an_unsupported_device_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    dispatch._is_kernel_selected.cache_clear()
    with pytest.raises(HrvrlError, match="not a GPU"):
        nt_xent(*torch.ones(3, 2, 2), backend="triton")


def test_an_unknown_backend_is_an_error(monkeypatch):
    monkeypatch.setattr(backends, "DEFAULT_BACKEND", "cuda")
    with pytest.raises(HrvrlError, match="HRVRL_FAST_BACKEND"):
        nt_xent(*torch.ones(3, 2, 2))
