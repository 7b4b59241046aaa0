"""The lead: one per scheduler job. It starts attempts, records how each ends, and acts on the decision.

Under Slurm it is the batch process, so it also gets the signals that go to the batch shell alone.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from resumer.attempts.decide import NEVER_IN_A_LOOP, NEVER_RESTORED, Ending, EndingKind
from resumer.attempts.log import AttemptLog, Rules
from resumer.checkpoint import write_out
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.errors import Damaged, Refused, ResumerError
from resumer.ipc.processes import STOP_SIGNALS, SignalQueue, signal_name
from resumer.ipc.status_page import STOPPED_STATUS
from resumer.job import gpus
from resumer.job.load import load_recorded
from resumer.job.spec import Job
from resumer.log import log, show_times
from resumer.rundir import files, layout, presence
from resumer.rundir.enums import FINAL_STATES, Action, JobStatus, Reason, Wanted
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Attempt, Launch, Request, Submission
from resumer.schedulers.base import LEAD_STARTS, Allocation
from resumer.schedulers.local import LocalAllocation
from resumer.schedulers.slurm import own_script
from resumer.schedulers.slurm.allocation import SlurmAllocation
from resumer.supervisor import diagnose, launch_plan, looks
from resumer.supervisor.attach.script import Script
from resumer.supervisor.chores import Chores
from resumer.supervisor.connection import Connection
from resumer.supervisor.monitor import Monitor
from resumer.supervisor.notify import notify

REQUEST_POLL_SECONDS = 0.25


def main(ticket: str, run: RunDir) -> int:
    signal_queue = SignalQueue([*STOP_SIGNALS, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
    show_times()
    with contextlib.suppress(OSError):
        os.write(1, f"{LEAD_STARTS}\n".encode())
    submission = _confirmed(run, ticket)
    if submission is None:
        log.info("the run has been submitted again since, so this job ends")
        return STOPPED_STATUS
    job = load_recorded(run.job_file)
    allocation: Allocation
    if submission.scheduler == "slurm":
        allocation = SlurmAllocation(job, run)
        if submission.job_id not in (None, allocation.job_id):
            log.info(f"the run belongs to job {submission.job_id}, so this job ends")
            return STOPPED_STATUS
        _outwait_caches(run)
    else:
        allocation = LocalAllocation(job)
    presence.keep_showing(run)
    with contextlib.closing(Lead(job, run, submission, allocation, signal_queue)) as lead:
        return lead.run()


def _confirmed(run: RunDir, ticket: str) -> Submission | None:
    """Return the submission, once the command has added the job's id to it. A job can start before that."""
    began = time.monotonic()
    submission = None
    while (waited := time.monotonic() - began) < files.CACHE_SECONDS:
        with contextlib.suppress(Damaged):  # This node may see only a part of the new record.
            submission = run.submission()
        if submission and submission.ticket == ticket:
            if submission.scheduler != "slurm" or submission.job_id or waited > 10:
                return submission
        elif submission and not layout.is_older_ticket(submission.ticket, ticket):
            break
        time.sleep(0.1)
    return None


def _outwait_caches(run: RunDir) -> None:
    """Wait after `--fresh`, until no node can take the old run's files for this one's."""
    used_at = run.identity().path_used_at or 0
    left = min(files.CACHE_SECONDS, used_at + files.CACHE_SECONDS - time.time())
    if left > 0 and files.file_system(run.path).startswith(("nfs", "fuse")):
        log.info(f"waiting {left:.0f} s, until no node has the old run in its cache")
        time.sleep(left)


def _of_own_script(job: Job, what: str, otherwise: int) -> int:
    """Return how many GPUs or CPUs a node has. For a user's own sbatch script only Slurm knows."""
    return int(os.environ.get(f"SLURM_{what}_ON_NODE", 0)) if job.sbatch else otherwise


