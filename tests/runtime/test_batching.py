import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hrvrl_fast.runtime.batching import DynamicBatcher

TIMEOUT_SECONDS = 60


def wait_for_requests(batcher, count):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while sum(len(queue.requests) for queue in list(batcher._queues.values())) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def run_behind_blocked_batch(function, requests, max_batch_size=16):
    """Queue the (item, key) pairs of `requests` in order while a batch is running, and return their futures."""
    batcher, release, futures = DynamicBatcher(), threading.Event(), []
    with ThreadPoolExecutor(len(requests) + 1) as pool:
        pool.submit(batcher.run_request, lambda _: [release.wait(TIMEOUT_SECONDS)], None, "blocked", 1)
        for count, (item, key) in enumerate(requests, 1):
            wait_for_requests(batcher, count)
            futures.append(pool.submit(batcher.run_request, function, item, key, max_batch_size))
        wait_for_requests(batcher, len(requests) + 1)
        release.set()
    assert not batcher._queues[os.getpid()].requests
    return futures


def test_lone_request_runs_on_its_own_thread_without_waiting(monkeypatch):
    monkeypatch.setattr(threading.Condition, "wait", None)
    assert DynamicBatcher().run_request(lambda _: [threading.get_ident()], 0, "key", 16) == threading.get_ident()


def test_queued_requests_share_batches_by_key_in_order_of_arrival():
    batches = []

    def negate_items(items):
        batches.append(items)
        return [-item for item in items]

    futures = run_behind_blocked_batch(negate_items, [(item, item % 2) for item in range(7)], max_batch_size=3)
    assert [future.result() for future in futures] == [-item for item in range(7)]
    assert batches == [[0, 2, 4], [1, 3, 5], [6]]


@pytest.mark.parametrize("invalid_index", [0, 2])
def test_error_reaches_only_the_request_that_causes_it(invalid_index):
    requests = [(0 if index == invalid_index else 4, "key") for index in range(4)]
    futures = run_behind_blocked_batch(lambda items: [1 / item for item in items], requests)
    error = futures.pop(invalid_index).exception()
    assert isinstance(error, ZeroDivisionError) and error.__context__ is None
    assert [future.result() for future in futures] == [0.25] * 3


def test_interrupt_of_the_running_thread_does_not_reach_the_others():
    def interrupt_shared_batch(items):
        if len(items) > 1:
            raise KeyboardInterrupt
        return items

    first, *others = run_behind_blocked_batch(interrupt_shared_batch, [(item, "key") for item in range(3)])
    assert isinstance(first.exception(), KeyboardInterrupt) and [future.result() for future in others] == [1, 2]


def test_forked_child_does_not_wait_for_the_parents_requests(monkeypatch):
    batcher = DynamicBatcher()

    def run_as_child(items):
        monkeypatch.setattr(os, "getpid", lambda: 1 << 30)
        return [batcher.run_request(list, items[0], "key", 16)]

    assert batcher.run_request(run_as_child, 7, "key", 16) == 7


def test_every_thread_gets_its_own_output_under_contention():
    batcher = DynamicBatcher()

    def copy_items(items):
        time.sleep(0)
        return list(items)

    with ThreadPoolExecutor(16) as pool:
        actual = pool.map(lambda item: batcher.run_request(copy_items, item, item % 3, 4), range(2000))
    assert list(actual) == list(range(2000))
