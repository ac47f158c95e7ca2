"""A fake CUDA device, which runs a GPU code path without a GPU and counts its operator calls and transfers.

CPU tensors stay real. Tensors on "cuda" have a shape and no values, and download as zeros. An operation that mixes
devices raises `FakeTensorDeviceMismatchError`, and `.item()` raises `DataDependentOutputException`.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class _SharedFakeMode(FakeTensorMode):
    """A fake tensor reports the device "meta" while a kernel runs, which must not affect the other threads."""

    _thread_state = threading.local()

    @property
    def in_kernel_invocation(self) -> bool:
        return getattr(self._thread_state, "in_kernel_invocation", False)

    @in_kernel_invocation.setter
    def in_kernel_invocation(self, value: bool) -> None:
        self._thread_state.in_kernel_invocation = value


class FakeCuda(TorchDispatchMode):
    """`launch_count` counts the device's operator calls other than views, and `sync_count` each wait of the host.

    `call_count` includes the views. `blocking_upload_count` counts the uploads without `non_blocking`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode, self._lock = _SharedFakeMode(allow_non_fake_inputs=True), threading.RLock()
        self._event_count = self._completed_event = 0
        self.reset_counts()

    def reset_counts(self) -> None:
        self.call_count = self.blocking_upload_count = self.launch_count = self.sync_count = self.download_bytes = 0

    def record_event(self) -> SimpleNamespace:
        """Events complete in order, so waiting for one that precedes a completed one is no synchronisation."""
        self._event_count += 1

        def synchronize(index: int = self._event_count) -> None:
            self.sync_count += index > self._completed_event
            self._completed_event = max(index, self._completed_event)

        return SimpleNamespace(synchronize=synchronize)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        leaves = tree_leaves((args, kwargs))
        if not any(isinstance(leaf, FakeTensor) or getattr(leaf, "type", None) == "cuda" for leaf in leaves):
            return operator(*args, **kwargs)
        with self._lock:
            return self._run_on_device(operator, args, kwargs)

    def _run_on_device(self, operator, args, kwargs):
        self.call_count += operator.namespace != "prim"
        self.launch_count += not operator.is_view and operator.namespace != "prim"
        if operator is aten.copy_.default and not isinstance(args[0], FakeTensor):
            return self._count_download(args[0].zero_(), any(args[2:]) or kwargs.get("non_blocking"))
        if isinstance(args[0], torch.Tensor) and not isinstance(args[0], FakeTensor):  # or an upload would really run
            self.blocking_upload_count += operator is aten._to_copy.default and not kwargs.get("non_blocking")
            args = self._fake_mode.from_tensor(args[0].clone()), *args[1:]
        with self._fake_mode:
            result = operator(*args, **kwargs)
        if isinstance(result, FakeTensor) and result.device.type == "cpu":
            return self._count_download(torch.zeros(result.shape, dtype=result.dtype), kwargs.get("non_blocking"))
        return result

    def _count_download(self, tensor: torch.Tensor, is_asynchronous: object) -> torch.Tensor:
        self.download_bytes += tensor.nbytes
        self.sync_count += not is_asynchronous
        return tensor


@contextmanager
def install_fake_cuda() -> Iterator[FakeCuda]:
    """Make "cuda:0" a fake A100 for the calling thread and the threads that start meanwhile."""
    device = FakeCuda()
    stream = mock.Mock(record_event=device.record_event)
    functions = {
        "_lazy_init": lambda: None,
        "device_count": lambda: 1,
        "get_device_capability": lambda _: (8, 0),
        "get_device_properties": lambda _: SimpleNamespace(total_memory=40e9),
        "is_bf16_supported": lambda: True,
        "Stream": lambda _: stream,
        "current_stream": lambda _: stream,
        "stream": nullcontext,
    }

    def run_thread(thread: threading.Thread, run=threading.Thread.run) -> None:
        _push_mode(device)
        try:
            run(thread)
        finally:
            _pop_mode()

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(threading.Thread, "run", run_thread))
        stack.enter_context(mock.patch.multiple(torch.cuda, **functions))
        stack.enter_context(mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False))
        stack.enter_context(mock.patch.object(FakeTensor, "record_stream", create=True))
        stack.enter_context(mock.patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True))
        yield stack.enter_context(device)
