"""Notes from any rank to rank 0, through the process group's store. Neither side waits for the other."""

from __future__ import annotations

import contextlib
import json
import threading

from resumer.training.coordination.group import Group


class Mailbox:
    """Any thread may use it. If the store has gone, so has the attempt, and notes are dropped."""

    def __init__(self, group: Group) -> None:
        self._store, self._taken, self._lock = group.store, 0, threading.Lock()

    def send(self, *words: str) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.set(f"notes/{self._store.add('notes', 1)}", json.dumps(words))

    def take(self) -> list[list[str]]:
        """On rank 0: the words of each note that is new."""
        notes = []
        with self._lock, contextlib.suppress(RuntimeError):
            while self._store.check([key := f"notes/{self._taken + 1}"]):
                notes.append(json.loads(self._store.get(key)))
                self._taken += 1
        return notes
