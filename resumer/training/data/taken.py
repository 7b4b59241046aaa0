"""Make the iterators of DataLoaders savable, for scripts that take their batches with `next()`.

Under `port`, `iter(loader)` gives a `LoaderIterator`. A checkpoint stores that like any object of the script's: its
loader, and its position. When a restore has given it another position, it begins the pass again and goes there.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from resumer.errors import Refused
from resumer.ipc.status_page import RankStatus
from resumer.log import log
from resumer.training.data import base
from resumer.training.data.pass_start import distinct
from resumer.training.state import randomness
from resumer.training.state.base import has_state

MAX_INPUTS = 2000

Position = dict[str, Any]
_passes: weakref.WeakKeyDictionary[LoaderIterator, _Pass] = weakref.WeakKeyDictionary()


class LoaderIterator:
    """Stands in for torch's iterator. `position` is up to date only after `publish`."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.position: Position | None = None
        _passes[self] = _begin(loader, None)

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Any:
        current = _passes.get(self)
        if current is None or _is_restored(self, current):
            _passes.pop(self, None)  # Its workers end first.
            del current
            current = _passes[self] = _begin(self.loader, self.position)
            current.published = self.position
        return current.fetch()

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        """Give the attributes of torch's iterator, which some scripts use to end its workers."""
        if name.startswith("__") or self not in _passes:
            raise AttributeError(name)
        return getattr(_passes[self].iterator, name)


def _is_restored(iterator: LoaderIterator, current: _Pass) -> bool:
    return iterator.position is not None and iterator.position is not current.published


def publish() -> None:
    """Bring each iterator's `position` up to date. Call it before the script's objects are looked at."""
    for iterator, current in list(_passes.items()):
        if not _is_restored(iterator, current) and (current.has_moved or iterator.position is None):
            iterator.position = current.published = current.position()
            current.has_moved = False


def lost_positions() -> list[LoaderIterator]:
    """Return the iterators that a resume could not bring to their positions."""
    return [iterator for iterator, current in _passes.items() if current.is_lost]


def _begin(loader: Any, saved: Position | None) -> _Pass:
    if saved is not None and saved["has_ended"]:
        ended = _Pass(iter(()))
        ended.has_ended = True
        return ended
    return _OwnState(loader, saved) if _stateful_base(loader) else _Repeated(loader, saved)


def _stateful_base(loader: Any) -> Any:
    """Return torchdata's StatefulDataLoader if the loader is one."""
    return next((cls for cls in type(loader).__mro__ if cls.__name__ == "StatefulDataLoader"), None)


