"""CUDA graphs for calls with one photograph, whose time is otherwise dominated by kernel launches."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hrvrl_fast.engines.pytorch.backends import EncoderBackend
from hrvrl_fast.runtime.progress import log


class GraphRecorder:
    """Records CUDA graphs into one memory pool, so they must not be replayed concurrently."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record `run`, and return a function that replays it and returns a copy of its output."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            run()  # cuBLAS allocates a workspace for each stream, which it must not do during the capture
            # With "thread_local", other threads, such as a segmenter's, can keep using the GPU.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                out = run()

        def replay_graph() -> Tensor:
            graph.replay()
            return out.clone()

        return replay_graph


class CudaGraphBackend:
    """Runs batches on `backend`, and single photographs as a graph of the backend that `create_single` returns.

    The first call with each shape and subsets records its graph. Not thread-safe: the engine holds a lock.
    """

    def __init__(self, backend: EncoderBackend, create_single: Callable[[], EncoderBackend], record: Callable) -> None:
        self.name, self.precision = f"{backend.name}, CUDA graphs", backend.precision
        self._backend, self._get_single, self._record = backend, functools.cache(create_single), record
        self._graphs: dict[tuple, Callable[[Tensor, Tensor | None], Tensor]] = {}

    @torch.inference_mode()
    def __call__(self, photos: Tensor, regions: Tensor | None, subsets: Sequence[int]) -> Tensor:
        if len(photos) > 1:
            return self._backend(photos, regions, subsets)
        if (key := (photos.shape, regions is None, tuple(subsets))) not in self._graphs:
            self._graphs[key] = self._record_call(photos.clone(), None if regions is None else regions.clone(), key[2])
        return self._graphs[key](photos, regions)

    def _record_call(self, photos: Tensor, regions: Tensor | None, subsets: Sequence[int]) -> Callable[..., Tensor]:
        """Record a graph that reads these buffers. If it fails or differs from a direct call, use direct calls."""
        backend = self._get_single()
        expected = backend(photos, regions, subsets)
        try:
            replay = self._record(lambda: backend(photos, regions, subsets))
            if not torch.allclose(replay(), expected, 0, 1e-3 * float(expected.abs().max()), equal_nan=True):
                raise RuntimeError("the replay differs from a direct call")
        except RuntimeError as error:
            log.warning("Not using a CUDA graph: %s", str(error).partition("\n")[0])
            self.name = self._backend.name
            return functools.partial(backend, subsets=subsets)

        def replay_call(new_photos: Tensor, new_regions: Tensor) -> Tensor:
            photos.copy_(new_photos)
            if regions is not None:
                regions.copy_(new_regions)
            return replay()

        return replay_call
