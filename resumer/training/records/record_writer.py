"""A thread for a rank's small records, so that no step waits for the shared file system."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable


class RecordWriter:
    """Does its work in the order given. Any thread may give it some."""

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
        """For work that is given again and again: it does not pile up behind a stall."""
        if self._work.qsize() < 8:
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