class _Pass:
    """The part of an iterator that belongs to this process."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.published: Position | None = None
        self.has_moved = False
        self.has_ended = False
        self.is_lost = False
        self.taken = 0

    def fetch(self) -> Any:
        self.has_moved = True
        try:
            batch = self.next_batch()
        except StopIteration:
            self.has_ended = True
            raise
        self.taken += 1
        return batch

    def next_batch(self) -> Any:
        return next(self.iterator)

    def position(self) -> Position:
        return {"has_ended": self.has_ended, **({} if self.has_ended else self.details())}

    def details(self) -> Position:
        return {}


class _OwnState(_Pass):
    """A pass of a StatefulDataLoader, whose `state_dict` has its position."""

    def __init__(self, loader: Any, saved: Position | None) -> None:
        self._loader = loader
        self._base = _stateful_base(loader)
        with randomness.preserved(_generators_of(loader)) if saved else contextlib.nullcontext():
            if saved:
                self._base.load_state_dict(loader, copy.deepcopy(saved["state"]))
            super().__init__(self._base.__iter__.__wrapped__(loader))

    def details(self) -> Position:
        with randomness.preserved(randomness.GLOBAL):
            return {"state": copy.deepcopy(self.iterator.state_dict())}


class _Repeated(_Pass):
    """A pass that is begun again from the same random states. Without workers, only its sampler is run forward."""

    def __init__(self, loader: Any, saved: Position | None) -> None:
        self._is_indexed = not isinstance(loader.dataset, IterableDataset)
        self._generators = _generators_of(loader)
        self._loader = loader
        self._holders = base.samplers_of(loader)
        if loader.num_workers or not self._is_indexed:
            self._holders.append(loader.dataset)
        if saved is None:
            self._start = self._state()
            self._open({})
            return
        now = self._state()
        self._start = saved["start"]
        self._put(self._start)
        self._open(dict(saved["inputs"]))
        self._skip(saved["taken"])
        self._put(now, only_numbers=True)

    def _open(self, inputs: dict[int, Any]) -> None:
        super().__init__(DataLoader._get_iterator.__wrapped__(self._loader))  # type: ignore[attr-defined]
        inner = self.iterator._sampler_iter if self._is_indexed else self.iterator
        samplers = base.samplers_of(self._loader)
        self._recorded = _Recorded(inner, self._generators, samplers, inputs)
        if self._is_indexed:
            self.iterator._sampler_iter = self._recorded

    def _skip(self, count: int) -> None:
        can_seek = self._is_indexed and not self._loader.num_workers
        if count and not can_seek:
            log.info(f"replaying {count} batches, since this data cannot seek")
        page = RankStatus.of_this_rank()
        skip: Callable[[], Any] = self._recorded.__next__ if can_seek else self.next_batch
        try:
            for _ in range(count):
                skip()
                page.beat()
        except StopIteration:
            raise Refused(
                f"the script had taken {count} batches from a loader whose data now ends sooner.\n"
                "Put the data back as it was, or pass --fresh to start a new run."
            ) from None
        self.taken = count

    def next_batch(self) -> Any:
        return next(self.iterator if self._is_indexed else self._recorded)

    def details(self) -> Position:
        self.is_lost = len(self._recorded.inputs) >= MAX_INPUTS
        return {"start": self._start, "inputs": dict(self._recorded.inputs), "taken": self.taken}

    def _state(self) -> Position:
        """Return what decides a pass that begins now."""
        streams = not self._is_indexed and has_state(self._loader.dataset)
        return {
            "random": randomness.states(self._generators),
            "attributes": [_numbers(holder) | _orders(holder) for holder in self._holders],
            "stream": copy.deepcopy(self._loader.dataset.state_dict()) if streams else None,
        }

    def _put(self, state: Position, *, only_numbers: bool = False) -> None:
        """Go back to a state. A pass under way holds its orders, which `only_numbers` therefore leaves alone."""
        randomness.set_states(self._generators, state["random"])
        if state["stream"] is not None and not only_numbers:
            self._loader.dataset.load_state_dict(copy.deepcopy(state["stream"]))
        for holder, attributes in zip(self._holders, state["attributes"], strict=False):
            for name, value in attributes.items():
                if type(value) in _NUMBERS:
                    vars(holder)[name] = value
                elif not only_numbers and len(value) == len(vars(holder).get(name, ())):
                    vars(holder)[name][:] = value


class _Recorded:
    """An iterator that notes what others have changed of its inputs between two items, or puts that in again."""

    def __init__(
        self,
        inner: Iterator[Any],
        generators: randomness.Generators,
        samplers: list[Any],
        inputs: dict[int, Any],
    ) -> None:
        self._inner = inner
        self._generators = generators
        self._samplers = samplers
        self.inputs = inputs
        """By the number of the item ahead of which they were changed."""
        self._count = 0
        self._left = self._read()

    def _read(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        return randomness.states(self._generators), [_numbers(sampler) for sampler in self._samplers]

    def __iter__(self) -> _Recorded:
        return self

    def __next__(self) -> Any:
        known = self.inputs.get(self._count)
        if known:
            randomness.set_states(self._generators, known["random"])
            for sampler, numbers in zip(self._samplers, known["numbers"], strict=False):
                vars(sampler).update(numbers)
        before, numbers = self._read()
        item = next(self._inner)
        left, left_numbers = self._left
        after, _ = self._left = self._read()
        contested = {
            name: state
            for name, state in before.items()
            if not randomness.same(state, after[name]) and not randomness.same(state, left[name])
        }
        if (contested or numbers != left_numbers) and len(self.inputs) < MAX_INPUTS:
            self.inputs.setdefault(self._count, {"random": contested, "numbers": numbers})
        self._count += 1
        return item


_NUMBERS = (int, float, bool)


def _generators_of(loader: Any) -> Mapping[str, Any]:
    own = randomness.find([loader.generator, loader.dataset, *base.samplers_of(loader)], "data")
    return {**randomness.GLOBAL, **distinct(own)}


def _numbers(holder: object) -> dict[str, Any]:
    return {name: value for name, value in getattr(holder, "__dict__", {}).items() if type(value) in _NUMBERS}


def _orders(holder: object) -> dict[str, Any]:
    """Return copies of the lists that a sampler or a stream may shuffle in place."""
    if isinstance(holder, torch.utils.data.Dataset) and not isinstance(holder, IterableDataset):
        return {}
    orders: dict[str, Any] = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        if _is_order(value):
            orders[name] = copy.copy(value) if type(value) is list else copy.deepcopy(value)
    return orders


def _is_order(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and type(value[0]) in (int, str)
    return (
        type(value) in (np.ndarray, torch.Tensor)
        and value.ndim == 1
        and value.dtype in (np.int64, torch.int64)
    )
