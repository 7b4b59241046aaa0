"""Find the run and keep the attempt's records on rank 0, when `resumer submit` did not start the script."""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from resumer.attempts.decide import NEVER_RESTORED, Ending, EndingKind
from resumer.attempts.log import AttemptLog, Rules
from resumer.errors import InputError, Refused, ResumerError, explained
from resumer.ipc.processes import STOP_SIGNALS
from resumer.ipc.status_page import Outcome, RankStatus, Slot
from resumer.log import log
from resumer.rundir import files, layout, presence, registry, states
from resumer.rundir.enums import Action, JobStatus, QueueState
from resumer.rundir.layout import RECORD_NAMES, AttemptDir, RunDir, token
from resumer.rundir.records import Identity, Settings, Submission
from resumer.training import launchers
from resumer.training.coordination.group import Group


def default_run_dir() -> Path:
    """Return the run directory of a script that has given none."""
    call = launchers.submitit_call()
    if call:
        return _run_of_call(call)
    script = Path(os.path.abspath(sys.argv[0] if sys.argv and os.path.isfile(sys.argv[0]) else "run"))
    plain = RunDir(script.parent / "runs" / script.stem)
    task = launchers.array_task()
    if task is None or (plain.exists() and _array_task_of(plain) == task):
        return plain.path
    return plain.path.with_name(f"{script.stem}-{task}")


def _run_of_call(call: launchers.Call) -> Path:
    """Return a submitit call's run. Submitted again, it goes on unless its run is complete, cancelled or active."""
    unfinished = []
    for path in glob.glob(call.others):
        run = RunDir(Path(path))
        with contextlib.suppress(ResumerError, OSError):
            submission = run.submission()
            if submission and submission.job_id and submission.job_id == launchers.slurm_job():
                return run.path
            last = run.last_record()
            ended = last is None or last.action in (Action.COMPLETE, Action.CANCEL)
            if run.identity().call == call.digest and run.saved() and not ended:
                _require_idle(run)
                unfinished.append(run)
    if unfinished and not RunDir(call.run_dir).exists():
        newest = max(unfinished, key=lambda run: run.identity().created)
        log.info(f"this call was submitted before, and goes on in {newest.path}")
        return newest.path
    return call.run_dir


def _array_task_of(run: RunDir) -> str | None:
    submission = run.submission()
    job_id = submission.job_id if submission and submission.launcher else None
    return run.identity().array_task or (job_id or "").partition("_")[2] or None


def _require_own_task(run: RunDir) -> None:
    task = launchers.array_task()
    owner = _array_task_of(run)
    if task and owner and task != owner:
        raise Refused(
            f"{run.path} is the run of array task {owner}, and this is task {task}.\n"
            "Leave run_dir out, or put SLURM_ARRAY_TASK_ID in it. A run needs no chain of tasks: it requeues itself."
        )


def prepare(run: RunDir, settings: Settings) -> Settings:
    """Make the run if need be. Return the settings, with the retention that its job file gave it, if any."""
    with presence.lock_for_start(run.path):
        if not run.exists():
            taken = [name for name in RECORD_NAMES if os.path.lexists(run.path / name)]
            if taken:
                raise InputError(
                    f"{run.path} is not a run directory, and holds a {taken[0]} that resumer would overwrite.\n"
                    "Nothing was changed. Give resumer.start a run_dir of its own."
                )
            call = launchers.submitit_call()
            run.create(run.path.name, array_task=launchers.array_task(), call=call.digest if call else None)
        _require_own_task(run)
        _require_idle(run)
    launch = run.last_launch()
    if launch is None:
        return settings
    job = launch.settings
    return replace(
        settings, keep=max(settings.keep, job.keep), keep_every=job.keep_every, keep_best=job.keep_best
    )


def require_shared(run: RunDir, identity: Identity, group: Group) -> None:
    """Refuse a run directory that some node does not see as rank 0 does. Collective."""
    deadline = time.monotonic() + files.CACHE_SECONDS
    while True:
        is_seen = run.exists() and run.identity().id == identity.id
        if is_seen or time.monotonic() >= deadline:
            break
        time.sleep(0.2)
    hosts = group.gather_any(None if is_seen else group.host)
    if hosts:
        raise Refused(
            f"{', '.join(sorted(set(hosts)))} cannot see the run directory {run.path} as rank 0 does. "
            "Every node must share it: set run_dir to a folder on a shared file system."
        )


def _require_idle(run: RunDir) -> None:
    """Refuse a run that another job or process is still at work on."""
    submission = run.submission()
    if submission is None or states.settled(submission, run.last_record()):
        return
    if submission.launcher and submission.job_id:
        ours = submission.job_id == launchers.slurm_job()
        busy = not ours and launchers.ask_slurm("other", run.path) in (QueueState.RUNNING, QueueState.QUEUED)
    elif submission.scheduler == "slurm":
        busy = not run.requested(submission.series)
    else:  # On another host it may well have been killed just now. If not, it loses the right to commit.
        here = submission.process is not None and submission.process.host == os.uname().nodename
        busy = here and presence.alive(run, submission.process)
    if busy:
        raise Refused(
            f"{run.path} is active. Stop it with `resumer pause`, or give this script another run_dir."
        )


