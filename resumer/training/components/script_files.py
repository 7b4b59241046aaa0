"""Tie the view of the script's files to the run: to its loop, its saves and its restore."""

from __future__ import annotations

import contextlib
import functools
import sys

from resumer.checkpoint import check
from resumer.checkpoint.format.manifest import Manifest
from resumer.errors import Damaged
from resumer.exactness import trace
from resumer.files import calls, history, look, rollback, shelter, view
from resumer.files.scope import as_shown, some_of
from resumer.ipc.status_page import Slot
from resumer.rundir.enums import Action
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings
from resumer.training.base.component import Capture, SavedState
from resumer.training.base.observer import Observer
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter

WATCHED = ".watched files"


class ScriptFiles(Observer):
    """The `Component` for the script's files. A checkpoint holds only the number of its mark in the journals."""

    def __init__(
        self, run: RunDir, group: Group, reporter: Reporter, settings: Settings, resumed_from: Manifest | None
    ) -> None:
        assert view.current is not None
        self._view = view.current
        self._run = run
        self._group = group
        self._reporter = reporter
        self._settings = settings
        self._resumed_from = resumed_from
        plan = trace.plan_of_this_rank()
        self._is_replay = bool(plan and plan.replay)
        """A replay is shown the files as of its checkpoint, which a fork is not."""
        self._saves = 0
        self._is_restored = False
        self._view.scope.ignored = reporter.ignored
        self._view.on_stale_read = self._read_stale

    def loop_reached(self) -> None:
        """End the set-up, and put the files back as the checkpoint had them. Collective."""
        if self._view.phase is not view.Phase.SET_UP:
            return
        if self._view.journal:
            self._view.flush()
            self._group.maximum([0])  # No rank's set-up reads the old versions any more.
            self._view.stale = self._group.on_first(self._roll_back)
        self._view.end_set_up()
        if self._resumed_from is None:
            self._train()

    def restore(self, saved: SavedState) -> None:
        stamps = saved.get(WATCHED) if not self._view.past.has_trained else None  # as in a fork
        for path, stamp in (stamps or {}).items():
            if history.content_stamp_of(path) != stamp:
                self._name_changed(path, saved.manifest.step)
        self._train()

    def _name_changed(self, path: str, step: int) -> None:
        self._unrestored(path, f"is a database or a mapped file, and has changed since step {step}")

    def collect(self, capture: Capture) -> None:
        self._view.mark(self._saves + 1)
        capture.of_process.add(
            WATCHED, {path: history.content_stamp_of(path) for path in self._view.open_files.watched()}
        )
        journal = self._view.journal
        while journal and journal.failures:
            self._unrestored(
                journal.failures.pop(), "was changed when the run directory had no room to record that"
            )

    def saving(self, capture: Capture) -> None:
        self._saves += 1
        capture.notes.setdefault("audit", {})[history.MARK] = self._saves
        if self._view.journal:
            self._reporter.writer.submit(self._view.journal.sync)
        self._reporter.writer.submit(functools.partial(self._prune, self._saves))

    def _train(self) -> None:
        if self._is_restored:
            return
        self._is_restored = True
        for path in self._view.train():
            self._unrestored(path, "is a database or a mapped file, and code that ran again has used it")
        self._group.maximum([0])  # No rank writes before all have noted the lengths of their open files.

    def _roll_back(self) -> dict[str, str]:
        """Roll back on rank 0, and return the files that are not as of the checkpoint."""
        manifest = self._resumed_from
        mark = history.mark_of(manifest.attempt, manifest.audit) if manifest else history.BEGINNING
        step = manifest.step if manifest else 0
        for number in range(manifest.attempt, self._reporter.attempt.number) if manifest else ():
            record = self._run.attempt(number).record()
            if record and record.action == Action.COMPLETE and record.end_step == step:
                mark = number, sys.maxsize  # A run that is extended keeps the results that it had ended with.
        assert self._view.journal is not None
        self._view.past.forget(self._view.scope.is_ignored)
        self._reporter.page[Slot.WRITING] = 1  # A large file may have to be copied.
        with calls.below():
            shelter.release(self._run, self._reporter.attempt, self._view.past.workdir, self._reporter.tell)
            outcome = rollback.roll_back(self._run, self._reporter.attempt, self._view.past, mark)
        self._reporter.page[Slot.WRITING] = 0
        self._view.journal.take_over(self._view.past.entries)
        if outcome.displaced:
            self._reporter.tell(
                f"took back what the script had written since step {step}: {some_of(outcome.displaced)}. "
                f"The newer versions are in {outcome.folder}"
            )
        if outcome.left_alone:
            self._reporter.tell(
                f"not taken back to step {step}, since another has changed it or the old version was not kept: "
                f"{some_of(outcome.left_alone)}. What the script writes from that step on may be there twice."
            )
        for path in outcome.changed_unseen:
            self._name_changed(path, step)
        for path in () if manifest else look.changed_databases(self._run):
            if not self._view.scope.is_ignored(path):
                self._unrestored(path, "is a database, and the set-up has changed it twice, once in the look")
        return outcome.stale

    def _prune(self, save: int) -> None:
        """Remove the old versions that neither the newest checkpoints need, nor the saves that may be under way."""
        journal = self._view.journal
        with calls.below():
            if self._reporter.first and save == 1:
                self._view.remove_scratch()
            if not journal or not journal.has_versions:
                return
            recent = range(max(1, save - (2 if self._settings.memory else 1)), save + 1)
            marks = [(self._reporter.attempt.number, number) for number in recent]
            for folder in check.candidates(self._run.checkpoints)[: self._settings.keep]:
                with contextlib.suppress(Damaged, OSError):
                    manifest = folder.manifest()
                    marks.append(history.mark_of(manifest.attempt, manifest.audit))
            if self._resumed_from and save < len(recent) + 1:  # It may be in memory.
                marks.append(history.mark_of(self._resumed_from.attempt, self._resumed_from.audit))
            journal.prune(marks)

    def _read_stale(self, path: str) -> None:
        if self._resumed_from and not self._is_replay:
            self._unrestored(
                path, f"is read by the script, but is not as it was at step {self._resumed_from.step}"
            )

    def _unrestored(self, path: str, why: str) -> None:
        name = as_shown(path)
        if not self._view.scope.is_ignored(path):
            self._reporter.unrestored(
                f'{name} {why}. If training does not depend on it, add `ignore: ["{name}"]` to the job file.'
            )
