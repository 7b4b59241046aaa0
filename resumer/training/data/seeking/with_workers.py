"""Seek in a loader that has workers, and keep the state of persistent ones between their passes."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch.utils.data import dataloader

from resumer.training.data import base
from resumer.training.data.inputs import Inputs, Saved
from resumer.training.data.seeking import carried
from resumer.training.data.seeking.carried import InWorker, Parcel
from resumer.training.data.seeking.iterator import (
    MOST_AHEAD,
    Seeking,
    Tape,
    can_seek,
    is_whole,
    note_use,
    wholeness,
)

_find_expected: Callable[[Any], Saved | None] | None = None
_about_to_seek: Any = None
_persistent: weakref.WeakSet[Any] = weakref.WeakSet()
_expected: weakref.WeakKeyDictionary[Any, Saved] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def ahead_of_seek(loader: Any) -> Iterator[None]:
    """Have an iterator that this loader gives in the block load nothing yet. Its `seek` must follow."""
    global _about_to_seek
    _about_to_seek = loader
    try:
        yield
    finally:
        _about_to_seek = None


class WithWorkers(Seeking, dataloader._MultiProcessingDataLoaderIter):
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
        self.at_start = _expected.pop(self.loader) if _is_expected(self.loader) else None
        note_use(self)

    def _start_workers(self, saved: Saved) -> None:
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
        self._in_worker = InWorker(loader, saved["workers"], self._unfinished, checks=loader not in wholeness)
        wholeness.setdefault(loader, True)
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
        inputs = Inputs(self.loader, base.samplers_of(self.loader))
        before = inputs.get()
        self._is_held = True
        self._start_workers(place)
        self._is_held = False
        inputs.set(before)

    def may_draw(self) -> bool:
        return self.tape is None or self._indices().may_draw

    def _begin_as_expected(self) -> None:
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
            note_use(self)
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
        wholeness[self.loader] &= data.is_whole
        return number, data.batch

    def _before_batch(self) -> None:
        if self.tape and not self.tape.taken and _is_expected(self.loader):
            del _expected[self.loader]  # This pass had begun before the restore, so it is the first.

    def _after_batch(self) -> None:
        self._take_arrived(self._rcvd_idx)

    def _take_arrived(self, end: int) -> None:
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
        if not wholeness[self.loader] or len(self._replaced) < ahead or (ahead and self._unfinished):
            return None
        states: dict[int, Any] = dict(self._states)
        states |= dict(list(self._replaced)[::-1][:ahead])
        workers = {worker: carried.unpacked(state) for worker, state in states.items() if state is not None}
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
