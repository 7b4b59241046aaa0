"""Find where the script's generators wait, such as an endless one around a loader, and bring them there again.

A generator cannot be stored. But a resume has made it again, so it is run to the `yield` at which it was. The walk
then gives it its variables and the iterators of its `for` statements, as it does for a function that is running.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import inspect
import sys
from collections.abc import Iterable, Mapping
from types import GeneratorType
from typing import Any

from resumer.cpython import frames

_WORD = ctypes.sizeof(ctypes.c_void_p)


def is_suspended(value: object) -> bool:
    return type(value) is GeneratorType and inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED


def iterators(generator: Any) -> list[Any]:
    """Return the iterators on a suspended generator's stack, outermost first."""
    frame = generator.gi_frame
    in_cells = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    variables = frames.variables(frame)
    in_variables = collections.Counter(id(variables[name]) for name in variables.keys() - in_cells)
    on_stack = []
    for value in gc.get_referents(_owner_of_stack(generator)):  # The variables come first.
        in_variables[id(value)] -= 1
        if hasattr(type(value), "__next__") and in_variables[id(value)] < 0:
            on_stack.append(value)
    return on_stack


def replace_iterator(generator: Any, number: int, new: Any) -> None:
    """Put another iterator in the place of `iterators(generator)[number]`.

    Python has no way to do that, so this looks for the old one's address in the generator's memory.
    """
    present = iterators(generator)
    old = present[number]
    if old is new:
        return
    owner = _owner_of_stack(generator)
    later = sum(other is old for other in present[number + 1 :])
    places_in_use = sum(value is old for value in gc.get_referents(owner))
    words = (ctypes.c_size_t * (owner.__sizeof__() // _WORD)).from_address(id(owner))
    index = [index for index, word in enumerate(words) if word == id(old)][places_in_use - 1 - later]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
    words[index] = id(new)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


def _owner_of_stack(generator: Any) -> Any:
    return generator if sys.version_info >= (3, 11) else generator.gi_frame


# Where a generator waits

MOST_ITEMS = 8
"""How many items a generator may have to give until it is at the saved `yield`."""

ByPath = Mapping[tuple[str, ...], Any]


def waiting(generator: Any) -> list[Any]:
    """Return a suspended generator of the script's with those that it draws from, or else nothing."""
    if not is_suspended(generator) or not frames.is_script(generator.gi_frame):
        return []
    held = [*frames.variables(generator.gi_frame).values(), *iterators(generator)]
    by_id = {id(inner): inner for value in held if value is not generator for inner in waiting(value)}
    return [generator, *by_id.values()]


def places(generators: ByPath) -> list[list[Any]]:
    """Return the path of each generator that waits, and where it does."""
    return [[list(path), _place(generator)] for path, generator in generators.items() if waiting(generator)]


def bring_to(saved: Iterable[list[Any]], generators: ByPath) -> list[list[str]]:
    """Run each generator to its saved `yield`. Return the paths of those that do not get there."""
    missed = []
    for path, place in saved:
        generator = generators.get(tuple(path))
        with contextlib.suppress(StopIteration):
            for _ in range(MOST_ITEMS):
                if generator is not None and _place(generator) != place:
                    next(generator)
        if generator is None or _place(generator) != place:
            missed.append(path)
    return missed


def _place(generator: Any) -> list[list[Any]]:
    """Name each `yield` by its function and its line in that, so that edits elsewhere do not matter."""
    return [
        [one.gi_code.co_name, one.gi_frame.f_lineno - one.gi_code.co_firstlineno]
        for one in waiting(generator)
    ]
