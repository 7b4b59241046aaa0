"""A supervisor's checkpoints in memory: it holds them between attempts, and writes them out when they are at risk."""

from __future__ import annotations

import threading

from resumer.checkpoint.memory.holder import Holder
from resumer.checkpoint.memory.write_out import write_out
from resumer.checkpoint.stores.directory import DirectoryStore
from resumer.errors import ResumerError
from resumer.log import log
from resumer.rundir.layout import AttemptDir, RunDir


class Keeper:
    """Called on the supervisor's main thread, which must go on with its pulses while the files are written."""

    def __init__(self, folder: str, own_ranks: range) -> None:
        self._holder, self._own_ranks = Holder(folder), own_ranks
        self._thread: threading.Thread | None = None

    @property
    def step(self) -> int:
        """Of the newest that is committed, or 0."""
        return next((each.step for each in self._holder.newest_first() if each.committed), 0)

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
        workspace = DirectoryStore(RunDir(attempt.path.parent.parent), attempt.number)
        try:
            write_out(self._holder.newest_first(), workspace, self._own_ranks)
        except (OSError, ResumerError) as error:
            log.warning(f"the checkpoint in memory could not be written to the run directory: {error}")
