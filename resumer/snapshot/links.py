"""Read and write the objects whose state is not in their attributes, such as functions, files and generators.

Names in angle brackets stand for what is no ordinary attribute. Of those, only STATE can change.
"""

from __future__ import annotations

import contextvars
import ctypes
import inspect
import json
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from resumer.cpython import caches, frames

STATE = "<state>"


class Link(NamedTuple):
    """How to read the state of one class's objects as attributes, and how to write STATE back."""

    read: Callable[[Any], dict[str, Any]]
    write: Callable[[Any, Any], object] = lambda value, state: None
    has_attributes: bool = False
    """True if its ordinary attributes count too."""


def of_class(cls: type) -> Link | None:
    """Return the link of the nearest base that has one."""
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)


def _parts(**attributes: str) -> Link:
    """Return a link that only shows these attributes, each under its label."""
    return Link(lambda value: {f"<{label}>": getattr(value, name) for label, name in attributes.items()})


def _generator(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Link:
    """Return a link that shows a random generator's state as JSON."""
    return Link(
        lambda value: {STATE: json.dumps(get(value), default=lambda array: array.tolist())},
        lambda value, state: put(value, json.loads(state)),
        has_attributes=True,
    )


def _set_random(generator: random.Random, state: list[Any]) -> None:
    version, words, spare = state
    random.Random.setstate(generator, (version, tuple(words), spare))


def position(file: Any) -> int | None:
    """Return the position in a file that the script only reads, and None for any other file.

    It is -1 if it cannot be told, as after `next` on a text file.
    """
    try:
        if file is sys.stdin or file.closed or file.writable() or not file.seekable():
            return None
        return int(file.tell())
    except (OSError, ValueError):
        return -1


def _seek(file: Any, state: int | None) -> None:
    if state is not None and not file.closed:
        file.seek(state)


def _of_context_variable(variable: contextvars.ContextVar[Any]) -> dict[str, Any]:
    return {STATE: variable.get()} if variable in contextvars.copy_context() else {}


def _of_cache(cached: Any) -> dict[str, Any]:
    """Return the entries of an `lru_cache` of the script's. The caches of libraries only save time."""
    function = caches.function_of(cached)
    if function and frames.is_script_function(inspect.unwrap(function)):
        return {STATE: caches.entries(cached), "<function>": cached.__wrapped__}
    return {}


def _of_weak(container: Any) -> dict[str, Any]:
    """Return the rows of a weak set or dict. One that is keyed by class is a library's cache, and shows none."""
    is_set = isinstance(container, weakref.WeakSet)
    rows = [(member,) for member in container] if is_set else list(container.items())
    if any(isinstance(row[0], type) for row in rows):
        return {STATE: ()}
    if is_set:
        rows.sort(key=lambda row: id(row[0]))  # So that the same members give the same tuple.
    return {STATE: tuple(rows)}


def _fill_weak(container: Any, rows: Any) -> None:
    container.clear()
    container.update([row[0] for row in rows] if isinstance(container, weakref.WeakSet) else rows)


def _of_c_number(number: Any) -> dict[str, Any]:
    is_address = isinstance(number, (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes.py_object))
    return {} if is_address else {STATE: number.value}


_WEAK = Link(_of_weak, _fill_weak)
_BY_CLASS = {
    "builtins.function": _parts(closure="__closure__", defaults="__defaults__")._replace(has_attributes=True),
    "builtins.method": _parts(self="__self__", function="__func__"),
    "builtins.builtin_function_or_method": _parts(self="__self__"),
    "builtins.method-wrapper": _parts(self="__self__"),
    "functools.partial": _parts(function="func", arguments="args", keywords="keywords"),
    "functools._lru_cache_wrapper": Link(_of_cache, caches.fill),
    "random.Random": _generator(random.Random.getstate, _set_random),
    "numpy.random.mtrand.RandomState": _generator(
        lambda value: value.get_state(legacy=False), lambda value, state: value.set_state(state)
    ),
    "numpy.random.bit_generator.BitGenerator": _generator(
        lambda value: value.state, lambda value, state: setattr(value, "state", state)
    ),
    "numpy.random._generator.Generator": _parts(bits="bit_generator"),
    "torch._C.Generator": Link(
        lambda value: {STATE: value.get_state().numpy().tobytes()},
        lambda value, state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        has_attributes=True,
    ),
    "grain._src.python.dataset.dataset.DatasetIterator": _generator(
        lambda value: value.get_state(), lambda value, state: value.set_state(state)
    )._replace(has_attributes=False),
    "_io._IOBase": Link(lambda file: {STATE: position(file)}, _seek),
    "_thread._local": Link(lambda value: dict(vars(value))),
    "_contextvars.ContextVar": Link(_of_context_variable, contextvars.ContextVar.set),
    "weakref.WeakKeyDictionary": _WEAK,
    "weakref.WeakValueDictionary": _WEAK,
    "_weakrefset.WeakSet": _WEAK,
    "_ctypes._SimpleCData": Link(_of_c_number, lambda number, state: setattr(number, "value", state)),
    "multiprocessing.sharedctypes.SynchronizedBase": _parts(shared="_obj"),
}