class Lead:
    """Runs attempts until the run ends, or the job has to go back to the queue."""

    def __init__(
        self, job: Job, run: RunDir, submission: Submission, allocation: Allocation, signals: SignalQueue
    ) -> None:
        self.job = job
        self.dir = run
        self.submission = submission
        self.allocation = allocation
        self.signals = signals
        rules = Rules(job.retries, allocation.can_spare, diagnose.time_advice(job, bool(allocation.job_id)))
        self.attempts = AttemptLog(run, submission, rules)
        self.status = JobStatus.RUNNING
        self.next_request_poll = 0.0
        self.connection: Connection | None = None
        self.script: Script | None = None
        """The user's own script in the current attempt, if the job has one."""

    def run(self) -> int:
        """Run attempts, and return the job's exit status."""
        attempts = self.attempts
        if attempts.last and attempts.last.ended is None:
            self.announce(attempts.close_abandoned())
        ours = attempts.last_of_series
        if (ours and ours.action in FINAL_STATES) or self.dir.requested(self.submission.series):
            log.info("the run is complete, paused or cancelled, so this job ends")
            return self.end(ours.action if ours else None)
        if self.allocation.moves_to_same_gpus():
            return STOPPED_STATUS
        self.chores = Chores(self.job, self.dir, on_slurm=bool(self.allocation.job_id))
        while True:
            record = self.attempt()
            self.announce(record)
            if record.action in FINAL_STATES:
                return self.end(record.action)
            if not self.is_current():
                return STOPPED_STATUS
            if record.action == Action.REQUEUE and not self.requeue():
                action = attempts.record.action
                return self.end(action) if action in FINAL_STATES else STOPPED_STATUS

    def close(self) -> None:
        """Dismiss the supervisors. The next attempt, if there is one, starts new ones."""
        if connection := self.connection:
            self.connection = None
            connection.dismiss()

    def end(self, action: Action | None) -> int:
        """Return the job's exit status. Jobs that depend on this one go by it, so only a complete run has 0."""
        self.allocation.end(completed=action == Action.COMPLETE)
        if action == Action.COMPLETE:
            return int(bool(self.script and self.script.status))
        return 1 if action == Action.FAIL else STOPPED_STATUS

    def is_current(self) -> bool:
        submission = self.dir.submission()
        return submission is not None and submission.ticket == self.submission.ticket

    def attempt(self) -> Attempt:
        job = self.job
        allocation = self.allocation
        attempts = self.attempts
        self.status = JobStatus.RUNNING
        allocation.status()  # It learns the job's partition and end.
        processes = allocation.nodes * job.procs_per_node
        folder = attempts.begin(
            processes=processes,
            job_id=allocation.job_id,
            lead_node=os.environ.get("SLURMD_NODENAME") if allocation.job_id else None,
            gpus=allocation.nodes * _of_own_script(job, "GPUS", gpus.per_node(job) or 0),
            gpu_model=allocation.gpu_model(),
            cpus=allocation.nodes * _of_own_script(job, "CPUS", job.procs_per_node * job.cpus_per_proc),
        )
        plan = launch_plan.plan(job, self.dir, attempts.record, allocation)
        monitor = Monitor(
            allocation.nodes,
            str(self.dir.path),
            signal.Signals[f"SIG{job.preemption.signal}"],
            job.hang_timeout,
            bool(plan.settings.memory),
        )
        script = self.script = Script(job, attempts, folder, plan) if plan.attaches else None
        try:
            if not attempts.record.uses_resumer:
                looks.undo(job, self.dir)
            folder.write_launch(plan)
            what = "the script" if script else f"{processes} ranks"
            log.info(f"attempt {folder.number} starts {what} on {allocation.nodes} nodes")
            if self.connection:
                self.connection.next_attempt(monitor, folder, plan.nonce)
            connection = self.connection = self.connection or Connection(
                monitor, self.dir, folder, allocation, plan.nonce
            )
            connection.serve(
                self.signals.fileno(),
                lambda: self.attend(monitor, connection),
                lambda: script is None or script.is_done(monitor),
            )
        except OSError as error:
            self.close()
            return attempts.close(Ending(EndingKind.CRASHED, f"the lead failed: {error}"), self.status)
        except Refused as refusal:
            self.close()
            return attempts.close(Ending(EndingKind.REFUSED, str(refusal)), self.status)
        finally:
            if script:
                script.end()
            self.chores.shared_upload.attempt_ended()
        return self.conclude(monitor, folder, plan)

    def prepare_for(self, action: Action, monitor: Monitor, folder: AttemptDir) -> None:
        """Do what must come before the action is recorded.

        Only a restart on the same supervisors can use their memory.
        """
        stay = monitor.nodes_can_stay
        if self.connection and not (stay and action == Action.RESTART):
            self.connection.write_out()
            with contextlib.suppress(OSError):
                write_out.tidy(DirectoryStore(self.dir, folder.number))
        here = action == Action.RESTART or (action == Action.REQUEUE and not self.allocation.job_id)
        if not (stay and here):
            self.close()
        if action in FINAL_STATES:
            self.chores.finish(evaluate=action != Action.CANCEL)

    def conclude(self, monitor: Monitor, folder: AttemptDir, plan: Launch) -> Attempt:
        attempts = self.attempts
        ending = monitor.ending()
        reports = monitor.reports
        if self.script:
            ending = self.script.judge(ending, monitor)
        if ending.kind == EndingKind.HUNG:
            with contextlib.suppress(OSError):
                files.replace(folder.path / "stacks.txt", diagnose.all_stacks(reports))
        if monitor.left_at_step:
            log.info(f"left a long evaluation at once, with the checkpoint of step {monitor.left_at_step}")
        steps = [report.step for report in reports if report.armed]
        armed = bool(steps) or monitor.pulse.armed
        if ending.kind == EndingKind.LOOKED:
            ending = looks.record(self.job, self.dir, ending)
            if self.script:
                self.script.name_other_uses()
            self.ask_scheduler()
        elif ending.kind != EndingKind.FINISHED:
            self.ask_scheduler()
        elif not armed and self.dir.saved():
            ending = Ending(EndingKind.REFUSED, NEVER_RESTORED)
        elif not armed and self.job.is_ported and not (self.script and self.script.is_look):
            ending = Ending(EndingKind.REFUSED, NEVER_IN_A_LOOP)
        # A script that was left to run, and never called `resumer.start`, keeps its own checkpoints.
        if armed or (attempts.record.uses_resumer is None and ending.kind == EndingKind.FINISHED):
            attempts.note(uses_resumer=armed)
        starting = not armed and diagnose.still_starting(plan, reports, time.time() - attempts.record.started)
        return attempts.close(
            ending,
            self.status,
            end_step=monitor.left_at_step or min(steps, default=None),
            still_starting=starting,
            held_step=monitor.held_step,
            before_recording=lambda action: self.prepare_for(action, monitor, folder),
        )

    def announce(self, record: Attempt) -> None:
        at = "" if record.end_step is None else f" at step {record.end_step}"
        log.info(f"attempt {record.number} ended{at}: {record.reason}; next: {record.action}")
        if record.reason != Reason.LOOKED and record.action != Action.COMPLETE:
            own_script.tell(
                self.job, f"{record.reason}{at}; next: {record.action}\n{record.error or ''}".strip()
            )
        if record.error:
            log.info(record.error)
        elif record.history.advice:
            log.warning(record.history.advice)
        if record.series == self.submission.series and self.is_current():
            notify(self.job, self.dir, record)

    def attend(self, monitor: Monitor, connection: Connection) -> None:
        """Act on all that can reach an attempt from outside: signals, requests and the clock."""
        attempts = self.attempts
        numbers = self.signals.take()
        for number in numbers:
            log.info(f"the {'batch script' if self.allocation.job_id else 'lead'} got {signal_name(number)}")
            if number not in STOP_SIGNALS and not self.dir.requested(self.submission.series):
                self.dir.ask(Request(self.submission.series, Wanted.PAUSE))  # The terminal has gone.
            monitor.stop(number if number in STOP_SIGNALS else None)
            if number == signal.SIGQUIT:
                monitor.cancel(after=0)
        if time.monotonic() >= self.next_request_poll:
            self.next_request_poll = time.monotonic() + REQUEST_POLL_SECONDS
            with contextlib.suppress(OSError, Damaged):
                self.obey_requests(monitor)
        if not monitor.stopping and not attempts.record.unprotected and self.allocation.due():
            monitor.stop()
        if monitor.stopping and monitor.pulse.saved_before_gap:
            with contextlib.suppress(OSError, Damaged):
                saved = self.dir.saved()
                monitor.kill_if_saved_before_gap(saved.step if saved else 0)
        if self.script:
            self.script.attend(monitor)
        self.chores.shared_upload.attend(monitor)
        connection.send_orders()  # The ranks must not wait for Slurm's answer below.
        if monitor.names and not attempts.record.nodes:
            attempts.note(nodes=monitor.names, warning=monitor.warning)
        if monitor.pulse.armed and not attempts.record.uses_resumer:
            attempts.note(uses_resumer=True)
        if signal.SIGTERM in numbers or (monitor.stopping and attempts.record.scheduler_word is None):
            self.ask_scheduler()
            attempts.note(scheduler_word=self.status)
            if self.status == JobStatus.CANCELLED:
                monitor.cancel()
            if signal.SIGTERM in numbers and self.status not in (JobStatus.RUNNING, JobStatus.NEAR_LIMIT):
                monitor.job_is_ending = True
                self.requeue_before_kill()

    def obey_requests(self, monitor: Monitor) -> None:
        """Stop or cancel the attempt if the run's records ask for that."""
        series = self.submission.series
        newest = self.dir.submission()
        if newest and newest.series != series:
            monitor.cancel(after=0)  # The run has been submitted again, and must have one writer.
        request = self.dir.requested(series, self.attempts.record.number)
        if request == Wanted.CANCEL:
            monitor.cancel()
        elif request:
            monitor.stop()

    def requeue_before_kill(self) -> None:
        """Requeue now, since Slurm is ending the job, and its KILL may come before the ranks have saved."""
        taken_away = self.status in (JobStatus.TIME_LIMIT, JobStatus.PREEMPTED, JobStatus.NODE_FAILURE)
        if (
            taken_away
            and not self.attempts.record.unprotected
            and not self.dir.requested(self.submission.series)
        ):
            with contextlib.suppress(ResumerError):
                self.allocation.requeue(self.attempts.record.history.excluded)

    def ask_scheduler(self) -> None:
        """Update the job's status. The first cause stands, though a requeue hides it. Only a cancel overrules it."""
        status = self.allocation.status()
        if status == JobStatus.CANCELLED or self.status in (JobStatus.RUNNING, JobStatus.UNKNOWN):
            self.status = status
        elif self.status == JobStatus.NEAR_LIMIT and status != JobStatus.UNKNOWN:
            self.status = JobStatus.TIME_LIMIT if status == JobStatus.REQUEUED else status

    def requeue(self) -> bool:
        """Requeue the job, and return whether the next attempt is this lead's to start."""
        try:
            result = self.allocation.requeue(self.attempts.record.history.excluded)
        except ResumerError as error:
            self.attempts.note(
                action=Action.FAIL, error=f"{self.attempts.record.error or ''}\n{error}".strip()
            )
            notify(self.job, self.dir, self.attempts.record)
            return False
        if result == "cancelled":
            self.attempts.note(action=Action.CANCEL, reason=Reason.CANCELLED)
        for number in set(self.signals.take()) - set(STOP_SIGNALS):  # Stops were meant for the last attempt.
            signal.raise_signal(number)
        return result == "here"
