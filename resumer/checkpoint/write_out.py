"""Turn what the nodes hold in memory into an ordinary checkpoint.

Any node may be gone, the lead's too, so nobody is in charge. Each adds the files that it has to one draft, and
whichever then finds the draft whole commits it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Container, Sequence
from pathlib import Path

from resumer.checkpoint.directory_store import DirectoryStore, DiskDraft
from resumer.checkpoint.format.manifest import FileEntry, Manifest
from resumer.checkpoint.memory_store import Generation, Holder
from resumer.errors import Damaged, ResumerError
from resumer.log import log
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir
from resumer.rundir.records import Saved

PATIENCE_SECONDS = 10.0
"""After this long with no node writing, a draft that lacks a file is given up for the generation before."""

_PREFIX = "memory-"


def write_out(
    generations: Sequence[Generation], workspace: DirectoryStore, own_ranks: Container[int]
) -> None:
    """Commit the first of the generations that is whole, unless the run directory has as new a checkpoint."""
    for generation in generations:
        if _is_on_disk(generation, workspace):
            return
        began = time.monotonic()
        draft = DiskDraft(workspace, workspace.path / f"{_PREFIX}{generation.name}")
        files.make_folder(draft.path)
        workspace.require_current()
        try:
            for entry in sorted(generation.entries.values(), key=lambda entry: entry.rank not in own_ranks):
                if entry.name not in os.listdir(draft.path):
                    _copy(generation, entry, draft)
            if generation.committed:
                _commit(generation, generation.manifest(), draft, workspace, began)
        except Damaged as problem:
            log.warning(f"step {generation.step} in memory is damaged: {problem}")
        except FileNotFoundError:  # Another node has committed the draft.
            workspace.require_current()


def tidy(workspace: DirectoryStore) -> None:
    """Remove the drafts that are left, once all nodes are done."""
    for name in files.folders(workspace.path):
        if name.startswith(_PREFIX):
            shutil.rmtree(workspace.path / name, ignore_errors=True)
    workspace.leave()


def _is_on_disk(generation: Generation, workspace: DirectoryStore) -> bool:
    return any(folder.step >= generation.step for folder in workspace.list())


def _copy(generation: Generation, entry: FileEntry, draft: DiskDraft) -> None:
    try:
        draft.add(generation, [entry])
    except Damaged as problem:  # The other copy may be whole.
        log.warning(f"step {generation.step} in memory is damaged: {problem}")


def _commit(
    generation: Generation, manifest: Manifest, draft: DiskDraft, workspace: DirectoryStore, began: float
) -> None:
    """Wait until some node has committed the draft, or none is going to. If it is whole first here, commit it."""
    names = {entry.name for entry in manifest.files}
    seen = None
    since = time.monotonic()
    while not _is_on_disk(generation, workspace) and time.monotonic() - since < PATIENCE_SECONDS:
        there = os.listdir(draft.path)
        if names <= set(there) and _claim(draft.path):
            draft.commit(manifest)
            last = workspace.run.saved()
            if last is None or last.step < manifest.step:
                seconds = time.monotonic() - began
                workspace.run.write_saved(
                    Saved(manifest.step, time.time(), workspace.attempt, seconds, manifest.size)
                )
            log.info(f"step {manifest.step} was written from the nodes' memory to the run directory")
            return
        now = sorted(there), _bytes_under_way(draft)
        if now != seen:
            seen = now
            since = time.monotonic()
        time.sleep(0.05)


def _claim(draft: Path) -> bool:
    with contextlib.suppress(FileExistsError):
        draft.with_name(f"{draft.name}-claimed").mkdir()
        return True
    return False


def _bytes_under_way(draft: DiskDraft) -> int:
    with contextlib.suppress(OSError):
        return sum(part.stat().st_size for part in draft.parts.glob("*/*"))
    return 0


class MemoryKeeper:
    """Holds a node's checkpoints, and writes them out on a thread: the supervisor must go on with its pulses."""

    def __init__(self, folder: str, own_ranks: range) -> None:
        self._holder = Holder(folder)
        self._own_ranks = own_ranks
        self._thread: threading.Thread | None = None

    @property
    def step(self) -> int:
        """The step of the newest generation that is committed, or 0."""
        return next(
            (generation.step for generation in self._holder.newest_first() if generation.committed), 0
        )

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
        workspace = DirectoryStore(attempt.run, attempt.number)
        try:
            write_out(self._holder.newest_first(), workspace, self._own_ranks)
        except (OSError, ResumerError) as error:
            log.warning(f"the checkpoint in memory could not be written to the run directory: {error}")
