"""Work beside the calling thread."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Returned = TypeVar("Returned")


def in_background(work: Callable[[], Returned]) -> Future[Returned]:
    """Start the work, on another thread if one can be had."""
    if _is_shutting_down():
        return finished(work())
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


def finished(result: Returned) -> Future[Returned]:
    future: Future[Returned] = Future()
    future.set_result(result)
    return future


def threaded_map(
    function: Callable[[Item], Returned], items: Iterable[Item], threads: int
) -> Iterator[Returned]:
    """`map`, with so many calls under way at once."""
    if _is_shutting_down():
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items)


def _is_shutting_down() -> bool:
    """Python starts no pool in `atexit`, or in a thread that has outlived the main one."""
    return not threading.main_thread().is_alive()
