"""Thread pools with bounded memory, interruptible calls, and reference-counted process-wide settings."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from contextvars import ContextVar
from itertools import repeat, takewhile

CANCEL_EVENT: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)
"""Set by a pool's owner to cancel its threads, which do not receive KeyboardInterrupt."""


def call_interruptibly[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, which may block inside a C library, without blocking Ctrl-C.

    The call runs on a daemon thread, which is abandoned if the wait is interrupted.

    Raises:
        CancelledError: The calling thread's `CANCEL_EVENT` was set.
    """
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    while not wait([future], timeout=0.1).done:
        if (cancel_event := CANCEL_EVENT.get()) and cancel_event.is_set():
            raise CancelledError
    return future.result()


MAX_BYTES_IN_FLIGHT = 96 << 20
THREAD_INITIALIZER: ContextVar[Callable[[], None] | None] = ContextVar("thread_initializer", default=None)
"""A function that each thread of a new pool runs first."""
THREAD_LIMIT: ContextVar[int | None] = ContextVar("thread_limit", default=None)
"""The current call's `threads` option. The threads of a new pool inherit it."""


def count_usable_cores() -> int:
    """Return the number of CPU cores that this process may run on, or `THREAD_LIMIT` if that is set."""
    if limit := THREAD_LIMIT.get():
        return limit
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def create_thread_pool(thread_count: int, cancel_event: threading.Event | None = None) -> ThreadPoolExecutor:
    """Return a pool of `thread_count` threads that run `THREAD_INITIALIZER` and observe `cancel_event`."""
    initializer, thread_limit = THREAD_INITIALIZER.get(), THREAD_LIMIT.get()

    def initialize_thread() -> None:
        CANCEL_EVENT.set(cancel_event)
        THREAD_LIMIT.set(thread_limit)
        if initializer:
            initializer()

    return ThreadPoolExecutor(thread_count, initializer=initialize_thread)


def map_in_order[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    get_budget_fraction: Callable[[Item], float] = lambda _: 0,
    yield_eagerly: bool = False,
) -> Generator[Result]:
    """Apply `function` to `items` on a thread pool, running only a few items ahead so that memory stays bounded.

    Args:
        function: Called with each item.
        items: Consumed lazily, on the caller's thread.
        thread_count: The size of the pool.
        get_budget_fraction: Returns the fraction of the memory budget that an item's result needs. The next item is
            taken only when another of the same size would fit.
        yield_eagerly: Yield a finished result before taking another item, for `items` that arrive slowly.

    Yields:
        The results, in the order of `items`.
    """
    pool = create_thread_pool(thread_count, cancel_event := threading.Event())
    pending, budget_fractions = deque[Future[Result]](), deque[float]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            budget_fractions.append(get_budget_fraction(item))
            del item
            while pending and (
                len(pending) > thread_count + thread_count // 2
                or sum(budget_fractions) + budget_fractions[-1] > 1
                or (yield_eagerly and pending[0].done())
            ):
                budget_fractions.popleft()
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        cancel_event.set()
        pool.shutdown(cancel_futures=True)


def prefetch_batches[Item](batches: Iterator[list[Item]]) -> Generator[list[Item]]:
    """Yield `batches`, none of which may be empty, while a background thread produces the next."""
    with closing(map_in_order(lambda _: next(batches, []), repeat(None), thread_count=1)) as prefetched:
        yield from takewhile(bool, prefetched)


def map_on_all_cores[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], count_bytes: Callable[[Item], int]
) -> Generator[Result]:
    """Run `map_in_order` with one thread per core, within `MAX_BYTES_IN_FLIGHT`.

    Args:
        function: Called with each item.
        items: Consumed lazily.
        count_bytes: Returns the memory that an item needs.

    Returns:
        A generator of the results, in order.
    """
    return map_in_order(
        function, items, count_usable_cores(), lambda item: count_bytes(item) / MAX_BYTES_IN_FLIGHT, yield_eagerly=True
    )


def refcounted_context(generator_function: Callable[[], Iterator[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Return a context manager factory for `generator_function`, as `contextlib.contextmanager` does.

    Uses may overlap on several threads: the first to enter runs the setup, and the last to exit runs the cleanup.
    """
    lock, cleanup, reference_count = threading.Lock(), ExitStack(), 0

    @contextmanager
    def enter_context() -> Iterator[None]:
        nonlocal reference_count
        with lock:
            if not reference_count:
                cleanup.enter_context(contextmanager(generator_function)())
            reference_count += 1
        try:
            yield
        finally:
            with lock:
                reference_count -= 1
                if not reference_count:
                    cleanup.close()

    return enter_context
