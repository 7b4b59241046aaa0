"""The lead: one per scheduler job. It starts attempts, records how each ends, and acts on the decision.

Under Slurm it is the batch process, so it also gets the signals that go to the batch shell alone.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import replace
from typing import cast

from resumer.errors import ResumerError
from resumer.ipc.processes import STOP_SIGNALS
from resumer.ipc.signals import SignalQueue
from resumer.job import secrets
from resumer.job.load import load_recorded
from resumer.job.spec import Job
from resumer.rundir import presence, records
from resumer.rundir.layout import RunDir
from resumer.rundir.records import FINAL_STATES, History, Request, Submission
from resumer.schedulers.base import Allocation, JobStatus
from resumer.schedulers.local import LocalAllocation
from resumer.schedulers.slurm.allocation import SlurmAllocation
from resumer.schedulers.slurm.queue import LEAD_STARTS
from resumer.supervisor import launch_plan
from resumer.supervisor.attempt import Attempt
from resumer.supervisor.decide import Facts, decide
from resumer.supervisor.diagnose import Ending
from resumer.supervisor.notify import notify

REQUEST_POLL_SECONDS = 0.25


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"resumer: {time.strftime('%F %T')} {text}", flush=True)


def main(ticket: str, run: RunDir) -> int:
    signal_queue = SignalQueue([*STOP_SIGNALS, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
    print(LEAD_STARTS, flush=True)
    submission = _confirmed(run, ticket)
    if submission is None:
        say("the run has been submitted again since, so this job ends")
        return 0
    job = load_recorded(run.job_file)
    allocation: Allocation
    if submission.scheduler == "slurm":
        allocation = SlurmAllocation(job, run)
        if submission.job_id not in (None, allocation.job_id):
            say(f"the run belongs to job {submission.job_id}, so this job ends")
            return 0
    else:
        allocation = LocalAllocation(job)
        presence.keep_showing(run)
    return Lead(job, run, submission, allocation, signal_queue).run()


def _confirmed(run: RunDir, ticket: str) -> Submission | None:
    """The submission, once the command has added the job's id to it. A job can start before that."""
    deadline = time.monotonic() + 10
    while (submission := run.submission()) and submission.ticket == ticket:
        if submission.scheduler != "slurm" or submission.job_id or time.monotonic() > deadline:
            return submission
        time.sleep(0.1)
    return None


