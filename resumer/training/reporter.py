"""What a rank tells the outside: notes in its log and, from rank 0, progress, events and metrics."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from resumer.job import secrets
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Progress
from resumer.training.metrics import Metrics

FLUSH_SECONDS = 1.0
MAX_NOTES = 20


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # A full disk is no reason to stop training.
        print(f"resumer: {text}", file=sys.stderr, flush=True)


class Reporter:
    def __init__(self, run: RunDir, attempt: AttemptDir, rank: int, progress: Progress) -> None:
        self.attempt, self.first, self.progress = attempt, rank == 0, progress
        self.metrics = Metrics(run.metrics)
        self.live = False
        """False until a restore is complete. Before that the metrics on disk must not be touched."""
        self._flushed = (0.0, progress.step)

    def tell(self, text: str, event: str | None = None, **details: object) -> None:
        if self.first:
            say(text)
            if event:
                self.event(event, **details)

    def event(self, event: str, **details: object) -> None:
        if self.first:
            with contextlib.suppress(OSError):
                self.attempt.add_event(event, **details)

    def warn(self, text: str) -> None:
        text = secrets.hide(text, os.environ)
        if text not in self.progress.warnings:
            say(f"warning: {text}")
            self.progress.warnings = [*self.progress.warnings, text][-MAX_NOTES:]
            self.event("warning", text=text)

    def inexact(self, text: str) -> None:
        """The run has left the path of an uninterrupted one. Checkpoints carry this on."""
        text = secrets.hide(text, os.environ)
        if text not in self.progress.inexact:
            say(f"warning: this run is no longer exact: {text}")
            self.progress.inexact = [*self.progress.inexact, text][:MAX_NOTES]
            self.event("inexact", text=text)

    def due(self) -> bool:
        return self.first and time.monotonic() - self._flushed[0] >= FLUSH_SECONDS

    def flush(self, step: int, *, wait: bool = False) -> None:
        if not self.first:
            return
        progress, now = self.progress, time.monotonic()
        if self._flushed[0] and step > self._flushed[1]:
            pace = (now - self._flushed[0]) / (step - self._flushed[1])
            progress.step_seconds = 0.7 * (progress.step_seconds or pace) + 0.3 * pace
        self._flushed = (now, step)
        progress.step, progress.updated = step, time.time()
        try:
            if self.live:
                self.metrics.flush(wait=wait)
                progress.values, progress.trend = dict(self.metrics.latest), list(self.metrics.trend)
            self.attempt.write_progress(progress)
        except OSError as error:
            self.warn(f"progress cannot be recorded: {error.strerror}. Training goes on.")
