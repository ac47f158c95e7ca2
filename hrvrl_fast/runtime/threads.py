"""Order-preserving parallel maps on threads, with bounded queues."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_world

MAX_WORKERS = 16  # each may hold a full-size photograph, and more would only contend for the GIL


def get_worker_count(all_cores: bool = False) -> int:
    """Return this rank's part of the usable cores, or `all_cores` when the other ranks are idle."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(core_count // (1 if all_cores else get_world().local_size), MAX_WORKERS))


def map_parallel[In, Out](function: Callable[[In], Out], items: Iterable[In], all_cores: bool = False) -> Iterator[Out]:
    """`map` on a thread pool. The calling thread consumes `items`, at most two for each worker ahead of the results."""
    worker_count = get_worker_count(all_cores)
    pending: deque[Future[Out]] = deque()
    with ThreadPoolExecutor(worker_count, "hrvrl-work") as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (pending[0].done() or len(pending) > 2 * worker_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_in_batches[In, Out](
    function: Callable[[In], Out], items: Iterable[In], batch_size: int, worker_count: int, is_live: bool
) -> Generator[list[Out], None, None]:
    """Apply `function` on `worker_count` threads, and yield the results in order, in lists of up to `batch_size`.

    A producer thread consumes `items`, so a blocking source delays no finished result. If `is_live`, a partial batch is
    yielded as soon as no item is pending; otherwise batches are full, and thus equal on every run. An exception from
    the source is raised after the results that precede it.
    """
    pool = ThreadPoolExecutor(worker_count, "hrvrl-read")
    futures: queue.Queue[Future[Out] | BaseException | None] = queue.Queue(batch_size + worker_count)
    stopped, process_id = threading.Event(), os.getpid()

    def submit_items() -> None:
        try:
            for item in items:
                futures.put(pool.submit(function, item))
                if stopped.is_set():
                    return
            futures.put(None)
        except BaseException as error:
            futures.put(error)

    threading.Thread(target=submit_items, name="hrvrl-producer", daemon=True).start()
    try:
        batch: list[Future[Out]] = []
        while isinstance(future := futures.get(), Future):
            batch.append(future)
            if is_live or len(batch) >= batch_size:
                future.exception()  # waits. Waking for each result of a full batch would hold the GIL much longer.
            if len(batch) >= batch_size or (is_live and futures.empty()):
                yield [each.result() for each in batch]
                batch = []
                if os.getpid() != process_id:  # the producer and the workers stayed in the parent
                    raise HrvrlError("these results were begun before a fork; call the method again in this process")
        if batch:
            yield [each.result() for each in batch]
        if future is not None:
            raise future
    finally:
        stopped.set()
        with suppress(queue.Empty):  # unblocks the producer if the queue is full
            while True:
                futures.get_nowait()
        pool.shutdown(wait=False, cancel_futures=True)
