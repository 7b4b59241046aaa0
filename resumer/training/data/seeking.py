"""Let torch's own iterators over map-style data go on in mid-pass, with the script's own random numbers.

Each iterator gets a `Tape`, which notes how its sampler began. A worker sends its state along with each batch. To
seek, the iterator is started again in place: its sampler runs forward, and its workers begin from those states. So
it works beneath a wrapper too. This file has the private names of torch's iterators that seeking needs.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, MapDataPipe, dataloader

from resumer.patches import base
from resumer.training.data.base import samplers_of
from resumer.training.data.loader_state import (
    InWorker,
    LoadingState,
    OrderState,
    Parcel,
    RecordedIterator,
    Saved,
    unpacked,
)

MOST_AHEAD = 2
"""How many batches a wrapper may have taken beyond those that it has handed on."""

_used: list[Any] | None = None
_wholeness: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""By a loader that has been checked: whether `LoadingState` holds all that loading changes."""
_find_expected: Callable[[Any], Saved | None] | None = None
_about_to_seek: Any = None
_persistent: weakref.WeakSet[Any] = weakref.WeakSet()
_expected: weakref.WeakKeyDictionary[Any, Saved] = weakref.WeakKeyDictionary()


def install() -> base.Undo:
    """Have every DataLoader give these iterators in place of torch's."""
    undo = contextlib.ExitStack()
    if dataloader._SingleProcessDataLoaderIter is not InProcess:
        plain = dataloader._MultiProcessingDataLoaderIter
        base.require(plain, _reset="self, loader, first_iter", _get_data="self", _try_put_index="self")
        base.require(plain, _next_index="self", _shutdown_workers="self")
        undo.callback(base.replace(dataloader, "_SingleProcessDataLoaderIter", InProcess))
        undo.callback(base.replace(dataloader, "_MultiProcessingDataLoaderIter", WithWorkers))
    return undo.close


@contextlib.contextmanager
def ahead_of_seek(loader: Any) -> Iterator[None]:
    """Have an iterator that this loader gives in the block load nothing yet. Its `seek` must follow."""
    global _about_to_seek
    _about_to_seek = loader
    try:
        yield
    finally:
        _about_to_seek = None


@contextlib.contextmanager
def noting_use() -> Iterator[list[Any]]:
    """Collect the iterators that begin a pass in the block, or give a batch."""
    global _used
    _used = []
    try:
        yield _used
    finally:
        _used = None


def _note_use(iterator: Seeking) -> None:
    if _used is not None and iterator not in _used:
        _used.append(iterator)


def can_seek(loader: Any) -> bool:
    """Return whether it is a DataLoader that gives map-style data in the sampler's order."""
    is_ordered = isinstance(loader, dataloader.DataLoader) and getattr(loader, "in_order", True)
    return is_ordered and not isinstance(loader.dataset, (IterableDataset, MapDataPipe))


def is_whole(loader: Any) -> bool:
    """Return False if loading has been seen to change more than can be carried."""
    return _wholeness.get(loader, True)


class Tape:
    """What is known of one pass."""

    def __init__(self, loader: Any) -> None:
        self.order_state = OrderState(loader, samplers_of(loader))
        self.start = self.order_state.get()
        self.indices: RecordedIterator | None = None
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

    def _indices(self, records: Mapping[int, Saved] | None = None) -> RecordedIterator:
        """Return the sampler's iterator, which is recorded from its first use on."""
        tape = self.tape
        assert tape is not None
        if tape.indices is None:
            tape.indices = RecordedIterator(self._sampler_iter, self.loader, tape.order_state, records or {})
        return tape.indices

    def __next__(self) -> Any:
        if self._stand_ins:
            self._stand_ins -= 1
            return self._stand_in
        if self.tape is None:
            return super().__next__()  # type: ignore[misc]
        _note_use(self)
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
        if order is not None:
            self._sampler_iter = iter(order)
        else:
            tape.start = place["start"]
            tape.order_state.set(tape.start)
            self._sampler_iter = iter(self._index_sampler)
            self._indices(place["records"]).skip(place["taken"])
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
        """Return the state from which loading goes on after this many batches, or None if it is not known."""
        raise NotImplementedError

    def _start_loading(self, place: Saved) -> None:
        """Put back what `_loading_at` has returned."""
        raise NotImplementedError

    def _read_ahead(self) -> None:
        pass


