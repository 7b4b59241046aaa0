"""Slurm as the command sees it. State comes from `squeue`, since many clusters keep no accounting."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from resumer.job.spec import Job
from resumer.rundir import files, presence
from resumer.rundir.enums import QueueState
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Submission
from resumer.rundir.states import Answer
from resumer.schedulers.slurm import commands

# Lines in the lead's log that tell how far a job got, after Slurm has forgotten it.
SCRIPT_STARTS = "resumer: batch script starts"
LEAD_STARTS = "resumer: lead starts"

_RUNNING = {"RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT", "RESIZING"}
ENDED = {
    "CANCELLED",
    "COMPLETED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
}


def job_name(job: Job) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", job.name).strip()[:100]


@dataclass(frozen=True)
class _Row:
    state: str
    nodes: str
    reason: str
    name: str


class Slurm:
    def submit(
        self, job: Job, runs: Sequence[RunDir], submission: Submission, parallel: int | None = None
    ) -> list[Submission]:
        from resumer.schedulers.slurm.batch import Batch  # submitit is slow to import

        job_id = Batch(job, runs, submission.ticket, parallel).submit()
        ids = [f"{job_id}_{index}" for index in range(len(runs))] if len(runs) > 1 else [job_id]
        taken = replace(submission, job_name=job_name(job), process=None, handed_over=True)
        return [replace(taken, job_id=each) for each in ids]

    def ask(self, submissions: Sequence[tuple[RunDir, Submission]]) -> list[Answer]:
        ids = {s.job_id for _, s in submissions if s.job_id and re.fullmatch(r"[0-9]+(_[0-9]+)?", s.job_id)}
        try:
            rows = _queue(ids)
        except commands.SlurmError as error:
            return [Answer(QueueState.UNKNOWN, f"Slurm could not be asked: {error}")] * len(submissions)
        rows.update(_accounts(ids - rows.keys()))
        return [_answer(run, s, rows.get(s.job_id or "")) for run, s in submissions]

    def withdraw(self, run: RunDir, submission: Submission) -> None:
        if (
            self.ask([(run, submission)])[0].kind in (QueueState.QUEUED, QueueState.RUNNING)
            and submission.job_id
        ):
            commands.run(["scancel", "--quiet", submission.job_id], patience=60)


def _job_list(ids: set[str]) -> str:
    return "--jobs=" + ",".join(sorted({each.partition("_")[0] for each in ids}))


def _rows(text: str) -> dict[str, _Row]:
    lines = (line.split("|", 4) for line in text.split("\n"))
    return {fields[0]: _Row(fields[1].split(" ")[0], *fields[2:]) for fields in lines if len(fields) == 5}


def _queue(ids: set[str]) -> dict[str, _Row]:
    if not ids:
        return {}
    command = ["squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%N|%r|%j"]
    try:
        return _rows(commands.run([*command, _job_list(ids)], patience=0))
    except commands.SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise


def _accounts(ids: set[str]) -> dict[str, _Row]:
    """How jobs that left the queue ended, where the cluster keeps accounts."""
    if ids:
        command = ["sacct", "--noheader", "--parsable2", "-X", "--format=JobID,State,NodeList,Reason,JobName"]
        with contextlib.suppress(commands.SlurmError):
            rows = _rows(commands.run([*command, _job_list(ids)], patience=0))
            return {job: row for job, row in rows.items() if job in ids and row.state in ENDED}
    return {}


def _answer(run: RunDir, submission: Submission, row: _Row | None) -> Answer:
    if submission.job_id is None:
        if presence.alive(run, submission.process):
            return Answer(QueueState.QUEUED, "being submitted")
        return Answer(
            QueueState.ENDED, "the submit was interrupted before Slurm took the job. Submit it again."
        )
    if row and row.name != submission.job_name and row.state not in ENDED:
        # Renamed, or the id has gone to another job. Only the second can happen after a long time.
        row = row if _touched_lately(run) else None
    if row and row.state in _RUNNING:
        return Answer(QueueState.RUNNING)
    if row and row.state == "CANCELLED":
        return Answer(QueueState.CANCELLED)
    if row and row.state not in ENDED:
        return Answer(QueueState.QUEUED, None if row.reason == "None" else row.reason)
    return _after_the_end(run, submission, row)


def _touched_lately(run: RunDir) -> bool:
    paths = [run.path / "submission.json", run.path]
    return time.time() - max(path.stat().st_mtime for path in paths) < 7 * 86400


def _after_the_end(run: RunDir, submission: Submission, row: _Row | None) -> Answer:
    job = f"Slurm job {submission.job_id}" + (f" ({row.state})" if row else "")
    _, started, output = files.tail(run.lead_log, 65536).rpartition(f"{SCRIPT_STARTS} {submission.ticket}\n")
    if started and LEAD_STARTS not in output:
        return Answer(
            QueueState.ENDED, f"{job} ended in its setup lines, or Python did not start:\n{output[-2000:]}"
        )
    last = run.last_record()
    ours = last is not None and last.series == submission.series
    if row and not started and not ours:
        return Answer(
            QueueState.ENDED,
            f"{job} started on {row.nodes}, but wrote nothing to {run.path}. Those nodes do not share that "
            "directory with this host. Set run_dir to a folder on a shared file system.",
        )
    if row or (last and ours and last.ended is None):
        return Answer(
            QueueState.ENDED, f"{job} was ended before it could requeue itself. `resumer resume` goes on."
        )
    return Answer(QueueState.CANCELLED)  # It left the queue without starting.
