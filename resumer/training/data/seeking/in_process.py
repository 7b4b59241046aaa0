"""Seek in a loader that has no workers."""

from __future__ import annotations

import collections
from typing import Any

from torch.utils.data import dataloader

from resumer.training.data.inputs import Saved
from resumer.training.data.seeking.carried import Carried
from resumer.training.data.seeking.iterator import (
    MOST_AHEAD,
    Seeking,
    Tape,
    can_seek,
    wholeness,
)


class InProcess(Seeking, dataloader._SingleProcessDataLoaderIter):
    """The checkpoint has the dataset and the generators, unless a wrapper reads ahead or the dataset is not saved."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.tape = Tape(loader) if can_seek(loader) else None
        self._carried: Carried | None = None
        self._before: collections.deque[Saved] = collections.deque(maxlen=MOST_AHEAD)
        """The state ahead of each of the last batches."""
        self._to_set: list[Saved] = []
        super().__init__(loader)

    def carry(self) -> None:
        if self._carried is None:
            self._carried = Carried(self._dataset, self._collate_fn, checks=self.loader not in wholeness)
            wholeness.setdefault(self.loader, True)

    def _before_batch(self) -> None:
        if self._carried and self._to_set:
            self._carried.set(self._to_set.pop(0))
        if self._carried:
            self._state = self._carried.get()

    def _after_batch(self) -> None:
        if self._carried:
            self._before.append(self._state)
            self._carried.loaded()
            wholeness[self.loader] &= self._carried.is_whole

    def _loading_at(self, taken: int) -> Saved | None:
        assert self.tape is not None
        ahead = self.tape.taken - taken
        if self._carried is None:
            return None if ahead else {}
        if len(self._before) < ahead or not wholeness[self.loader]:
            return None
        states = list(self._before)[-ahead:] if ahead else [self._carried.get(with_global=False)]
        return {"states": states, "is_unchecked": not self._before}

    def _start_loading(self, place: Saved) -> None:
        self._to_set = list(place.get("states", ()))
        if self._to_set:
            self.carry()
