"""Take back all that a look has done to the script's files, so that the run's set-up finds what the first one found.

A look does not know where the set-up ends, so it keeps a second journal of every change. The lead undoes those
before the next attempt. Only caches stay: the files that were written in an `if` which had not found one of them.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from resumer.cpython import frames, statements
from resumer.files import calls, history, rollback, trackers, view
from resumer.files.journal import Journal
from resumer.files.scratch import Use
from resumer.patches import after_import
from resumer.patches.trackers import note_mlflow_run
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Progress

_MOST_MISSES = 100_000


@dataclass(frozen=True, slots=True)
class _Event:
    """The script has looked for a path in vain, or has changed it."""

    path: str
    lines: tuple[tuple[CodeType, int], ...]
    generators: int
    """A digest of the global generators' states."""


class LookView(view.View):
    """The view of an attempt that may turn out to be a look. Once a loop of resumer's begins, it is a plain view."""

    def __init__(self, run: RunDir, attempt: int, rank: int, *more: Any) -> None:
        super().__init__(run, attempt, rank, *more)
        self._attempt_folder = run.attempt(attempt)
        self._records = _records_of(self._attempt_folder)
        self._records.path.mkdir(exist_ok=True)
        self._all: Journal | None = Journal(self._records, attempt, rank, os.getcwd())
        self._all.mark(0, {}, ())
        self._writes: list[_Event] = []
        self._misses: dict[str, tuple[int, _Event]] = {}
        """For each path: how many writes there had been when it was first missed."""
        self._made: set[str] = set()
        self._stacks: dict[Any, Any] = {}
        self._generators: list[Callable[[], object]] = [random.getstate]
        after_import.install("numpy.random", self._follow_numpy)
        after_import.install("torch", self._follow_torch)
        trackers.hold_back()

    def replay(self) -> None:
        if self._all:
            self._all = None
            self._writes = []
            with calls.below():
                shutil.rmtree(self._records.path, ignore_errors=True)
            trackers.release()
        super().replay()

    def missed(self, given: object) -> bool:
        if self._all and isinstance(given, (str, os.PathLike)) and len(self._misses) < _MOST_MISSES:
            path = self.resolve(os.path.abspath(given))
            self._misses.setdefault(path, (len(self._writes), self._event(path)))
        return super().missed(given)

    def changing(self, path: str, use: Use) -> None:
        is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
        must_fail = use in (Use.CREATE, Use.FOLDER) and os.path.lexists(path)
        is_left_out = is_special or must_fail or use is Use.DATABASE or self._is_worker
        if self._all and not is_left_out and self._covers(path, use):
            if not os.path.lexists(path):
                self._made.add(path)
            self._writes.append(self._event(path))
            self._all.changing(path, use, is_open=path in self._open.values())
        super().changing(path, use)

    def changed(self, path: str) -> None:
        if self._all and path not in self._open.values():
            self._all.changed(path)
        super().changed(path)

    def _event(self, path: str) -> _Event:
        lines = tuple((frame.f_code, frame.f_lineno) for frame in frames.stack())
        states = tuple(read() for read in self._generators)
        return _Event(path, self._stacks.setdefault(lines, lines), hash(states))

    def _follow_numpy(self, module: Any) -> None:
        self._generators.append(lambda: pickle.dumps(module.get_state()))

    def _follow_torch(self, module: Any) -> None:
        self._generators.append(lambda: bytes(module.default_generator.get_state().tolist()))

    def note_caches(self) -> None:
        """Record what is to stay. Call it at a step: until all ranks have, the attempt has only been a set-up."""
        if not self._all:
            return
        with calls.below():
            notes = {"caches": sorted(self._caches()), "temporary": [*self.scope.temporary.paths().values()]}
            with contextlib.suppress(OSError):
                files.replace(self._records.path / f"{self._rank}.json", json.dumps(notes))
                progress = Progress(world_size=int(os.environ["WORLD_SIZE"]))
                if self._rank == 0 and note_mlflow_run(progress):
                    self._attempt_folder.write_progress(progress)

    def _caches(self) -> set[str]:
        """Return the files that a second set-up would skip making, and lose nothing by that."""
        now = self._event("")
        blocks = []
        for path in self._made & self._misses.keys():
            start, miss = self._misses[path]
            for code, line in miss.lines:
                guarded = statements.guarded_by(code, line)
                if guarded and not _is_in(now, code, guarded):
                    blocks.append(self._written_in(code, guarded, start, miss))
        blocks = [block for block in blocks if block.isdisjoint(self._open.values())]
        others = {write.path for write in self._writes if not os.path.isdir(write.path)}.difference(*blocks)
        # A folder that is made for the run's outputs has to go, with all that is in it.
        of_outputs = {str(folder) for path in others for folder in Path(path).parents} & self._made
        starts = tuple(f"{folder}/" for folder in of_outputs)
        kept = [block for block in blocks if not any(path.startswith(starts) for path in block)]
        return {path for block in kept for path in block if not os.path.isdir(path)}

    def _written_in(self, code: CodeType, lines: range, start: int, miss: _Event) -> set[str]:
        """Return what the lines wrote after the miss. It is nothing if skipping them would change random numbers."""
        paths = set()
        for number in range(start, len(self._writes)):
            write = self._writes[number]
            if not _is_in(write, code, lines):
                break
            if write.generators != miss.generators:
                return set()
            paths.add(write.path)
        return paths if miss.path in paths else set()


def _is_in(event: _Event, code: CodeType, lines: range) -> bool:
    return any(running is code and line in lines for running, line in event.lines)


def note_caches() -> None:
    if isinstance(view.current, LookView):
        view.current.note_caches()


def _records_of(attempt: AttemptDir) -> RunDir:
    return RunDir(attempt.path / "look")


def undo(run: RunDir, attempt: AttemptDir, *, is_trial: bool) -> rollback.Outcome | None:
    """Undo what the attempt has written, if it was a look that got as far as a step. Its ranks must be gone."""
    records = _records_of(attempt)
    launch = attempt.launch() if records.path.exists() else None
    if launch is None:
        return None
    outcome = None
    notes = [files.read_json(path) for path in records.path.glob("*.json")]
    has_trained = history.read(run, attempt.number + 1, launch.workdir).has_trained
    if len(notes) == launch.nodes * launch.procs_per_node and not has_trained:
        if is_trial:  # Its writes have never been real.
            shutil.rmtree(history.folder_of(run) / "trial", ignore_errors=True)
        else:
            past = history.read(records, attempt.number + 1, launch.workdir)
            caches = {path for note in notes for path in note["caches"]}
            folders = {os.path.dirname(path) for path in past.stamps} - past.stamps.keys()
            unseen = tuple(
                f"{folder}/" for folder in folders if not os.path.isdir(folder)
            )  # as in a container
            past.forget(lambda path: path in caches or path.startswith(unseen))
            outcome = rollback.roll_back(records, attempt, past, history.BEGINNING)
            for path in (path for note in notes for path in note["temporary"]):
                shutil.rmtree(path, ignore_errors=True)
        for number, journal in history.journals(run):
            if number == attempt.number:
                journal.unlink()
    shutil.rmtree(records.path, ignore_errors=True)
    return outcome
