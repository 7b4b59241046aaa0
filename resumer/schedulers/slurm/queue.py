"""Submit jobs to Slurm's queue, ask after them and change them.

State comes from `squeue`, since many clusters keep no accounting.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from resumer.errors import Damaged
from resumer.job.spec import Job
from resumer.log import log
from resumer.rundir import files, presence
from resumer.rundir.enums import QueueState
from resumer.rundir.layout import RunDir
from resumer.rundir.records import JobEnd, Submission
from resumer.rundir.states import Answer
from resumer.schedulers.base import LEAD_STARTS, SCRIPT_STARTS
from resumer.schedulers.slurm import cluster, commands
from resumer.schedulers.slurm.options import job_name
from resumer.schedulers.slurm.own_script import OwnScript

_RUNNING = {"RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT", "RESIZING"}
ENDED = {
    *("CANCELLED", "COMPLETED", "FAILED", "TIMEOUT", "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"),
}


@dataclass(frozen=True)
class _Row:
    state: str
    nodes: str
    reason: str
    name: str


def submit_job(
    job: Job, runs: Sequence[RunDir], ticket: str, parallel: int | None = None, exclude: Sequence[str] = ()
) -> tuple[str, list[str]]:
    """Return the new job's id, and for an array each run's index in it."""
    if job.sbatch:
        script = OwnScript(job, runs, ticket, parallel, exclude)
        return script.submit(), script.indexes()
    from resumer.schedulers.slurm.batch import Batch  # submitit is slow to import

    indexes = list(map(str, range(len(runs)))) if len(runs) > 1 else []
    return Batch(job, runs, ticket, parallel, exclude).submit(), indexes


class Slurm:
    def submit(
        self, job: Job, runs: Sequence[RunDir], submission: Submission, parallel: int | None = None
    ) -> list[Submission]:
        job_id, indexes = submit_job(job, runs, submission.ticket, parallel)
        ids = [f"{job_id}_{index}" for index in indexes] or [job_id]
        taken = replace(submission, job_name=job_name(job), process=None, handed_over=True)
        taken = replace(taken, cluster=_Site().name, user=os.getuid())
        return [replace(taken, job_id=job_id) for job_id in ids]

    def ask(self, submissions: Sequence[tuple[RunDir, Submission]]) -> list[Answer]:
        valid = [s for _, s in submissions if re.fullmatch(r"[0-9]+(_[0-9]+)?", s.job_id or "")]
        ids = {s.job_id or "" for s in valid}
        site = _Site()
        try:
            rows = _queue(ids, {s.user for s in valid})
        except commands.SlurmError as error:
            return [Answer(QueueState.UNKNOWN, f"Slurm could not be asked: {error}")] * len(submissions)
        rows.update(_accounts(ids - rows.keys()))
        return [_answer(run, s, rows.get(s.job_id or ""), site) for run, s in submissions]

    def withdraw(self, run: RunDir, submission: Submission) -> None:
        active = self.ask([(run, submission)])[0].kind in (QueueState.QUEUED, QueueState.RUNNING)
        if active and submission.job_id and _Site().shows(submission):  # Elsewhere the id is another job's.
            commands.run(["scancel", "--quiet", submission.job_id], patience=60)

    def signal(self, submission: Submission, name: str) -> None:
        with contextlib.suppress(commands.SlurmError):
            if submission.job_id and not submission.launcher and _Site().shows(submission):
                commands.run(["scancel", "--state=RUNNING", "--batch", f"--signal={name}", submission.job_id])


class _Site:
    """The cluster that this host talks to. It is asked at most once, and only if need be."""

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        with contextlib.suppress(commands.SlurmError):
            return cluster.settings(patience=0)
        return {}

    @property
    def name(self) -> str | None:
        return self._settings.get("ClusterName")

    def shows(self, submission: Submission) -> bool:
        """Return whether the job would be in the queue as this user sees it."""
        if submission.cluster and self.name != submission.cluster:
            return False
        return os.getuid() in (0, submission.user) or "jobs" not in self._settings.get("PrivateData", "")


def _job_list(ids: set[str]) -> str:
    return "--jobs=" + ",".join(sorted({job_id.partition("_")[0] for job_id in ids}))


def _rows(text: str) -> dict[str, _Row]:
    lines = (line.split("|", 4) for line in text.split("\n"))
    return {fields[0]: _Row(fields[1].split(" ")[0], *fields[2:]) for fields in lines if len(fields) == 5}


def _queue(ids: set[str], users: set[int | None]) -> dict[str, _Row]:
    if not ids:
        return {}
    command = ["squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%N|%r|%j"]
    if len(ids) > 1 and len(users) == 1 and None not in users:
        command.append(f"--user={users.pop()}")  # Or squeue would fetch every job of the cluster.
    try:
        return _rows(commands.run([*command, _job_list(ids)], patience=0))
    except commands.SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise


def _accounts(ids: set[str]) -> dict[str, _Row]:
    """Return how jobs that left the queue ended, where the cluster keeps accounts."""
    if ids:
        command = ["sacct", "--noheader", "--parsable2", "-X", "--format=JobID,State,NodeList,Reason,JobName"]
        with contextlib.suppress(commands.SlurmError):
            rows = _rows(commands.run([*command, _job_list(ids)], patience=0))
            return {job: row for job, row in rows.items() if job in ids and row.state in ENDED}
    return {}


def _answer(run: RunDir, submission: Submission, row: _Row | None, site: _Site) -> Answer:
    if submission.job_id is None:
        if presence.alive(run, submission.process):
            return Answer(QueueState.QUEUED, "being submitted")
        return Answer(
            QueueState.ENDED, "the submit was interrupted before Slurm took the job. Submit it again."
        )
    in_doubt = row is None or row.name != submission.job_name or row.state in ENDED
    if in_doubt and (not site.shows(submission) or (row is None and submission.cluster is None)):
        if _shows_life(run):
            return Answer(QueueState.RUNNING)
        if submission.cluster:
            unseen = f"job {submission.job_id} on {submission.cluster} cannot be seen from here"
            return Answer(QueueState.QUEUED, f"{unseen}. If it is gone, run `resumer pause`, then resume.")
    if row and row.name != submission.job_name and row.state not in ENDED:
        # Renamed, or the id has gone to another job. Only the second can happen after a long time.
        row = row if _touched_lately(run) else None
    if row and row.state in _RUNNING:
        return Answer(QueueState.RUNNING)
    if row and row.state not in ENDED:
        return Answer(QueueState.QUEUED, None if row.reason == "None" else row.reason)
    path = run.path / "job-end.json"
    with contextlib.suppress(Damaged):
        if row is None and (known := files.read_record(path, JobEnd)) and known.ticket == submission.ticket:
            return Answer(QueueState.CANCELLED if known.cancelled else QueueState.ENDED, known.detail)
    cancelled = row is not None and row.state == "CANCELLED"
    answer = Answer(QueueState.CANCELLED) if cancelled else _after_the_end(run, submission, row)
    with contextlib.suppress(OSError):
        if row and path.parent.stat().st_uid == os.getuid():
            files.write_record(path, JobEnd(submission.ticket, cancelled, answer.detail), sync=False)
    return answer


def _shows_life(run: RunDir) -> bool:
    """Return whether a lead is running. It touches the submission's file; one of the first release only makes steps."""
    last = run.last_record()
    if last is None or last.ended is not None:
        return False
    progress = run.attempt(last.number).progress()
    return presence.was_touched(run) or bool(
        progress and time.time() - progress.updated < presence.STALE_SECONDS
    )


