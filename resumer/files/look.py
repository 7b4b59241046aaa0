"""Take back all that a look has done to the script's files, so that the run's set-up finds what the first one found.

A look does not know where the set-up ends, so it keeps a second journal of every change. The lead undoes those
before the next attempt. Caches go too: a set-up that finds one takes another branch, and may train differently. A
set-up that is interrupted is taken back in the same way.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import json
import os
import shutil
import weakref
from pathlib import Path
from typing import IO, Any

from resumer.files import calls, child_programs, history, open_files, rollback, view
from resumer.files.journal import Journal
from resumer.files.scratch import Use
from resumer.ipc import processes
from resumer.patches import tracker_calls
from resumer.patches.tracker_runs import note_mlflow_run
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir, token
from resumer.rundir.records import Progress


class LookView(view.View):
    """The view of a ported run that has never trained. Once a loop of resumer's begins, it is a plain view."""

    def __init__(self, run: RunDir, attempt: int, rank: int, *more: Any) -> None:
        super().__init__(run, attempt, rank, *more)
        self._attempt_folder = run.attempt(attempt)
        self._records = _records_of(self._attempt_folder)
        files.make_folder(self._records.path)
        self._all: Journal | None = Journal(self._records, attempt, self._journal_number(), os.getcwd())
        self._all.mark(0, {}, ())
        self._new_folders: set[str] = set()
        self._has_stepped = False
        self._leave_children = child_programs.install(self._outermost_new_folders, self._made_by_child)
        tracker_calls.hold_back()
        atexit.register(self._script_ended)

    def _journal_number(self) -> int:
        return self._rank

    def end_set_up(self) -> None:
        if self._all:
            self._keep_all()
            tracker_calls.release()
        super().end_set_up()

    def _script_ended(self) -> None:
        """Keep the files of a script that fails or ends by itself before a step, as plain Python would."""
        if self._all and not self._has_stepped and os.getpid() == self._process:
            self._keep_all()

    def _keep_all(self) -> None:
        self._all = None
        self._leave_children()
        with calls.below():
            shutil.rmtree(self._records.path, ignore_errors=True)

    def changing(self, path: str, use: Use) -> None:
        must_fail = use in (Use.CREATE, Use.FOLDER) and os.path.lexists(path)
        if (
            self._all
            and not (view.is_special(path) or must_fail or self._is_worker)
            and self._covers(path, use)
        ):
            if use is Use.FOLDER:
                self._new_folders.add(path)
            if use is not Use.DATABASE:
                self._all.changing(path, use, is_open=self.open_files.has(path))
            elif path not in self.open_files.databases:
                self._all.watch(path)
                self._all.watch(f"{path}-wal")
        super().changing(path, use)

    def changed(self, path: str) -> None:
        if self._all and not self.open_files.has(path):
            self._all.changed(path)
        super().changed(path)

    def opened(self, path: str | None, descriptor: int, file: IO[Any] | None = None) -> None:
        super().opened(path, descriptor, file)
        if self._all and file in self.open_files.objects and open_files.has_flag(descriptor, os.O_APPEND):
            self._follow_appends(file, self.open_files.paths[descriptor])

    def _follow_appends(self, file: Any, path: str) -> None:
        """Record each write to a log that stays open. The lines of other runs then show, and are not cut off."""
        raw = calls.raw_file(file)
        reference: Any = weakref.ref(raw)  # A cycle would keep the file open after its last use.

        def write(data: bytes) -> int:
            journal = self._all
            if not journal:
                return io.FileIO.write(reference(), data)
            with calls.below():
                journal.changing(path, Use.APPEND, is_open=True)
                count = io.FileIO.write(reference(), data)
                journal.changed(path)
            return count

        raw.write = write
        if self._all:
            self._all.changed(path)

    def _outermost_new_folders(self) -> list[str]:
        folders = self._new_folders.copy()
        return [folder for folder in folders if os.path.dirname(folder) not in folders]

    def _made_by_child(self, paths: list[str]) -> None:
        with calls.below():
            for path in paths:
                if self._all and not self._all.has(path) and self._covers(path, Use.WRITE):
                    self._all.appeared(path)
                    self._new_folders.update([path] if os.path.isdir(path) else [])

    def note_step(self) -> None:
        """Record what only the ranks know, since they may be killed from now on."""
        self._has_stepped = True
        with calls.below(), contextlib.suppress(OSError):
            if self._all:
                temporary = list(self.scope.temporary.paths().values())
                files.replace(self._records.path / f"{self._rank}.json", json.dumps(temporary))
                progress = Progress(world_size=processes.own_place().size)
                if self._rank == 0 and note_mlflow_run(progress):
                    self._attempt_folder.write_progress(progress)


class CandidateView(LookView):
    """The view of any Python process in a user's own script. One that ends by itself keeps its files."""

    def _journal_number(self) -> int:
        return int(token(), 16)  # Several processes have the same rank.

    def _script_ended(self) -> None:
        if self._all and os.getpid() == self._process:
            with calls.below():
                self._all.path.unlink(missing_ok=True)
            self._all = None
            tracker_calls.release()


def note_step() -> None:
    if isinstance(view.current, LookView):
        view.current.note_step()


def _records_of(attempt: AttemptDir) -> RunDir:
    return RunDir(attempt.path / "look")


def _list_of_changed(run: RunDir) -> Path:
    return history.folder_of(run) / "changed-by-look.json"


def changed_databases(run: RunDir) -> set[str]:
    """Return the databases that a look has changed. They could not be taken back."""
    listed = files.read_json(_list_of_changed(run)) if _list_of_changed(run).exists() else []
    return {path.removesuffix("-wal") for path in listed}


def undo(run: RunDir, attempt: AttemptDir, *, is_trial: bool) -> rollback.Outcome | None:
    """Undo what the attempt has written, if it was a look. Its ranks must be gone."""
    records = _records_of(attempt)
    launch = attempt.launch() if files.exists_now(records.path) else None
    if launch is None:
        return None
    outcome = None
    if not history.read(run, attempt.number + 1, launch.workdir).has_trained:
        if is_trial:  # Its writes have never been real.
            shutil.rmtree(history.folder_of(run) / "trial", ignore_errors=True)
        else:
            past = history.read(records, attempt.number + 1, launch.workdir)
            folders = {os.path.dirname(path) for path in past.stamps} - past.stamps.keys()
            of_container = tuple(f"{folder}/" for folder in folders if not os.path.isdir(folder))
            past.forget(lambda path: path.startswith(of_container))
            outcome = rollback.roll_back(records, attempt, past, history.BEGINNING)
            if outcome.changed_unseen:
                files.make_folder(history.folder_of(run))
                files.replace(_list_of_changed(run), json.dumps(outcome.changed_unseen))
            for notes in records.path.glob("*.json"):
                for temporary in files.read_json(notes):
                    shutil.rmtree(temporary, ignore_errors=True)
        for number, journal in history.journals(run):
            if number == attempt.number:
                journal.unlink()
    shutil.rmtree(records.path, ignore_errors=True)
    return outcome
