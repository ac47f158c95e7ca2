"""These tests run the kernels on the GPU if there is one, and otherwise under Triton's interpreter."""

import importlib.util

import pytest
import torch

from hrvrl_fast.ops import backends
from tests.ops.gpu.helpers import DEVICE

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def isolate_autotuner(tmp_path, monkeypatch, set_environment):
    set_environment(HRVRL_FAST_CACHE=tmp_path / "cache")
    monkeypatch.setattr(backends, "DEFAULT_BACKEND", "auto")
    torch.manual_seed(0)
    if importlib.util.find_spec("triton"):
        importlib.import_module("tools.ptx_emulation").install_ptx_emulation()


@pytest.fixture
def inputs():
    from hrvrl_fast.ops.autotune.case import RandomInputs

    return RandomInputs(DEVICE)
