"""A supervisor's checkpoints in memory: it holds them between attempts, and writes them out when they are at risk."""

from __future__ import annotations

import threading

from resumer.checkpoint.commit import AttemptWorkspace
from resumer.checkpoint.memory.store import Store
from resumer.checkpoint.memory.write_out import write_out
from resumer.errors import ResumerError
from resumer.log import log
from resumer.rundir.layout import AttemptDir, RunDir


class Keeper:
    """Called on the supervisor's main thread, which must go on with its pulses while the files are written."""

    def __init__(self, folder: str, own_ranks: range) -> None:
        self._store, self._own_ranks = Store(folder), own_ranks
        self._thread: threading.Thread | None = None

    @property
    def step(self) -> int:
        """Of the newest that is committed, or 0."""
        return next((each.step for each in self._store.newest_first() if each.committed), 0)

    @property
    def writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def begin_writing(self, attempt: AttemptDir) -> None:
        self._thread = threading.Thread(
            target=self._write, args=[attempt, self._thread], name="resumer-write-out"
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _write(self, attempt: AttemptDir, earlier: threading.Thread | None) -> None:
        if earlier:
            earlier.join()
        workspace = AttemptWorkspace(RunDir(attempt.path.parent.parent), attempt.number)
        try:
            write_out(self._store.newest_first(), workspace, self._own_ranks)
        except (OSError, ResumerError) as error:
            log.warning(f"the checkpoint in memory could not be written to the run directory: {error}")