class Lead:
    def __init__(
        self, job: Job, run: RunDir, submission: Submission, allocation: Allocation, signal_queue: SignalQueue
    ) -> None:
        self.job, self.dir, self.submission, self.allocation, self.signal_queue = (
            job,
            run,
            submission,
            allocation,
            signal_queue,
        )
        self.status: JobStatus = "running"
        self.next_request_poll = 0.0

    def run(self) -> int:
        last = self.dir.last_record()
        if last and last.ended is None:
            last = self.close_abandoned(last)
        ours = last if last and last.series == self.submission.series else None
        if (ours and ours.action in FINAL_STATES) or self.dir.requested(self.submission.series):
            say("the run is complete, paused or cancelled, so this job ends")
            return 0
        while True:
            last = self.attempt(last)
            notify(self.job, self.dir, last)
            if last.action in FINAL_STATES:
                return int(last.action == "fail")
            if not self.current():
                return 0
            if last.action == "requeue" and not self.requeue(last):
                return 0

    def current(self) -> bool:
        submission = self.dir.submission()
        return submission is not None and submission.ticket == self.submission.ticket

    def attempt(self, last: records.Attempt | None) -> records.Attempt:
        job, folder = self.job, self.dir.new_attempt()
        ours = last if last and last.series == self.submission.series else None
        self.status = "running"
        self.allocation.status()  # It learns the job's partition and end.
        processes = self.allocation.nodes * job.procs_per_node
        self.record = records.Attempt(
            number=folder.number,
            series=self.submission.series,
            queued=ours.ended if ours and ours.ended else self.submission.time,
            started=time.time(),
            processes=processes,
            job_id=self.allocation.job_id,
            gpus=self.allocation.nodes * (job.gpus_per_node or 0),
            cpus=processes * job.cpus_per_proc,
            uses_resumer=last.uses_resumer if last else None,
            history=ours.history if ours else History(),
            earlier_seconds=last.earlier_seconds + (last.ended or last.started) - last.started
            if last
            else 0.0,
            earlier_losses=last.earlier_losses + self.lost_work(last) if last else 0,
        )
        folder.write_record(self.record)
        plan = launch_plan.plan(job, self.dir, self.record, self.allocation)
        folder.write_launch(plan)
        say(f"attempt {folder.number} starts {processes} ranks on {self.allocation.nodes} nodes")

        attempt = Attempt(job, self.dir, folder, self.allocation, plan.nonce)
        ending = attempt.watch(self.signal_queue.fileno(), lambda: self.attend(attempt))
        if ending.kind != "finished":
            self.ask_scheduler()
        armed = [report.step for report in attempt.reports if report.armed]
        # A script that was left to run, and never called `resumer.start`, keeps its own checkpoints.
        uses = True if armed or attempt.any_rank("armed") else self.record.uses_resumer
        if uses is None and ending.kind == "finished":
            uses = False
        record = replace(self.record, uses_resumer=uses, end_step=min(armed, default=None))
        return self.close(record, ending, self.status, time.time())

    def attend(self, attempt: Attempt) -> None:
        """Everything that can reach an attempt from outside: signals, requests and the clock."""
        was_stopping = attempt.stopping and self.record.scheduler_word is not None
        numbers = self.signal_queue.take()
        for number in numbers:
            if number not in STOP_SIGNALS and not self.dir.requested(self.submission.series):
                self.dir.ask(Request(self.submission.series, "pause"))  # The terminal has gone.
            attempt.stop(number if number in STOP_SIGNALS else None)
            if number == signal.SIGQUIT:
                attempt.cancel(after=0)
        if time.monotonic() >= self.next_request_poll:
            self.next_request_poll = time.monotonic() + REQUEST_POLL_SECONDS
            with contextlib.suppress(OSError):
                if request := self.dir.requested(self.submission.series, self.record.number):
                    attempt.cancel() if request == "cancel" else attempt.stop()
        if not attempt.stopping and self.allocation.due():
            attempt.stop()
        if attempt.names and not self.record.nodes:
            self.note(nodes=attempt.names)
        if attempt.any_rank("armed") and not self.record.uses_resumer:
            self.note(uses_resumer=True)
        if signal.SIGTERM in numbers or (attempt.stopping and not was_stopping):
            self.ask_scheduler()
            self.note(scheduler_word=self.status)
            if self.status == "cancelled":
                attempt.cancel()
            if signal.SIGTERM in numbers and self.status not in ("running", "near_limit"):
                attempt.job_is_ending = True
                self.requeue_before_kill()

    def requeue_before_kill(self) -> None:
        """Slurm is ending the job, and its KILL may come before the ranks have saved."""
        if self.status in ("time_limit", "preempted", "node_failure") and not self.dir.requested(
            self.submission.series
        ):
            with contextlib.suppress(ResumerError):
                self.allocation.requeue(self.record.history.excluded)

    def ask_scheduler(self) -> None:
        """The first cause stands, though a requeue hides it. Only a cancel overrules it."""
        status = self.allocation.status()
        if status == "cancelled" or self.status in ("running", "unknown"):
            self.status = status
        elif self.status == "near_limit" and status != "unknown":
            self.status = "time_limit" if status == "requeued" else status

    def note(self, **changes: object) -> None:
        self.record = replace(self.record, **changes)  # type: ignore[arg-type]
        with contextlib.suppress(OSError):
            self.dir.attempt(self.record.number).write_record(self.record)

    def close(
        self, record: records.Attempt, ending: Ending, status: JobStatus, ended: float
    ) -> records.Attempt:
        folder, saved = self.dir.attempt(record.number), self.dir.saved()
        progress = folder.progress()
        spare = ending.node and self.allocation.can_spare([*record.history.excluded, ending.node])
        facts = Facts(
            ranks=ending.kind,
            status=status,
            request=self.dir.requested(record.series, record.number),
            progressed=bool(saved and saved.attempt == record.number) if record.uses_resumer else None,
            suspect=ending.node if spare else None,
        )
        decision = decide(facts, record.history, self.job.retries)
        failed = decision.reason in ("crashed", "hung", "refused", "node_failure")
        error = "\n".join(filter(None, [ending.error if failed else None, decision.why]))
        record = replace(
            record,
            ended=ended,
            end_step=progress.step if record.end_step is None and progress else record.end_step,
            reason=decision.reason,
            action=decision.action,
            error=secrets.hide(error, os.environ) or None,
            failed_node=ending.node if failed else None,
            failed_rank=ending.rank if failed else None,
            scheduler_word=status,
            history=decision.history,
        )
        try:
            folder.write_record(record)
        except OSError as problem:  # A full disk must not keep the job from its requeue.
            say(f"attempt {record.number} could not be recorded: {problem}")
        at = "" if record.end_step is None else f" at step {record.end_step}"
        say(f"attempt {record.number} ended{at}: {record.reason}; next: {record.action}")
        if record.error:
            say(record.error)
        return record

    def close_abandoned(self, record: records.Attempt) -> records.Attempt:
        """Its lead was killed: by Slurm after a stop that took too long, or along with its node."""
        status = cast(JobStatus, record.scheduler_word or "unknown")
        progress = self.dir.attempt(record.number).progress()
        if record.scheduler_word:
            ending = Ending("stopped")
        else:
            first = record.nodes[0] if record.nodes and record.job_id else None
            ending = Ending("lost", f"the lead on {first or 'its node'} was lost.", node=first)
        record = self.close(record, ending, status, max(record.started, progress.updated if progress else 0))
        if record.series == self.submission.series:
            notify(self.job, self.dir, record)
        return record

    def lost_work(self, record: records.Attempt) -> bool:
        saved = self.dir.saved()
        return (record.end_step or 0) > (saved.step if saved else 0)

    def requeue(self, record: records.Attempt) -> bool:
        """Whether the next attempt is this lead's to start."""
        folder = self.dir.attempt(record.number)
        try:
            result = self.allocation.requeue(record.history.excluded)
        except ResumerError as error:
            record = replace(record, action="fail", error=str(error))
            folder.write_record(record)
            notify(self.job, self.dir, record)
            return False
        if result == "cancelled":
            folder.write_record(replace(record, action="cancel", reason="cancelled"))
        for number in set(self.signal_queue.take()) - set(
            STOP_SIGNALS
        ):  # Stops were meant for the last attempt.
            signal.raise_signal(number)
        return result == "here"
