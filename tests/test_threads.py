"""Thread counts and memory limits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch

from srcli.concurrency import count_usable_cores, map_in_order
from srcli.runtime import memory
from srcli.runtime.threads import limit_threads, use_torch_threads


def run_on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_thread_count_applies_only_to_own_workers():
    default, current = run_on_new_thread(torch.get_num_threads), torch.get_num_threads()
    with use_torch_threads(default + 2):
        assert set(map_in_order(lambda _: torch.get_num_threads(), range(4), 2)) == {default + 2}
        assert run_on_new_thread(torch.get_num_threads) == default
    assert (run_on_new_thread(torch.get_num_threads), torch.get_num_threads()) == (default, current)


def test_thread_count_is_unaffected_by_concurrent_limit():
    limited, counted = threading.Event(), threading.Event()

    def limit_threads():
        with use_torch_threads(1):
            limited.set()
            counted.wait()

    with use_torch_threads(3), ThreadPoolExecutor(1) as other:
        other.submit(limit_threads)
        limited.wait()
        counts = list(map_in_order(lambda _: torch.get_num_threads(), [0], 1))
        counted.set()
    assert counts == [3]


@pytest.mark.parametrize(("budget_fraction", "expected"), [(0, 7), (0.3, 3), (2, 1)])
def test_large_results_limit_read_ahead(budget_fraction, expected):
    consumed = []
    with closing(
        map_in_order(str, (consumed.append(item) or item for item in range(20)), 4, lambda _: budget_fraction)
    ) as results:
        assert (next(results), len(consumed)) == ("0", expected)
        assert list(results) == list(map(str, range(1, 20)))


def test_the_thread_limit_reaches_pools_and_torch_and_is_restored():
    before = count_usable_cores(), torch.get_num_threads()
    with limit_threads(5):
        assert set(map_in_order(lambda _: (count_usable_cores(), torch.get_num_threads()), range(2), 2)) == {(5, 5)}
    assert (count_usable_cores(), torch.get_num_threads()) == before


@pytest.mark.parametrize(
    ("membership", "limit_file"), [("0::/job/step", "job/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_a_control_group_limits_the_available_memory(monkeypatch, membership, limit_file):
    Path("job/step").mkdir(parents=True), Path("memory").mkdir()
    Path("job/step/memory.max").write_text("max\n"), Path("cgroup").write_text(membership)
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path())
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", Path("cgroup"))
    assert memory.get_available_memory() > 0
    Path(limit_file).write_text("4096\n")
    assert memory.get_available_memory() < 4096
