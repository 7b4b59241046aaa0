"""The position of a pass that the data keeps by itself: in a loader, in an iterator, or in a stream."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from resumer.cpython import frames
from resumer.snapshot import kinds
from resumer.training import extensions
from resumer.training.data.inputs import Saved
from resumer.training.state import randomness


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