class InProcess(Seeking, dataloader._SingleProcessDataLoaderIter):
    """The iterator of a loader with no workers.

    The checkpoint has the dataset and the generators, unless a wrapper reads ahead or the dataset is not saved.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.tape = Tape(loader) if can_seek(loader) else None
        self._carried: LoadingState | None = None
        self._before: collections.deque[Saved] = collections.deque(maxlen=MOST_AHEAD)
        """The state ahead of each of the last batches."""
        self._to_set: list[Saved] = []
        super().__init__(loader)

    def carry(self) -> None:
        if self._carried is None:
            self._carried = LoadingState(
                self._dataset, self._collate_fn, checks=self.loader not in _wholeness
            )
            _wholeness.setdefault(self.loader, True)

    def _before_batch(self) -> None:
        if self._carried:
            if self._to_set:
                self._carried.set(self._to_set.pop(0))
            self._state = self._carried.get()

    def _after_batch(self) -> None:
        if self._carried:
            self._before.append(self._state)
            self._carried.loaded()
            _wholeness[self.loader] &= self._carried.is_whole

    def _loading_at(self, taken: int) -> Saved | None:
        assert self.tape is not None
        ahead = self.tape.taken - taken
        if self._carried is None:
            return None if ahead else {}
        if len(self._before) < ahead or not _wholeness[self.loader]:
            return None
        states = list(self._before)[-ahead:] if ahead else [self._carried.get(with_global=False)]
        return {"states": states, "is_unchecked": not self._before}

    def _start_loading(self, place: Saved) -> None:
        self._to_set = list(place.get("states", ()))
        if self._to_set:
            self.carry()


class WithWorkers(Seeking, dataloader._MultiProcessingDataLoaderIter):
    """The iterator of a loader with workers. It keeps the state that the last batches have left each worker in."""

    _saved_seed: int | None = None
    later_passes = 0

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._is_followed = can_seek(loader)
        self._is_held = False
        self.at_start: Saved | None = None
        """What `at_rest` gave just before this pass began."""
        if not self._is_followed:
            super().__init__(loader)
        elif loader is _about_to_seek:
            self._shutdown = True
            dataloader._BaseDataLoaderIter.__init__(self, loader)
            self._wait_for_seek()
        elif _is_expected(loader):
            self._begin_as_expected()
        else:
            self._start_workers({"workers": {}})

    def _wait_for_seek(self) -> None:
        """Begin a pass without loading anything, since `seek` is about to follow."""
        self.at_start = _expected.pop(self.loader) if _is_expected(self.loader) else None
        _note_use(self)

    def _start_workers(self, saved: Saved) -> None:
        """Start the workers, with the states and the seed that `saved` has for them."""
        loader = self.loader
        self._states: dict[int, bytes | Saved] = dict(saved["workers"])
        """Each worker's state after the last of its batches that was taken."""
        self._replaced: collections.deque[tuple[int, bytes | Saved | None]] = collections.deque(
            maxlen=MOST_AHEAD
        )
        self._arrived: dict[int, tuple[int, bytes]] = {}
        self._sent: dict[int, Any] = {}
        self._unfinished = [(worker, indices) for worker, indices in saved.get("unfinished", ())]
        self._saved_seed = saved.get("seed")
        self._in_worker = InWorker(
            loader, saved["workers"], self._unfinished, checks=loader not in _wholeness
        )
        _wholeness.setdefault(loader, True)
        if loader.persistent_workers:
            _persistent.add(loader)
        script_functions = loader.worker_init_fn, loader.collate_fn
        loader.worker_init_fn = self._in_worker.start
        loader.collate_fn = self._in_worker.collate
        try:
            super().__init__(loader)
        finally:
            loader.worker_init_fn, loader.collate_fn = script_functions

    @property
    def _base_seed(self) -> int:
        """The seed that the workers get. Those that are started again get the one that they had."""
        return self._drawn_seed if self._saved_seed is None else self._saved_seed

    @_base_seed.setter
    def _base_seed(self, seed: int) -> None:
        self._drawn_seed = seed

    def _start_loading(self, place: Saved) -> None:
        """Start new workers. They get no batch yet, and nothing that the script can see is changed."""
        if hasattr(self, "_shutdown"):
            self._shutdown_workers()
        order_state = OrderState(self.loader, samplers_of(self.loader))
        before = order_state.get()
        self._is_held = True
        self._start_workers(place)
        self._is_held = False
        order_state.set(before)

    def may_draw(self) -> bool:
        return self.tape is None or self._indices().may_draw

    def _begin_as_expected(self) -> None:
        """Begin a pass with new workers, in the state that a restore has for them."""
        self.at_start = _expected.pop(self.loader)
        self._start_loading(self.at_start)
        self.tape = Tape(self.loader)
        self._sampler_iter = iter(self._index_sampler)
        self._read_ahead()

    def _read_ahead(self) -> None:
        assert self.tape is not None
        for _ in range(self.tape.taken % self._num_workers):  # Each batch goes to the worker that it went to.
            next(self._worker_queue_idx_cycle)
        for _ in range(self._prefetch_factor * self._num_workers):
            self._try_put_index()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Begin a pass. torch calls this for the first, and for each later pass of persistent workers."""
        self.later_passes += not first_iter
        is_later_pass = self._is_followed and not first_iter
        if is_later_pass and loader is _about_to_seek:
            self._wait_for_seek()
            return
        if is_later_pass and _is_expected(loader):
            self._begin_as_expected()
            return
        if is_later_pass:
            self.at_start = self.at_rest()
        if self._is_followed:
            self.tape = Tape(loader)
            _note_use(self)
        self._is_draining = is_later_pass
        super()._reset(loader, first_iter)

    def _next_index(self) -> Any:
        if self._is_held:
            raise StopIteration
        if self._is_draining:  # By now the workers have finished what the pass before had left.
            self._is_draining = False
            self._take_arrived(max(self._arrived, default=0) + 1)
            self._sent.clear()
            self._replaced.clear()
        indices = super()._next_index()
        if self.tape:
            self._sent[self._send_idx] = indices
        return indices

    def _get_data(self) -> Any:
        number, data = super()._get_data()  # type: ignore[no-untyped-call]
        if not isinstance(data, Parcel):
            return number, data
        self._arrived[number] = data.worker, data.state
        _wholeness[self.loader] &= data.is_whole
        return number, data.batch

    def _before_batch(self) -> None:
        if self.tape and not self.tape.taken and _is_expected(self.loader):
            del _expected[self.loader]  # This pass had begun before the restore, so it is the first.

    def _after_batch(self) -> None:
        self._take_arrived(self._rcvd_idx)

    def _take_arrived(self, end: int) -> None:
        """Count the batches ahead of number `end` as taken, and keep the state that each came with."""
        for number in sorted(number for number in self._arrived if number < end):
            worker, state = self._arrived.pop(number)
            self._replaced.append((worker, self._states.get(worker)))
            self._states[worker] = state
            self._sent.pop(number, None)
            if self._unfinished:
                self._unfinished = [pair for pair in self._unfinished if pair[0] != worker]

    def _loading_at(self, taken: int) -> Saved | None:
        assert self.tape is not None
        ahead = self.tape.taken - taken
        if not _wholeness[self.loader] or len(self._replaced) < ahead or (ahead and self._unfinished):
            return None
        states: dict[int, Any] = dict(self._states)
        states |= dict(list(self._replaced)[::-1][:ahead])
        workers = {worker: unpacked(state) for worker, state in states.items() if state is not None}
        return {"workers": workers, "seed": self._base_seed, "unfinished": list(self._unfinished)}

    def at_rest(self) -> Saved | None:
        """Return the state from which the workers would begin another pass."""
        saved = self._loading_at(self.tape.taken) if self.tape else None
        for number, indices in sorted(self._sent.items()) if saved else ():
            saved["unfinished"].append((self._task_info[number][0], indices))  # type: ignore[index]
        return saved


# Persistent workers between their passes


def expect(find: Callable[[Any], Saved | None]) -> None:
    """Have persistent workers begin their next pass in the state that `find` gives, once, for their loader."""
    global _find_expected
    _find_expected = find


def _is_expected(loader: Any) -> bool:
    """Return whether the loader's next pass is to begin with workers in a restored state."""
    restored = _find_expected(loader) if _find_expected and loader.persistent_workers else None
    if restored:
        _expected[loader] = restored
        _persistent.add(loader)
    return loader in _expected


def at_rest(loader: Any, in_use: Collection[Any] = ()) -> Saved | None:
    """Return the state of a loader's persistent workers, or None if it has none or that is not known.

    If its iterator is `in_use`, a resume begins that pass again. So this is then their state ahead of the pass.
    """
    iterator = vars(loader).get("_iterator")
    if _is_expected(loader):
        return _expected[loader]
    if not isinstance(iterator, WithWorkers) or not is_whole(loader):
        return None
    return iterator.at_start if iterator in in_use else iterator.at_rest()


def all_at_rest(name_of: Callable[[Any], str], in_use: Collection[Any]) -> dict[str, Saved]:
    """Return the state of all persistent workers, by the name of their loader."""
    states = {name_of(loader): at_rest(loader, in_use) for loader in list(_persistent)}
    return {name: state for name, state in states.items() if state}
