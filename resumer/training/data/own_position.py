"""The position of a pass that the data keeps by itself: in a loader, an iterator, a stream, or passes begun earlier."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from resumer.cpython import frames, wrapping
from resumer.snapshot import kinds
from resumer.training import extensions
from resumer.training.data import taken
from resumer.training.data.loader_state import Saved
from resumer.training.data.taken import LoaderIterator, Position
from resumer.training.state import randomness

_CAN_BE_PUT_BACK = (enumerate, zip, map, filter, LoaderIterator)


class OwnPosition:
    """Reads and sets such a position during one pass. This base class stands for data that has none."""

    def get(self) -> Saved | None:
        """Return the position, or None if a resume has to do without."""
        return None

    def before_iterating(self, saved: Saved) -> None:
        """Take the saved position, ahead of `iter(loader)`."""

    def iterating(self, batches: Iterator[Any], saved: Saved | None) -> None:
        """Take note of the pass's iterator, and of the saved position if there is one."""

    def fetched(self, *, has_drawn: bool) -> None:
        """Take note of a batch, and of whether loading it has drawn random numbers."""


class InLoader(OwnPosition):
    """A loader's `state_dict`. `first_states` gives the states that the generators had for the pass's first batch."""

    def __init__(
        self, loader: Any, generators: randomness.Generators, first_states: Callable[[], Saved]
    ) -> None:
        self._loader = loader
        self._generators = generators
        self._first_states = first_states

    def get(self) -> Saved:
        with randomness.preserved(self._generators):
            return {"state": copy.deepcopy(self._loader.state_dict())}

    def before_iterating(self, saved: Saved) -> None:
        self._loader.load_state_dict(copy.deepcopy(saved["state"]))

    def iterating(self, batches: Iterator[Any], saved: Saved | None) -> None:
        """Have a loader that begins only with its first batch draw its seed as it did at the start of the pass."""
        loader: Any = self._loader

        def get_iterator() -> Any:
            del loader._get_iterator
            with randomness.preserved(self._generators):
                randomness.set_states(self._generators, self._first_states())
                return loader._get_iterator()

        if saved and inspect.isgenerator(batches) and isinstance(loader, DataLoader):
            loader._get_iterator = get_iterator  # type: ignore[method-assign]


class InIterator(OwnPosition):
    """The state of the pass's iterator, if that has one, as grain's have."""

    _iterator: Any = None

    def get(self) -> Saved | None:
        return None if self._iterator is None else {"state": self._iterator.get_state()}

    def iterating(self, batches: Iterator[Any], saved: Saved | None) -> None:
        if extensions.is_a(batches, "DatasetIterator") and hasattr(batches, "set_state"):
            self._iterator = batches
        if saved:
            self._iterator.set_state(saved["state"])


def of_data(loader: Any) -> OwnPosition:
    """Return the position for data that has no `state_dict` of a loader's."""
    parts = _parts(loader)
    if _can_be_put_back(parts):
        return InBegunPasses(parts)
    only_batches = type(loader) is DataLoader and not loader.num_workers
    position: OwnPosition | None = extensions.own_position.ask(loader.dataset if only_batches else loader)
    return position or InIterator()


def is_in_loader(loader: Any) -> bool:
    """Return whether a library gives the loader a `state_dict` with all of its position."""
    if extensions.is_a(loader, "DataLoaderAdapter"):  # Accelerate's has one only for a loader that has.
        return False
    if extensions.is_a(loader, "StatefulDataLoader") and loader.num_workers:  # It lacks their generators.
        return False
    if extensions.exact_state.ask(loader) is not None:  # A stream's state holds only at times.
        return False
    owners = (cls for cls in type(loader).__mro__ if {"state_dict", "load_state_dict"} <= vars(cls).keys())
    return any(frames.is_installed(cls.__module__) and not kinds.is_of_script(cls) for cls in owners)


class InBegunPasses(OwnPosition):
    """The passes that `enumerate`, `zip` or their like have begun ahead of a ported loop, and those wrappers' counts.

    Each such pass is a `LoaderIterator`, which can be given a position. If all wrappers can be put back too, the loop
    goes on at once. Otherwise it is replayed, and only persistent workers need their state from the pass's start.
    """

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


def persistent_starts(iterable: Any, saved: list[Position] | None) -> list[Position | None]:
    """Return the positions from which the passes of persistent workers begin, having first set the saved ones."""
    iterators = _persistent(_parts(iterable))
    for iterator, position in zip(iterators, saved or (), strict=False):
        iterator.position = position
    if iterators:
        taken.publish()
    return [iterator.position for iterator in iterators]


def built_for(iterable: Any) -> Any:
    """Return what the script has built for the loop, with its loader for each pass whose position is set from here."""
    parts = _parts(iterable)
    if not (_can_be_put_back(parts) or _persistent(parts)):
        return iterable
    innermost = (part for part in parts if not wrapping.wrapped_by(part))
    return [part.loader if type(part) is LoaderIterator else part for part in innermost]
