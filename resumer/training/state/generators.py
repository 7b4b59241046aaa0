"""Save where the script's generators wait, such as an endless one around a loader.

A generator cannot be stored. But a resume has made it again, so it is run to the `yield` at which it was. The walk
then gives it its variables and the iterators of its `for` statements, as it does for a function that is running.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from resumer.cpython import frames, suspended

MOST_ITEMS = 8
"""How many items a generator may have to give until it is at the saved `yield`."""

ByPath = Mapping[tuple[str, ...], Any]


def waiting(generator: Any) -> list[Any]:
    """Return a suspended generator of the script's with those that it draws from, or else nothing."""
    if not suspended.is_suspended(generator) or not frames.is_script(generator.gi_frame):
        return []
    held = [*frames.variables(generator.gi_frame).values(), *suspended.iterators(generator)]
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
