"""The two ways in which a report travels without making a step wait: to rank 0, and to the file system."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections.abc import Callable

from resumer.training.coordination.group import Group

_MAX_BACKLOG = 8


class Mailbox:
    """Carries notes from any rank to rank 0, through the process group's store. Neither side waits for the other.

    Any thread may use it. If the store has gone, so has the attempt, and notes are dropped.
    """

    def __init__(self, group: Group) -> None:
        self._store = group.store
        self._next_number = 1
        self._lock = threading.Lock()

    def send(self, *words: str) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.set(f"notes/{self._store.add('notes', 1)}", json.dumps(words))

    def take(self) -> list[list[str]]:
        """Return the words of each note that is new. Only rank 0 calls this."""
        notes = []
        with self._lock, contextlib.suppress(RuntimeError):
            while self._store.check([f"notes/{self._next_number}"]):
                notes.append(json.loads(self._store.get(f"notes/{self._next_number}")))
                self._next_number += 1
        return notes


class RecordWriter:
    """A thread that writes a rank's small records, in the order given. Any thread may give it work."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._work: queue.Queue[Callable[[], object]] = queue.Queue()
        self._on_error = on_error
        threading.Thread(target=self._run, name="resumer-records", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._work.unfinished_tasks)

    def submit(self, work: Callable[[], object]) -> None:
        self._work.put(work)

    def offer(self, work: Callable[[], object]) -> None:
        """Submit the work unless there is a backlog, so that work that recurs does not pile up behind a stall."""
        if self._work.qsize() < _MAX_BACKLOG:
            self._work.put(work)

    def wait(self) -> None:
        self._work.join()

    def _run(self) -> None:
        while True:
            try:
                self._work.get()()
            except Exception as error:
                self._on_error(error)
            finally:
                self._work.task_done()
