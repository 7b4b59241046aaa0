"""Make the iterators of DataLoaders savable, for scripts that take their batches with `next()`.

Under `port`, `iter(loader)` gives a `LoaderIterator`. A checkpoint stores that like any object of the script's: its
loader, and its position. When a restore has given it another position, it begins the pass again and goes there.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resumer.log import log
from resumer.training.data import base, reach, seeking
from resumer.training.data.batches import fingerprint
from resumer.training.data.loader_state import TAKES_TURNS, OrderState, RecordedIterator
from resumer.training.state import randomness
from resumer.training.state.base import has_state

Position = dict[str, Any]
_passes: weakref.WeakKeyDictionary[LoaderIterator, _Pass] = weakref.WeakKeyDictionary()
_seen_by_workers: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_mixed_up: set[str] = set()
"""The datasets, by class, of which the script has used an iterator after another pass had overtaken it."""
_MIXED_UP = (
    "the script takes from two iterators over the same persistent workers. Set persistent_workers=False."
)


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
            current.note_published(self.position)
        return current.fetch()

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        """Give the attributes of torch's iterator, which some scripts use to end its workers."""
        if name.startswith("__") or self not in _passes:
            raise AttributeError(name)
        return getattr(_passes[self].iterator, name)


def _is_restored(iterator: LoaderIterator, current: _Pass) -> bool:
    """Return whether a restore has given the iterator another position, or has filled the published one in place."""
    if iterator.position is None:
        return False
    if iterator.position is not current.published:
        return True
    return not current.has_fetched and fingerprint(iterator.position) != current.published_digest


def publish() -> None:
    """Bring each iterator's `position` up to date. Call it before the script's objects are looked at."""
    for iterator, current in list(_passes.items()):
        if not _is_restored(iterator, current) and (current.has_moved() or iterator.position is None):
            iterator.position = current.position()
            current.note_published(iterator.position)


def can_hold(loader: Any) -> bool:
    """Return False for persistent workers that cannot seek. They remember earlier passes, which no replay repeats."""
    if not loader.persistent_workers:
        return True
    has_own_iterator = type(loader)._get_iterator is not DataLoader._get_iterator
    began_unwatched = loader._iterator is not None and not isinstance(loader._iterator, seeking.Seeking)
    return seeking.can_seek(loader) and not has_own_iterator and not began_unwatched


def problems() -> list[str]:
    """Return a sentence for each iterator that a resume could not bring to its position."""
    by_dataset = dict.fromkeys(sorted(_mixed_up), _MIXED_UP)
    for iterator, current in _passes.items():
        if current.problem:
            by_dataset[type(iterator.loader.dataset).__name__] = current.problem
    return [f"a loader of {dataset}: {problem}" for dataset, problem in by_dataset.items()]


def _begin(loader: Any, saved: Position | None) -> _Pass:
    if saved is not None and saved["has_ended"]:
        ended = _Pass(iter(()))
        ended.has_ended = True
        return ended
    stateful = _stateful_base(loader)
    if stateful and not loader.num_workers:  # Its state lacks the generators of workers.
        return _OwnState(loader, saved)
    return (_Persistent if loader.persistent_workers else _Repeated)(loader, saved)


def _plain_iterator(loader: Any) -> Any:
    seeking.install()
    patched: Any = (_stateful_base(loader) or DataLoader).__iter__
    return patched.__wrapped__(loader)


def _stateful_base(loader: Any) -> Any:
    """Return torchdata's StatefulDataLoader if the loader is one."""
    return next((cls for cls in type(loader).__mro__ if cls.__name__ == "StatefulDataLoader"), None)


