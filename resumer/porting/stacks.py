"""Note where the program is, and tell later which loops it was in."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from resumer.cpython import exits, frames
from resumer.porting import source
from resumer.porting.source import Statement


class Place(NamedTuple):
    """Where one frame is."""

    code: CodeType
    line: int
    is_fetching: bool
    """It is asking the iterator of a `for` statement for the next item."""


Stack = tuple[Place, ...]
"""The program's frames, outermost first."""


def here() -> Stack:
    """Return the frames of this thread, without those of Python itself, of torch and of resumer."""
    places = []
    for frame in frames.stack():
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "torch" and not frames.is_pythons_file(frame.f_code.co_filename):
            places.append(Place(frame.f_code, frame.f_lineno or 0, exits.is_at_for(frame)))
    return tuple(reversed(places))


def loops_in(stack: Stack) -> list[Statement]:
    """Return the loops whose bodies are running, outermost first."""
    return [statement for _, statement, is_at_head in _statements(stack) if not is_at_head]


def heads_in(stack: Stack) -> list[Statement]:
    """Return the loops that are at their heads. Those of generators only pass items on, and are left out."""
    return [
        statement
        for place, statement, is_at_head in _statements(stack)
        if is_at_head and not place.code.co_flags & inspect.CO_GENERATOR
    ]


def around(place: Place) -> list[Statement]:
    """Return the loops of the place's own function that hold its line, outermost first."""
    return [
        statement
        for statement in source.read(place.code.co_filename).statements
        if statement.holds(place.line) and statement.function.rpartition(".")[2] == place.code.co_name
    ]


def _statements(stack: Stack) -> Iterator[tuple[Place, Statement, bool]]:
    for place in stack:
        statements = around(place)
        for statement in statements:
            is_fetching = place.is_fetching and statement is statements[-1]
            yield place, statement, is_fetching or place.line < statement.node.body[0].lineno
