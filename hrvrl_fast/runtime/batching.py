"""Dynamic batching: requests that arrive while a batch runs form the next batch, so that none waits for a timer."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

_NO_OUTPUT = object()


@dataclass(eq=False)
class _Request:
    key: Hashable
    item: Any
    output: Any = _NO_OUTPUT
    is_finished: bool = False


@dataclass
class _Queue:
    condition: threading.Condition = field(default_factory=threading.Condition)
    requests: list[_Request] = field(default_factory=list)  # in order of arrival; the first one's thread runs a batch


class DynamicBatcher:
    """Runs one batch at a time, on the thread of the oldest request. It has no thread of its own."""

    def __init__(self) -> None:
        self._queues: dict[int, _Queue] = {}  # by process ID: the parent's requests never finish in a forked child

    def run_request[In, Out](
        self, function: Callable[[list[In]], Sequence[Out]], item: In, key: Hashable, max_batch_size: int
    ) -> Out:
        """Return `function([item])[0]`, computed in one call with the queued items of other threads.

        Requests with equal `key` must pass interchangeable values of `function`. If a shared batch raises, each request
        repeats its own item, so a caller only sees an exception that its item causes.
        """
        queue = self._queues.get(os.getpid()) or self._queues.setdefault(os.getpid(), _Queue())
        request = _Request(key, item)
        batch = [request]
        try:
            with queue.condition:
                queue.requests.append(request)
                queue.condition.wait_for(lambda: request.is_finished or queue.requests[0] is request)
                if not request.is_finished:
                    batch = [other for other in queue.requests if other.key == key][:max_batch_size]
            if not request.is_finished:
                for member, output in zip(batch, function([member.item for member in batch]), strict=True):
                    member.output = output
        except Exception:
            if len(batch) == 1:
                raise
        finally:
            if not request.is_finished:
                with queue.condition:
                    for member in batch:
                        member.is_finished = True
                    queue.requests = [other for other in queue.requests if not other.is_finished]
                    queue.condition.notify_all()
        return function([item])[0] if request.output is _NO_OUTPUT else request.output
