"""Threads for reading and for saving. A save may also happen in an exit hook."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

READ_THREADS = 4

T = TypeVar("T")
R = TypeVar("R")


def start(work: Callable[[], None], name: str) -> threading.Thread | None:
    """Start a thread. Python 3.12 starts none once the script has ended: then do the work here, and return None."""
    thread = threading.Thread(target=work, name=name)
    try:
        thread.start()
    except RuntimeError:
        work()
        return None
    return thread


def submit(pool: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    """Give work to the pool. None takes any once the script has ended: then do it here."""
    try:
        return pool.submit(work)
    except RuntimeError:
        done: Future[T] = Future()
        done.set_result(work())
        return done


def in_parallel(function: Callable[[T], R], work: Sequence[T], threads: int = READ_THREADS) -> list[R]:
    """Map the function in threads. After the first error, nothing more is begun.

    Reading, hashing and requests all release the interpreter's lock.
    """
    if len(work) < 2:
        return list(map(function, work))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, work))
