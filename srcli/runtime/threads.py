"""Divides the CPU cores between worker threads and torch's intra-op threads."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch

from srcli.concurrency import THREAD_INITIALIZER, THREAD_LIMIT
from srcli.runtime.allocator import keep_freed_memory

GPU_WORKERS = 3
MAX_CPU_WORKERS = 16
"""A worker holds the GIL for an estimated 2% to 4% of a tile's time. With more cores, each worker uses several."""

_THREAD_COUNT_LOCK = threading.Lock()


@contextmanager
def reserve_workers(device: torch.device, item_count: float, max_cpu_workers: int = MAX_CPU_WORKERS) -> Iterator[int]:
    """Divide this thread's cores among workers. One tile per core is faster than all cores on one tile.

    Args:
        device: The device that the workers compute on.
        item_count: The number of work items, or infinity.
        max_cpu_workers: The limit on the number of workers if `device` is the CPU.

    Yields:
        The number of worker threads to start.
    """
    keep_freed_memory()
    thread_count = _get_thread_count()
    # Every worker gets the same number of threads, so 24 cores go to 12 workers and not to 16.
    cpu_workers = math.ceil(thread_count / math.ceil(thread_count / max_cpu_workers))
    # MPS is not thread-safe.
    max_workers = {"cpu": cpu_workers, "mps": 1}.get(device.type, min(GPU_WORKERS, THREAD_LIMIT.get() or GPU_WORKERS))
    worker_count = int(max(1, min(item_count, max_workers)))
    with use_torch_threads(max(1, thread_count // worker_count)):
        yield worker_count


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Make this thread, and the pools that it creates, compute as on a machine with `count` cores."""
    token = THREAD_LIMIT.set(count)
    try:
        with use_torch_threads(count):
            yield
    finally:
        THREAD_LIMIT.reset(token)


@contextmanager
def use_torch_threads(count: int) -> Iterator[None]:
    """Set torch's intra-op thread `count` for this thread and the pools that it creates, and for no other thread."""
    previous_count, token = _get_thread_count(), THREAD_INITIALIZER.set(partial(_set_thread_count, count))
    _set_thread_count(count)
    try:
        yield
    finally:
        _set_thread_count(previous_count)
        THREAD_INITIALIZER.reset(token)


def _get_thread_count() -> int:
    with _THREAD_COUNT_LOCK:
        return torch.get_num_threads()


def _set_thread_count(count: int) -> None:
    """Set this thread's `count`. Torch also makes it the default of future threads, so a new thread restores that."""
    with _THREAD_COUNT_LOCK:
        if torch.get_num_threads() != count:
            default_count = _run_on_new_thread(torch.get_num_threads)
            torch.set_num_threads(count)
            _run_on_new_thread(partial(torch.set_num_threads, default_count))


def _run_on_new_thread[Result](function: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
