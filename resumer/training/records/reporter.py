"""What a rank tells the outside: its log, its status page and, from rank 0, progress, events and metrics."""

from __future__ import annotations

import copy
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable

from resumer.ipc.status_page import RankStatus, Slot
from resumer.job import secrets
from resumer.log import log
from resumer.rundir import findings
from resumer.rundir.enums import Proof
from resumer.rundir.findings import Finding, Found
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Progress
from resumer.snapshot import scopes
from resumer.training.coordination.group import Group
from resumer.training.coordination.mailbox import Mailbox
from resumer.training.records.metrics import Metrics
from resumer.training.records.record_writer import RecordWriter

FLUSH_SECONDS = 1.0
MAX_NOTES = 20

_EVENTS = {Found.DIFFERS: "inexact", Found.CHANGED: "changes", **dict.fromkeys(findings.DOUBTS, "unrestored")}


class Reporter:
    """Every rank has one. What another rank finds about exactness is passed on to rank 0, which records it.

    Any thread may warn, or report and collect findings.
    """

    def __init__(
        self, run: RunDir, attempt: AttemptDir, group: Group, page: RankStatus, progress: Progress
    ) -> None:
        self.attempt, self.first, self.page, self.progress = attempt, group.rank == 0, page, progress
        self.metrics, self.writer = Metrics(run.metrics), RecordWriter(self._not_recorded)
        self.live = False
        """False until a restore is complete. Before that the metrics on disk must not be touched."""
        self.proofs_needed = group.size
        """How many ranks have to match before the proof has."""
        self._rank = str(group.rank)
        self._compared: set[str] = set()
        self._has_resumed = False
        self._proved_before = progress.proved_resumes
        self._lock = threading.RLock()
        self.ignored: set[str] = set()
        """The names that the script gave to `run.ignore`."""
        self._mailbox, self._written = Mailbox(group), threading.Event()
        self._written.set()
        self._flushed = (0.0, progress.step)
        self._step = page[Slot.STEP] = progress.step

    def tell(self, text: str, event: str | None = None, **details: object) -> None:
        """Only rank 0's call has any effect."""
        if self.first:
            log.info(text)
            if event:
                self.event(event, **details)

    def event(self, event: str, **details: object) -> None:
        if self.first:
            self.writer.submit(functools.partial(self.attempt.add_event, event, time=time.time(), **details))

    def warn(self, text: str) -> None:
        text = secrets.hide(text, os.environ)
        with self._lock:
            if text not in self.progress.warnings:
                log.warning(text)
                self.progress.warnings = [*self.progress.warnings, text][-MAX_NOTES:]
                self.event("warning", text=text)

    def inexact(self, text: str) -> None:
        """There is evidence that the run differs from an uninterrupted one. Checkpoints carry this on."""
        self.found(Found.DIFFERS, text)

    def unrestored(self, text: str) -> None:
        """The run may differ from an uninterrupted one. Checkpoints carry this on."""
        self.found(Found.UNRESTORED, text)

    def changed(self, text: str) -> None:
        """The run's code, files or arguments are not those of the attempt before. Checkpoints carry this on."""
        self.found(Found.CHANGED, text)

    def proved(self, step: int, *, matched: bool) -> None:
        """This rank has made a step again that an earlier attempt had made."""
        if not matched:
            self.inexact(
                f"step {step} gave other weights or random state than before the interruption. "
                "`resumer verify` shows more."
            )
        result = Proof.MATCHED if matched else Proof.DIFFERED
        if self.first:
            self._count_proof(result, self._rank)
        else:
            self._mailbox.send("proof", result, self._rank)

    def _count_proof(self, result: str, rank: str) -> None:
        """Count each rank once, though it may make several recorded steps again."""
        with self._lock:
            self._compared.add(rank)
            if result == Proof.DIFFERED:
                self.progress.proof = Proof.DIFFERED
            elif len(self._compared) == self.proofs_needed and self.progress.proof is None:
                self.progress.proof = Proof.MATCHED
                self.found(Found.PROVED)
                self.tell("a step that was made before the interruption gave the same bits again")
            self._count_proved_resumes()

    def resumed(self) -> None:
        """Count this attempt as a resume: it has ended its first step after a restore."""
        with self._lock:
            self.progress.resumes += 1
            self._has_resumed = True
            self.found(Found.RESUMED)
            self._count_proved_resumes()

    def _count_proved_resumes(self) -> None:
        is_proved = self._has_resumed and self.progress.proof == Proof.MATCHED
        self.progress.proved_resumes = self._proved_before + is_proved

    def found(self, kind: Found, text: str = "", name: str = "") -> None:
        """Checkpoints carry it on. An object gets one finding, and none if the script ignores it."""
        finding = Finding(kind, secrets.hide(text, os.environ), name)
        with self._lock:
            known = self.progress.findings
            if finding in known or sum(each.kind == kind for each in known) >= MAX_NOTES:
                return
            if name and (scopes.covers(self.ignored, name) or any(each.name == name for each in known)):
                return
            self.progress.findings = [*known, finding]
        if not self.first:
            self._mailbox.send(kind, finding.text, name)
        if kind in _EVENTS:
            self.event(_EVENTS[kind], text=finding.text)
            if finding.text not in self.progress.warnings:
                verdict = "is no longer exact" if kind == Found.DIFFERS else "may not be exact"
                log.warning(f"this run {verdict}: {finding.text}")

    def ignore(self, names: Iterable[str]) -> None:
        """What an earlier attempt found under these names is taken back too."""
        with self._lock:
            self.ignored.update(names)
            known = self.progress.findings
            self.progress.findings = [each for each in known if not scopes.covers(self.ignored, each.name)]

    def collect(self) -> None:
        """On rank 0, from any thread: take in the other ranks' notes."""
        with (
            self._lock
        ):  # A commit has to wait for notes that another thread has taken, and not yet recorded.
            for kind, text, name in self._mailbox.take():
                if kind == "proof":
                    self._count_proof(text, name)
                else:
                    self.found(Found(kind), text, name)

    def looping(self, looping: bool, step: int) -> None:
        """An outermost loop begins or ends."""
        self.page[Slot.LOOPING] = int(looping)
        self.progress.loop_entered = self.progress.loop_entered or time.time()
        self.stepped(step)
        self.flush(wait=not looping)

    def stepped(self, step: int) -> None:
        self._step = self.page[Slot.STEP] = step
        self.page.beat()

    def due(self) -> bool:
        return self.first and time.monotonic() - self._flushed[0] >= FLUSH_SECONDS

    def flush(self, *, wait: bool = False) -> None:
        """Write progress and metrics. With `wait`, also values that are still on the device, and before it returns."""
        if wait:
            self.writer.wait()
        if not self.first:
            return
        self.collect()
        progress, step, now = self.progress, self._step, time.monotonic()
        if self._flushed[0] and step > self._flushed[1]:
            pace = (now - self._flushed[0]) / (step - self._flushed[1])
            progress.step_seconds = 0.7 * (progress.step_seconds or pace) + 0.3 * pace
        self._flushed = (now, step)
        progress.step, progress.updated = step, time.time()
        if self.live:
            self.metrics.take_in(wait=wait)
            progress.values, progress.trend = dict(self.metrics.latest), list(self.metrics.trend)
        if wait or self._written.is_set():  # Otherwise the records wait in memory until the stall is over.
            self._written.clear()
            lines = self.metrics.next_write() if self.live else None
            self.writer.submit(functools.partial(self._write, lines, copy.copy(progress)))
        if wait:
            self.writer.wait()
            self.metrics.forget_written()

    def _write(self, lines: Callable[[], None] | None, progress: Progress) -> None:
        try:
            if lines:
                lines()
            self.attempt.write_progress(progress)
        finally:
            self._written.set()

    def _not_recorded(self, error: Exception) -> None:
        self.warn(
            f"progress cannot be recorded: {getattr(error, 'strerror', None) or error}. Training goes on."
        )
