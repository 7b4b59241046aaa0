"""Resume the passes that `enumerate`, `zip` or their like have begun ahead of the loop, in a ported script.

Each such pass is a `LoaderIterator`, which can be given a position. If all wrappers around them can be put back too,
the loop goes on at once. Otherwise it is replayed, and only persistent workers need their state from the pass's start.
"""

from __future__ import annotations

from typing import Any

from resumer.cpython import wrapping
from resumer.training.data import taken
from resumer.training.data.inputs import Saved
from resumer.training.data.own_position import OwnPosition
from resumer.training.data.taken import LoaderIterator, Position

_CAN_BE_PUT_BACK = (enumerate, zip, map, filter, LoaderIterator)


class InBegunPasses(OwnPosition):
    """The positions of the passes, and the count of each `enumerate` around them."""

    def __init__(self, parts: list[Any]) -> None:
        self._counters = [part for part in parts if type(part) is enumerate]
        self._iterators = [part for part in parts if type(part) is LoaderIterator]

    def get(self) -> Saved:
        taken.publish()
        return {
            "counts": [wrapping.count_of(counter) for counter in self._counters],
            "positions": [iterator.position for iterator in self._iterators],
        }

    def before_iterating(self, saved: Saved) -> None:
        for counter, count in zip(self._counters, saved["counts"], strict=True):
            wrapping.set_count(counter, count)
        for iterator, position in zip(self._iterators, saved["positions"], strict=True):
            iterator.position = position


def _parts(iterable: Any) -> list[Any]:
    """Return what a loop iterates over and, if that is a built-in wrapper, all the iterators inside it."""
    parts = [iterable]
    for part in parts:  # It grows meanwhile.
        parts += wrapping.wrapped_by(part)
    return parts


def _persistent(parts: list[Any]) -> list[LoaderIterator]:
    return [part for part in parts if type(part) is LoaderIterator and part.loader.persistent_workers]


def _can_be_put_back(parts: list[Any]) -> bool:
    return all(type(part) in _CAN_BE_PUT_BACK for part in parts)


def position_of(iterable: Any) -> OwnPosition | None:
    """Return None unless each wrapper and iterator can be put back."""
    parts = _parts(iterable)
    return InBegunPasses(parts) if _can_be_put_back(parts) else None


def persistent_starts(iterable: Any, saved: list[Position] | None) -> list[Position | None]:
    """Return the positions from which the passes of persistent workers begin, having first set the saved ones."""
    iterators = _persistent(_parts(iterable))
    for iterator, position in zip(iterators, saved or (), strict=False):
        iterator.position = position
    if iterators:
        taken.publish()
    return [iterator.position for iterator in iterators]


def inputs_of(iterable: Any) -> Any:
    """Return what the script has built for the loop, with its loader for each pass whose position is set from here."""
    parts = _parts(iterable)
    if not (_can_be_put_back(parts) or _persistent(parts)):
        return iterable
    innermost = (part for part in parts if not wrapping.wrapped_by(part))
    return [part.loader if type(part) is LoaderIterator else part for part in innermost]
