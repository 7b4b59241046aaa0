"""The state of runs. It takes a handful of small files per run, and one query per scheduler."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from resumer.errors import ResumerError
from resumer.rundir import evaluations, states
from resumer.rundir.enums import QueueState, RunState
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Attempt, Identity, Progress, Saved, Submission
from resumer.rundir.states import Answer
from resumer.schedulers.base import Scheduler
from resumer.schedulers.local import Local
from resumer.schedulers.slurm.queue import Slurm

_LOOK_BACK = 25
"""How many attempts to search for the last one that got as far as `resumer.start`."""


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
        return self.progress.step if self.progress else self.saved.step if self.saved else 0

    @property
    def exact(self) -> bool | None:
        """None if that is not known, as for a script that does not use resumer, or a run that has failed."""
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
                f"step {each.step} was not evaluated: {each.error}"
                for each in itertools.islice(evaluations.newest_first(self.run), _LOOK_BACK)
                if each.stage in (evaluations.Stage.FAILED, evaluations.Stage.DROPPED)
            ),
            *filter(None, [self.run.mirrored().error]),
        ]


def scheduler_of(submission: Submission) -> Scheduler:
    return Slurm() if submission.scheduler == "slurm" else Local()


def status_of(run: RunDir) -> Status:
    return statuses([run])[0]


def statuses(runs: Sequence[RunDir], skip: Callable[[RunDir, Exception], None] | None = None) -> list[Status]:
    """With `skip`, an unreadable run is passed to it and left out."""
    records = {}
    for run in runs:
        try:
            records[run] = (run.identity(), run.submission(), run.last_record())
        except (ResumerError, OSError) as error:
            if skip is None:
                raise
            skip(run, error)
    open_ = [(run, s) for run, (_, s, last) in records.items() if s and not states.settled(s, last)]
    answers: dict[RunDir, Answer] = {}
    for on_slurm in (True, False):
        if group := [(run, s) for run, s in open_ if (s.scheduler == "slurm") == on_slurm]:
            answers.update(zip((run for run, _ in group), scheduler_of(group[0][1]).ask(group), strict=True))
    found = []
    for run, (identity, submission, last) in records.items():
        try:
            found.append(_status(run, identity, submission, last, answers.get(run)))
        except (ResumerError, OSError) as error:
            if skip is None:
                raise
            skip(run, error)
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
    if progress and (done := next((each for each in evaluations.newest_first(run) if each.values), None)):
        progress = replace(progress, values=progress.values | done.values)
    return Status(run, identity, submission, last, name, error, waiting, progress, run.saved())


def attempts_of(run: RunDir, most: int | None = None) -> list[tuple[Attempt, Progress | None]]:
    folders = [run.attempt(number) for number in run.attempt_numbers()[-most if most else 0 :]]
    return [(record, folder.progress()) for folder in folders if (record := folder.record())]