def _touched_lately(run: RunDir) -> bool:
    paths = [run.path / "submission.json", run.path]
    return time.time() - max(path.stat().st_mtime for path in paths) < 7 * 86400


def _after_the_end(run: RunDir, submission: Submission, row: _Row | None) -> Answer:
    job = f"Slurm job {submission.job_id}" + (f" ({row.state})" if row else "")
    if submission.launcher:
        return Answer(QueueState.ENDED, f"{job} has ended. Launch it again as before, and it goes on.")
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
    if started and not ours:
        return Answer(QueueState.ENDED, f"{job} ended before its first attempt:\n{output[-2000:]}")
    return Answer(
        QueueState.ENDED,
        f"{job} left the queue without a word, and Slurm no longer knows why. It was cancelled while it waited, or "
        f"its nodes cannot write to {run.path}. `resumer resume` goes on.",
    )


def rewritten_dependency(dependency: str, job_id: str, new_id: str, kinds: Mapping[str, str]) -> str | None:
    """Rewrite a dependency as squeue shows it. Return None if it does not name the job, or needs no change."""
    plain = re.sub(r"\(\w+\)|_\*", "", dependency)
    term = rf"\b(after\w*):{re.escape(job_id)}(?![\d_])"
    changed = re.sub(term, lambda match: f"{kinds.get(match[1], match[1])}:{new_id}", plain)
    return changed if changed != plain else None


def update_dependants(job_id: str, new_id: str, kinds: Mapping[str, str]) -> None:
    """Keep the user's jobs that depend on this one right, where Slurm's idea of its end is not the run's.

    `kinds` says which kind of dependency replaces which. Never raises.
    """
    command = ["squeue", "--noheader", "--all", "--states=PENDING", f"--user={os.getuid()}", "--format=%F %E"]
    try:
        for line in dict.fromkeys(commands.run(command).splitlines()):
            dependant, _, dependency = line.strip().partition(" ")
            if changed := rewritten_dependency(dependency, job_id, new_id, kinds):
                commands.run(["scontrol", "update", f"JobId={dependant}", f"Dependency={changed}"])
                log.info(f"job {dependant} now waits for {changed}")
    except commands.SlurmError as error:
        log.warning(f"jobs that depend on job {job_id} could not be updated: {error}")
