"""The state of runs. It takes a handful of small files per run, and one query per scheduler."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from resumer.errors import ResumerError
from resumer.rundir import evaluations, presence, states
from resumer.rundir.enums import QueueState, RunState
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Attempt, Identity, Progress, Saved, Submission
from resumer.rundir.states import Answer
from resumer.schedulers.base import Scheduler
from resumer.schedulers.local import Local
from resumer.schedulers.slurm.queue import Slurm

_LOOK_BACK = 25
"""How many attempts to search for the last one that got as far as `resumer.start`."""
_SILENT_SECONDS = 2 * presence.TOUCH_SECONDS


@dataclass(frozen=True)
class Status:
    """A run's records, and the state that follows from them."""

    run: RunDir
    identity: Identity
    submission: Submission | None
    last: Attempt | None
    state: RunState
    error: str | None
    waiting_for: str | None
    progress: Progress | None
    saved: Saved | None

    @property
    def active(self) -> bool:
        return self.state in states.ACTIVE

    @property
    def step(self) -> int:
        if self.last and self.last.end_step is not None:
            return self.last.end_step
        if self.progress:
            return self.progress.step
        return self.saved.step if self.saved else 0

    @property
    def exact(self) -> bool | None:
        """Whether the run is exact. None if that is not known, as without resumer in the script, or after a failure."""
        exact = self.progress.exact if self.progress else None
        if exact and self.state == RunState.FAILED:
            return None
        return exact

    @property
    def warnings(self) -> list[str]:
        advice = self.last.history.advice if self.last else None
        return [
            *(self.progress.warnings if self.progress else []),
            *filter(None, [advice, self.last.warning if self.last else None]),
            *(
                f"step {evaluation.step} was not evaluated: {evaluation.error}"
                for evaluation in itertools.islice(evaluations.newest_first(self.run), _LOOK_BACK)
                if evaluation.stage in (evaluations.Stage.FAILED, evaluations.Stage.DROPPED)
            ),
            *filter(None, [self.run.mirrored().error]),
        ]


def scheduler_of(submission: Submission) -> Scheduler:
    return Slurm() if submission.scheduler == "slurm" else Local()


class SparingSlurm(Slurm):
    """Slurm for a command that keeps watching. It goes by the run's own records where it can, and asks Slurm rarely."""

    def __init__(self, least_seconds: float) -> None:
        from resumer.job import layers  # YAML is slow to import.

        self._seconds = layers.seconds_between_queries(least_seconds)
        self._asked = -math.inf
        self._answers: dict[tuple[RunDir, str], Answer] = {}

    def ask(self, submissions: Sequence[tuple[RunDir, Submission]]) -> list[Answer]:
        in_doubt = [(run, submission) for run, submission in submissions if not _has_lead(run)]
        if in_doubt and time.monotonic() - self._asked >= self._seconds:
            self._asked = time.monotonic()
            keys = [(run, submission.ticket) for run, submission in in_doubt]
            self._answers = dict(zip(keys, super().ask(in_doubt), strict=True))
        unknown = Answer(QueueState.UNKNOWN)
        answers = {run: self._answers.get((run, submission.ticket), unknown) for run, submission in in_doubt}
        return [answers.get(run, Answer(QueueState.RUNNING)) for run, _ in submissions]


def _has_lead(run: RunDir) -> bool:
    """Return whether an attempt is under way, was not told to stop, and has shown life just now."""
    last = run.last_record()
    if last is None or last.ended is not None or last.scheduler_word:
        return False
    return time.time() - last.started < _SILENT_SECONDS or presence.was_touched(run, _SILENT_SECONDS)


def status_of(run: RunDir) -> Status:
    return statuses([run])[0]


def statuses(
    runs: Sequence[RunDir],
    skip: Callable[[RunDir, Exception], None] | None = None,
    slurm: Slurm | None = None,
) -> list[Status]:
    """Return each run's status. With `skip`, an unreadable run is passed to it and left out."""

    @contextlib.contextmanager
    def reading(run: RunDir) -> Iterator[None]:
        try:
            yield
        except (ResumerError, OSError) as error:
            if skip is None:
                raise
            skip(run, error)

    records = {}
    for run in runs:
        with reading(run):
            records[run] = (run.identity(), run.submission(), run.last_record())
    open_ = [(run, s) for run, (_, s, last) in records.items() if s and not states.settled(s, last)]
    answers: dict[RunDir, Answer] = {}
    for on_slurm in (True, False):
        if group := [(run, s) for run, s in open_ if (s.scheduler == "slurm") == on_slurm]:
            scheduler = slurm if slurm and on_slurm else scheduler_of(group[0][1])
            answers.update(zip((run for run, _ in group), scheduler.ask(group), strict=True))
    found = []
    for run, (identity, submission, last) in records.items():
        with reading(run):
            found.append(_status(run, identity, submission, last, answers.get(run)))
    return found


def _status(
    run: RunDir,
    identity: Identity,
    submission: Submission | None,
    last: Attempt | None,
    answer: Answer | None,
) -> Status:
    if (
        answer
        and answer.kind in (QueueState.ENDED, QueueState.CANCELLED)
        and (run.submission(), run.last_record()) != (submission, last)
    ):
        return status_of(run)  # It moved on between the reading and the asking.
    request = run.requested(submission.series) if submission and answer else None
    name, error = states.derive(submission, last, request, answer or Answer(QueueState.ENDED))
    waiting = (
        answer.detail
        if answer and answer.kind in (QueueState.QUEUED, QueueState.UNKNOWN) and name in states.ACTIVE
        else None
    )
    numbers = range(last.number, max(0, last.number - _LOOK_BACK), -1) if last else ()
    progress = next(filter(None, (run.attempt(number).progress() for number in numbers)), None)
    if progress and (
        done := next((evaluation for evaluation in evaluations.newest_first(run) if evaluation.values), None)
    ):
        progress = replace(progress, values=progress.values | done.values)
    return Status(run, identity, submission, last, name, error, waiting, progress, run.saved())


def attempts_of(run: RunDir, most: int | None = None) -> list[tuple[Attempt, Progress | None]]:
    folders = [run.attempt(number) for number in run.attempt_numbers()[-most if most else 0 :]]
    return [(record, folder.progress()) for folder in folders if (record := folder.record())]
