"""Threads for saving, which may also happen in an exit hook."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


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
