"""What both of torch's iterators gain: a record of the pass, and the way to go on from a place in it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, MapDataPipe, dataloader

from resumer.errors import Refused
from resumer.ipc.status_page import RankStatus
from resumer.training.data import base
from resumer.training.data.inputs import Inputs, Recorded, Saved

MOST_AHEAD = 2
"""How many batches a wrapper may have taken beyond those that it has handed on."""
_BEAT_BATCHES = 100

_used: list[Any] | None = None
wholeness: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""By a loader that has been checked: whether `Carried` holds all that loading changes."""


@contextlib.contextmanager
def noting_use() -> Iterator[list[Any]]:
    """Collect the iterators that begin a pass in the block, or give a batch."""
    global _used
    _used = []
    try:
        yield _used
    finally:
        _used = None


def note_use(iterator: Seeking) -> None:
    if _used is not None and iterator not in _used:
        _used.append(iterator)


def can_seek(loader: Any) -> bool:
    is_torchs = isinstance(loader, dataloader.DataLoader) and getattr(loader, "in_order", True)
    return is_torchs and not isinstance(loader.dataset, (IterableDataset, MapDataPipe))


def is_whole(loader: Any) -> bool:
    """Return False if loading has been seen to change more than can be carried."""
    return wholeness.get(loader, True)


class Tape:
    """What is known of one pass."""

    def __init__(self, loader: Any) -> None:
        self.inputs = Inputs(loader, base.samplers_of(loader))
        self.start = self.inputs.get()
        self.indices: Recorded | None = None
        self.taken = 0
        self.has_ended = False


class Seeking:
    """What both of torch's iterators gain. One whose `tape` is None is torch's as it is."""

    tape: Tape | None = None
    loader: Any
    _sampler_iter: Iterator[Any]
    _index_sampler: Any
    _num_yielded: int
    _stand_ins = 0
    _stand_in: Any = None

    def _next_index(self) -> Any:
        return next(self._indices() if self.tape else self._sampler_iter)

    def _indices(self, records: Saved | None = None) -> Recorded:
        assert self.tape is not None
        if self.tape.indices is None:
            self.tape.indices = Recorded(self._sampler_iter, self.loader, self.tape.inputs, records or {})  # type: ignore[arg-type]
        return self.tape.indices

    def __next__(self) -> Any:
        if self._stand_ins:
            self._stand_ins -= 1
            return self._stand_in
        if self.tape is None:
            return super().__next__()  # type: ignore[misc]
        note_use(self)
        self._before_batch()
        try:
            batch = super().__next__()  # type: ignore[misc]
        except StopIteration:
            self.tape.has_ended = True
            raise
        self.tape.taken += 1
        self._stand_in = batch if self.tape.taken == 1 else None
        self._after_batch()
        return batch

    def place(self, taken: int) -> Saved | None:
        """Return what `seek` needs to go on after this many batches, or None if that cannot be done exactly."""
        tape = self.tape
        if tape is None or not 0 <= tape.taken - taken <= MOST_AHEAD or self._indices().is_lost:
            return None
        loading = self._loading_at(taken)
        if loading is None:
            return None
        return {"start": tape.start, "records": dict(self._indices().records), "taken": taken, **loading}

    def seek(self, place: Saved, *, stand_ins: int = 0, order: Any = None) -> None:
        """Go on from a place. The next `stand_ins` batches are only there to move a wrapper's own count.

        `order` has the indices of the batches that are left, if those are not the sampler's.
        """
        stand_in = self._stand_in
        self._start_loading(place)
        tape = self.tape = Tape(self.loader)
        if order is None:
            tape.start = place["start"]
            tape.inputs.set(tape.start)
        self._sampler_iter = iter(self._index_sampler if order is None else order)
        if order is None:
            skip(self._indices(place["records"]), place["taken"])
        tape.taken = self._num_yielded = place["taken"]
        self._stand_ins = stand_ins
        self._stand_in = stand_in
        self._read_ahead()

    def may_draw(self) -> bool:
        """Return whether taking a batch may move a generator of this process."""
        return True

    def carry(self) -> None:
        """Keep the state that each batch is loaded with, from now on. Workers always do."""

    def _before_batch(self) -> None:
        pass

    def _after_batch(self) -> None:
        pass

    def _loading_at(self, taken: int) -> Saved | None:
        raise NotImplementedError

    def _start_loading(self, place: Saved) -> None:
        raise NotImplementedError

    def _read_ahead(self) -> None:
        pass


def skip(indices: Recorded, count: int) -> None:
    """Drop so many items, with signs of life."""
    page = RankStatus.of_this_rank()
    try:
        for done in range(0, count, _BEAT_BATCHES):
            indices.skip(min(_BEAT_BATCHES, count - done))
            page.beat()
    except StopIteration:
        raise Refused(
            f"the script had taken {count} batches from a loader whose data now ends sooner.\n"
            "Put the data back as it was, or pass --fresh to start a new run."
        ) from None
