"""Python's garbage collector: keep it out of a save or a restore, and ask it for objects."""

from __future__ import annotations

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turn the collector off meanwhile.

    The many short-lived objects of a save or a restore set off full collections, which with many tensors take a third
    of the time.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def instances(cls: Any) -> list[Any]:
    """Return all instances in this process, whether or not a variable leads to them. None of their code is run."""
    return [value for value in gc.get_objects() if issubclass(type(value), cls)]


def addresses(values: list[Any]) -> bytes:
    """Return the ids of the values as one string of bytes. That is many times quicker than asking for each."""
    row = tuple(values)
    return ctypes.string_at(id(row) + tuple.__basicsize__, len(row) * tuple.__itemsize__)