def _submission(run: RunDir) -> Submission:
    submission = Submission(token(), layout.new_ticket(), "bare", time.time(), presence.of(os.getpid()), True)
    job_id = launchers.slurm_job()
    if job_id is None:
        return submission
    before = run.submission()
    if before and before.job_id == job_id and not states.settled(before, run.last_record()):
        return before  # The job was requeued.
    return replace(
        submission,
        scheduler="slurm",
        job_id=job_id,
        user=os.getuid(),
        launcher=launchers.launcher_name(),
        job_name=os.environ.get("SLURM_JOB_NAME", ""),
        cluster=os.environ.get("SLURM_CLUSTER_NAME"),
    )


def begin_attempt(run: RunDir, group: Group, page: RankStatus) -> tuple[AttemptDir, BareAttempt | None]:
    """Have rank 0 begin an attempt. Return its folder, and on rank 0 the keeper of its records. Collective."""
    records = None

    def begin() -> int:
        nonlocal records
        records = BareAttempt(run, group.size, page)
        return records.folder.number

    number = group.on_first(begin)
    return run.attempt(number), records


class BareAttempt:
    """The attempt that rank 0 records for itself, since there is no lead to do so."""

    def __init__(self, run: RunDir, processes: int, page: RankStatus) -> None:
        self.run = run
        self.page = page
        with presence.lock_for_start(run.path):
            _require_idle(run)
            submission = _submission(run)
            run.write_submission(submission)
            self.attempts = AttemptLog(run, submission, Rules(retries=0 if submission.job_id else None))
            if submission.job_id and self.attempts.last and self.attempts.last.ended is None:
                self.attempts.close_abandoned()
            self.folder = self.attempts.begin(
                processes=processes, cpus=processes, uses_resumer=True, job_id=submission.job_id
            )
        registry.add(run)
        presence.keep_showing(run)

    def poll(self) -> None:
        """Stop if the user has asked for that."""
        try:
            if self.run.requested(self.attempts.record.series, self.folder.number):
                self.page[Slot.STOP] = 1
        except OSError:
            return

    def close(self, *, stopped: bool, by_submitit: Callable[..., object] | None) -> None:
        """Record at exit how the attempt has ended, and requeue the job if it is to go on.

        An exit status other than 0 shows only later, in the attempt's `exit_statuses`.
        """
        if not self.folder.path.exists():
            return
        job_id = self.attempts.submission.job_id
        # Slurm signals all the job's processes, even for the requeue that one asks for. Children inherit this.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if job_id else ())
        ending = self._ending(stopped)
        series = self.attempts.record.series
        status = JobStatus.RUNNING
        if job_id and ending.kind in (EndingKind.STOPPED, EndingKind.CRASHED):
            with contextlib.suppress(ResumerError):
                status = JobStatus(launchers.ask_slurm("status", self.run.path))
        goes_on = self.attempts.close(ending, status, end_step=self.page[Slot.STEP]).action == Action.REQUEUE
        stopped_locally = stopped and not job_id and not self.run.requested(series)
        try:
            ask_submitit = by_submitit and (goes_on or stopped_locally) and status != JobStatus.REQUEUED
            is_requeued = ask_submitit and launchers.requeue_by_submitit(by_submitit)
            if goes_on and not is_requeued:
                launchers.ask_slurm("requeue", self.run.path)
        except ResumerError as error:
            log.error(str(error))
            self.attempts.note(action=Action.FAIL, error=str(error))

    def _ending(self, stopped: bool) -> Ending:
        """Tell from the status page and the last exception how the attempt has ended."""
        if stopped:
            return Ending(EndingKind.STOPPED)
        if self.page[Slot.OUTCOME] >= Outcome.DIVERGED:
            again = self.page[Slot.OUTCOME] == Outcome.DIVERGED_AGAIN or self.attempts.submission.job_id
            return Ending(EndingKind.DIVERGED_AGAIN if again else EndingKind.DIVERGED, self.page.error)
        raised = getattr(sys, "last_value", None)
        if raised is not None:
            error = explained(raised)
            text = (
                str(error) if isinstance(error, ResumerError) else "".join(traceback.format_exception(error))
            )
            return Ending(EndingKind.REFUSED if isinstance(error, Refused) else EndingKind.CRASHED, text)
        if self.page[Slot.RESTORING]:
            log.error(NEVER_RESTORED)
            return Ending(EndingKind.REFUSED, NEVER_RESTORED)
        return Ending(EndingKind.CRASHED, self.page.error) if self.page.error else Ending(EndingKind.FINISHED)