class _Pass:
    """The part of an iterator that belongs to this process."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.published: Position | None = None
        self.published_digest = 0
        self.has_fetched = False
        """Since its position was published."""
        self.has_ended = False
        self.problem: str | None = None
        self.taken = 0

    def note_published(self, position: Position | None) -> None:
        self.published = position
        self.published_digest = fingerprint(position)
        self.has_fetched = False

    def has_moved(self) -> bool:
        """Return whether its published position is out of date."""
        return self.has_fetched

    def fetch(self) -> Any:
        self.has_fetched = True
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
        generators = OrderState(loader, [loader.dataset, *base.samplers_of(loader)]).generators
        with randomness.preserved(generators if saved else {}):
            if saved:
                _stateful_base(loader).load_state_dict(loader, copy.deepcopy(saved["state"]))
            super().__init__(_plain_iterator(loader))

    def details(self) -> Position:
        with randomness.preserved(randomness.GLOBAL):
            return {"state": copy.deepcopy(self.iterator.state_dict())}


class _Repeated(_Pass):
    """A pass that is begun again from the same random states, and then seeks or is replayed."""

    def __init__(self, loader: Any, saved: Position | None) -> None:
        self._loader = loader
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        holders = base.samplers_of(loader)
        if loader.num_workers or self._is_stream:
            holders.append(loader.dataset)
        self._order_state = OrderState(loader, holders)
        now = self._state()
        self._start = saved["start"] if saved else now
        if saved:
            self._order_state.set(self._start)
            if self._start["stream"] is not None:
                loader.dataset.load_state_dict(copy.deepcopy(self._start["stream"]))
        with seeking.ahead_of_seek(loader if saved and saved["place"] else None):
            super().__init__(_plain_iterator(loader))
        # Without workers, map-style data can always seek, and a replay would need a record for each batch.
        self._only_seeks = seeking.can_seek(loader) and not loader.num_workers
        self._batches = RecordedIterator(
            self.iterator, loader, self._order_state, saved["records"] if saved else {}
        )
        if saved:
            self._go_to(saved)
            self._order_state.set(now, with_orders=False)

    def _go_to(self, saved: Position) -> None:
        count = self.taken = saved["taken"]
        if saved["place"]:
            self.iterator.seek(saved["place"])
            self._batches.count = count
            return
        if count:
            log.info(f"replaying {count} batches, since this data cannot seek")
        self._batches.skip(count)

    def next_batch(self) -> Any:
        return next(self.iterator if self._only_seeks else self._batches)

    def details(self) -> Position:
        place = self.iterator.place(self.taken) if isinstance(self.iterator, seeking.Seeking) else None
        is_lost = place is None and (self._only_seeks or self._batches.is_lost)
        self.problem = TAKES_TURNS if is_lost else None
        return {
            "start": self._start,
            "records": dict(self._batches.records),
            "taken": self.taken,
            "place": place,
        }

    def _state(self) -> Position:
        dataset = self._loader.dataset
        has_own = self._is_stream and has_state(dataset)
        return {**self._order_state.get(), "stream": copy.deepcopy(dataset.state_dict()) if has_own else None}


class _Persistent(_Repeated):
    """A pass of persistent workers. torch has one iterator for all their passes, so a later pass overtakes this one."""

    def __init__(self, loader: Any, saved: Position | None) -> None:
        if loader not in _seen_by_workers or saved:
            _seen_by_workers[loader] = reach.seen_by_workers(loader)
        was_overtaken = bool(saved and saved.get("is_overtaken"))
        super().__init__(loader, None if was_overtaken else saved)
        self._number = None if was_overtaken else self.iterator.later_passes

    def _is_overtaken(self) -> bool:
        return bool(self.iterator.later_passes != self._number)

    def has_moved(self) -> bool:
        return self.has_fetched or self._is_overtaken()

    def next_batch(self) -> Any:
        if self._is_overtaken():
            _mixed_up.add(type(self._loader.dataset).__name__)
        return super().next_batch()

    def position(self) -> Position:
        if self._is_overtaken():
            self.problem = None
            return {"has_ended": False, "is_overtaken": True}
        position = super().position()
        now = reach.seen_by_workers(self._loader)
        changed = reach.first_change(_seen_by_workers[self._loader], now, but_counters=True)
        if changed:
            self.problem = f"{changed} {reach.NEVER_SEEN}"
        elif not (self.has_ended or position["place"]):
            self.problem = (
                "its persistent workers cannot be put back as they are. Set persistent_workers=False."
            )
        return position
