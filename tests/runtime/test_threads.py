import itertools
import threading
import time

import pytest

from hrvrl_fast.runtime.threads import map_in_batches, map_parallel


@pytest.mark.parametrize("live", [True, False])
def test_infinite_source_has_bounded_prefetch_and_its_threads_exit(live):
    before, counter = threading.active_count(), itertools.count()
    batches = map_in_batches(lambda item: item, counter, 4, 2, live)
    first = next(batches)
    time.sleep(0.05)
    batches.close()
    deadline = time.monotonic() + 60
    while threading.active_count() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threading.active_count() <= before
    assert first == list(range(len(first))) and next(counter) <= 2 * 4 + 2 + 2


def test_batches_are_full_and_a_sources_error_comes_after_its_results():
    def generate_items():
        yield from range(8)
        raise OSError("unplugged")

    batches = map_in_batches(str, generate_items(), 3, 2, is_live=False)
    assert ["".join(batch) for batch in itertools.islice(batches, 3)] == ["012", "345", "67"]
    with pytest.raises(OSError, match="unplugged"):
        next(batches)


def test_map_parallel_keeps_the_order():
    assert list(map_parallel(lambda item: time.sleep(item % 3 / 1000) or item, range(40))) == list(range(40))
