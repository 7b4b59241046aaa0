"""What a rank tells the outside: its log, its status page and, from rank 0, progress, events and metrics."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import queue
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
from resumer.training.records.metrics import Metrics

FLUSH_SECONDS = 1.0
MAX_NOTES = 20

_EVENTS = {Found.DIFFERS: "inexact", Found.CHANGED: "changes", **dict.fromkeys(findings.DOUBTS, "unrestored")}

_MAX_BACKLOG = 8


class Reporter:
    """Takes one rank's messages, findings and progress. Every rank has one.

    What another rank finds about exactness is passed on to rank 0, which records it. Checkpoints carry those
    findings on to later attempts. Any thread may warn, or report and collect findings.
    """

    def __init__(
        self, run: RunDir, attempt: AttemptDir, group: Group, page: RankStatus, progress: Progress
    ) -> None:
        self.attempt = attempt
        self.first = group.rank == 0
        self.page = page
        self.progress = progress
        self.metrics = Metrics(run.metrics)
        self.writer = RecordWriter(self._warn_not_recorded)
        self.live = False
        """False until a restore is complete. Before that the metrics on disk must not be touched."""
        self.proofs_needed = group.size
        """How many ranks have to match before the proof has."""
        self.ignored: set[str] = set()
        """The names under `ignore` in the job file, and those that the script gave to `run.ignore`."""
        self._rank = str(group.rank)
        self._compared_ranks: set[str] = set()
        self._has_resumed = False
        self._proved_before = progress.proved_resumes
        self._lock = threading.RLock()
        self._mailbox = Mailbox(group)
        self._written = threading.Event()
        self._written.set()
        self._flushed_at = 0.0
        self._flushed_step = self._step = page[Slot.STEP] = progress.step

    # Messages

    def tell(self, text: str, event: str | None = None, **details: object) -> None:
        """Log a message, and record an event if one is named. Only rank 0's call has any effect."""
        if self.first:
            log.info(text)
            if event:
                self.event(event, **details)

    def event(self, event: str, **details: object) -> None:
        if self.first:
            self.writer.submit(functools.partial(self.attempt.add_event, event, time=time.time(), **details))

    def warn(self, text: str) -> None:
        """Log and record a warning, unless it is among the recent ones."""
        text = secrets.hide(text, os.environ)
        with self._lock:
            if text not in self.progress.warnings:
                log.warning(text)
                self.progress.warnings = [*self.progress.warnings, text][-MAX_NOTES:]
                self.event("warning", text=text)

    # Findings

    def inexact(self, text: str) -> None:
        """Report evidence that the run differs from an uninterrupted one."""
        self.found(Found.DIFFERS, text)

    def unrestored(self, text: str) -> None:
        """Report that the run may differ from an uninterrupted one."""
        self.found(Found.UNRESTORED, text)

    def changed(self, text: str) -> None:
        """Report that the run's code, files or arguments are not those of the attempt before."""
        self.found(Found.CHANGED, text)

    def found(self, kind: Found, text: str = "", name: str = "") -> None:
        """Record a finding. The object called `name` gets only one, and none if the script ignores it."""
        finding = Finding(kind, secrets.hide(text, os.environ), name)
        with self._lock:
            earlier = self.progress.findings
            if finding in earlier or sum(other.kind == kind for other in earlier) >= MAX_NOTES:
                return
            if name and (scopes.covers(self.ignored, name) or any(other.name == name for other in earlier)):
                return
            self.progress.findings = [*earlier, finding]
        if not self.first:
            self._mailbox.send(kind, finding.text, name)
        if kind in _EVENTS:
            self.event(_EVENTS[kind], text=finding.text)
            if finding.text not in self.progress.warnings:
                verdict = "is no longer exact" if kind == Found.DIFFERS else "may not be exact"
                log.warning(f"this run {verdict}: {finding.text}")

    def ignore(self, names: Iterable[str]) -> None:
        """Take no more findings on these names, and take back those so far, an earlier attempt's too."""
        with self._lock:
            self.ignored.update(names)
            self.progress.findings = [
                finding for finding in self.progress.findings if not scopes.covers(self.ignored, finding.name)
            ]

    def collect(self) -> None:
        """Take in the other ranks' findings and proofs. Call this on rank 0, from any thread."""
        # A commit has to wait for notes that another thread has taken, and not yet recorded.
        with self._lock:
            for kind, text, name in self._mailbox.take():
                if kind == "proof":
                    self._count_proof(result=text, rank=name)
                else:
                    self.found(Found(kind), text, name)

    # Proofs

    def proved(self, step: int, *, matched: bool) -> None:
        """Report whether this rank got the same bits from a step that an earlier attempt had made too."""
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

    def resumed(self) -> None:
        """Count this attempt as a resume: it has ended its first step after a restore."""
        with self._lock:
            self.progress.resumes += 1
            self._has_resumed = True
            self.found(Found.RESUMED)
            self._count_proved_resumes()

    def _count_proof(self, result: str, rank: str) -> None:
        """Count each rank once, though it may make several recorded steps again."""
        with self._lock:
            self._compared_ranks.add(rank)
            if result == Proof.DIFFERED:
                self.progress.proof = Proof.DIFFERED
            elif len(self._compared_ranks) == self.proofs_needed and self.progress.proof is None:
                self.progress.proof = Proof.MATCHED
                self.found(Found.PROVED)
                self.tell("a step that was made before the interruption gave the same bits again")
            self._count_proved_resumes()

    def _count_proved_resumes(self) -> None:
        is_proved = self._has_resumed and self.progress.proof == Proof.MATCHED
        self.progress.proved_resumes = self._proved_before + int(is_proved)

    # Progress

    def looping(self, looping: bool, step: int) -> None:
        """Report that an outermost loop begins or ends."""
        self.page[Slot.LOOPING] = int(looping)
        self.progress.loop_entered = self.progress.loop_entered or time.time()
        self.stepped(step)
        self.flush(wait=not looping)

    def stepped(self, step: int) -> None:
        self._step = self.page[Slot.STEP] = step
        self.page.beat()

    def due(self) -> bool:
        """Return whether it is time for a `flush`."""
        return self.first and time.monotonic() - self._flushed_at >= FLUSH_SECONDS

    def flush(self, *, wait: bool = False) -> None:
        """Write progress and metrics. With `wait`, include values still on the device, and block until it is done."""
        if wait:
            self.writer.wait()
        if not self.first:
            return
        self.collect()
        progress = self.progress
        step = self._step
        now = time.monotonic()
        if self._flushed_at and step > self._flushed_step:
            pace = (now - self._flushed_at) / (step - self._flushed_step)
            progress.step_seconds = 0.7 * (progress.step_seconds or pace) + 0.3 * pace
        self._flushed_at = now
        self._flushed_step = progress.step = step
        progress.updated = time.time()
        if self.live:
            self.metrics.take_in(wait=wait)
            progress.values = dict(self.metrics.latest)
            progress.trend = list(self.metrics.trend)
        if wait or self._written.is_set():  # Otherwise the records wait in memory until the stall is over.
            self._written.clear()
            write_metrics = self.metrics.next_write() if self.live else None
            self.writer.submit(functools.partial(self._write, write_metrics, copy.copy(progress)))
        if wait:
            self.writer.wait()
            self.metrics.forget_written()

    def _write(self, write_metrics: Callable[[], None] | None, progress: Progress) -> None:
        try:
            if write_metrics:
                write_metrics()
            self.attempt.write_progress(progress)
        finally:
            self._written.set()

    def _warn_not_recorded(self, error: Exception) -> None:
        self.warn(
            f"progress cannot be recorded: {getattr(error, 'strerror', None) or error}. Training goes on."
        )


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
