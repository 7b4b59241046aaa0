"""Pause, cancel and preempt. Each is a record that the run's lead reads, so it works on any scheduler."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from resumer.control.status import SparingSlurm, Status, scheduler_of, statuses
from resumer.errors import ResumerError
from resumer.job.load import load_recorded
from resumer.mirror.sender import Sender
from resumer.rundir.enums import RunState, Wanted
from resumer.rundir.evaluations import FOLDER
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Mirrored, Request
from resumer.schedulers import evaluations

LONGEST_PAUSE_SECONDS = 10.0
SEEN_SECONDS = 2.0


def wait(
    runs: Sequence[RunDir], done: Callable[[Status], bool] = lambda status: not status.active
) -> list[Status]:
    """Wait until all runs are `done`.

    Slurm is asked less and less often, but a change in the records is seen at once.
    """
    pause = 0.1
    slurm = SparingSlurm(0)
    while True:
        records = [run.last_record() for run in runs]
        found = statuses(runs, slurm=slurm)
        if all(map(done, found)):
            return found
        on_slurm = any(status.submission and status.submission.scheduler == "slurm" for status in found)
        pause = min(1.5 * pause, LONGEST_PAUSE_SECONDS if on_slurm else 0.2)
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline and [run.last_record() for run in runs] == records:
            time.sleep(0.1 + len(runs) / 100)


def _signal_unless_seen(found: Sequence[Status], name: str) -> None:
    """Signal each lead that has not seen the request, whose absence its node may have cached. HUP means a pause."""
    deadline = time.monotonic() + SEEN_SECONDS
    for status in found:
        while status.state == RunState.RUNNING and status.last and status.submission:
            record = status.run.attempt(status.last.number).record()
            if not record or record.scheduler_word or record.ended or status.submission.scheduler != "slurm":
                break
            if time.monotonic() > deadline:
                scheduler_of(status.submission).signal(status.submission, name)
                break
            time.sleep(0.1)


def pause(runs: Sequence[RunDir]) -> list[Status]:
    withdrawn = []
    for status in statuses(runs):
        if status.active and status.submission:
            if status.run.requested(status.submission.series) != Wanted.CANCEL:
                status.run.ask(Request(status.submission.series, Wanted.PAUSE))
            if status.state == RunState.PENDING:
                scheduler_of(status.submission).withdraw(status.run, status.submission)
                withdrawn.append(status.run)
    _signal_unless_seen(statuses(runs), "HUP")
    paused = wait(runs)
    for run in withdrawn:
        _complete_mirror(run)
    return paused


def _complete_mirror(run: RunDir) -> None:
    """Send what the mirror lacks. A requeue does not wait for it, and a pending run has no lead to send it."""
    if run.mirrored() != Mirrored() and run.saved():
        job = load_recorded(run.job_file)
        if job.mirror:
            Sender(job, run).send()


def cancel(runs: Sequence[RunDir]) -> list[Status]:
    for status in statuses(runs):
        submission = status.submission
        if status.active and submission:
            status.run.ask(Request(submission.series, Wanted.CANCEL))
            scheduler_of(submission).withdraw(status.run, submission)
        elif status.state in (RunState.PAUSED, RunState.FAILED):
            scheduler = submission.scheduler if submission else "local"
            status.run.begin_empty_series(
                Wanted.CANCEL, scheduler, submission.job_file if submission else None
            )
    ended = wait(runs)
    for run in runs:
        evaluations.cancel(run)
    return ended


def wait_for_evaluations(status: Status) -> None:
    """Wait for the evaluations of a run that has ended. It has no lead, so start lost ones again from here."""
    if status.state not in (RunState.COMPLETED, RunState.FAILED) or not (status.run.path / FOLDER).exists():
        return
    on_slurm = status.submission is not None and status.submission.scheduler == "slurm"
    dispatcher = evaluations.Dispatcher(load_recorded(status.run.job_file), status.run, on_slurm=on_slurm)
    while dispatcher.dispatch() or dispatcher.is_mirroring():
        time.sleep(SEEN_SECONDS if on_slurm else 0.2)


def preempt(runs: Sequence[RunDir]) -> list[Status]:
    found = statuses(runs)
    attempts = {}
    for status in found:
        if status.state == RunState.RUNNING and status.last and not status.run.requested(status.last.series):
            status.run.ask(Request(status.last.series, Wanted.PREEMPT, status.last.number))
            attempts[status.run] = status.last.number
    if not attempts:
        raise ResumerError(f"{found[0].identity.name} is {found[0].state}, so there is nothing to preempt.")

    _signal_unless_seen([status for status in found if status.run in attempts], "USR2")

    def ended(status: Status) -> bool:
        record = status.run.attempt(attempts[status.run]).record()
        return not status.active or (record is not None and record.ended is not None)

    return wait(list(attempts), ended)
