"""Threads for saving, which may also happen in an exit hook."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], None], name: str) -> threading.Thread | None:
    """Python 3.12 starts no thread once the script has ended. The work is then done here, and None returned."""
    thread = threading.Thread(target=work, name=name)
    try:
        thread.start()
    except RuntimeError:
        work()
        return None
    return thread


def submit(pool: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    """No pool takes work once the script has ended. It is then done here."""
    try:
        return pool.submit(work)
    except RuntimeError:
        done: Future[T] = Future()
        done.set_result(work())
        return done
