"""Slurm as the lead sees it, from the batch step of the job."""

from __future__ import annotations

import contextlib
import math
import os
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from resumer.errors import ResumerError
from resumer.job import gpus, secrets
from resumer.job.spec import Job
from resumer.log import log
from resumer.rundir import layout, presence
from resumer.rundir.enums import JobStatus
from resumer.rundir.layout import RunDir
from resumer.schedulers.slurm import cluster, commands, own_script, queue
from resumer.schedulers.slurm.options import job_name, model_to_keep, step_command

SIGNAL_SLACK = 65
"""Slurm may send the time-limit warning up to a minute early."""

PATIENCE_SECONDS = 600
REQUEUE_TRIES = 3
BLIND_SECONDS = 60.0
"""If squeue fails for this long, the job goes on without its answer. Slurm would have killed a cancelled job."""
_FIELDS = (
    *("State", "Reason", "RestartCnt", "StartTime", "EndTime", "PreemptTime"),
    *("Requeue", "Partition", "BatchFlag"),
)
_OF_TASKS = re.compile(
    r"SRUN_|SLURM_(NTASKS|NPROCS|CPUS_PER|GPUS|GRES|TRES|MEM_|DISTRIBUTION|EXPORT_ENV|EXCLUSIVE)"
)


@dataclass(frozen=True)
class JobInfo:
    """The job as the controller shows it."""

    state: str
    reason: str
    restarts: int
    started: float | None
    ends: float | None
    preempted: float | None
    may_requeue: bool
    partition: str
    batch_flag: int = 1
    """One more than the times that Slurm has requeued it at its exit."""

    @classmethod
    def of(cls, job_id: str) -> JobInfo:
        """Ask the controller. Raises SlurmError, or ValueError for an answer that cannot be read."""
        columns = ",".join(f"{field}:|" for field in _FIELDS)
        command = ["squeue", "--noheader", "--all", "--states=all", f"--jobs={job_id}", f"--Format={columns}"]
        values = commands.run(command, patience=5).split("|")[: len(_FIELDS)]
        state, reason, restarts, *times, requeue, partition, flag = map(str.strip, values)
        started, ends, preempted = (float(moment) if moment.isdigit() else None for moment in times)
        return cls(
            state, reason, int(restarts), started, ends, preempted, requeue != "0", partition, int(flag)
        )

    @property
    def ending(self) -> bool:
        """Whether the job is over, or about to be. A live one has many states, such as SIGNALING."""
        return self.state in {*queue.ENDED, "COMPLETING", "STAGE_OUT"}


def interpret(
    seen: JobInfo, *, restarts: int, grace_ends: float | None, warning: float, now: float
) -> JobStatus:
    """Return what Slurm's view of the job means. `grace_ends` is the deadline of a preemption seen earlier."""
    if seen.restarts > restarts or seen.state == "PENDING" or seen.state.startswith("REQUEUE"):
        return JobStatus.REQUEUED
    if seen.state == "TIMEOUT" or seen.reason == "TimeLimit":
        return JobStatus.TIME_LIMIT
    if seen.state == "NODE_FAIL" or seen.reason == "NodeDown":
        return JobStatus.NODE_FAILURE
    preempted = seen.preempted if (seen.preempted or 0) >= (seen.started or 0) else None
    if not seen.ending:
        if preempted:
            return JobStatus.PREEMPTED
        return (
            JobStatus.NEAR_LIMIT
            if seen.ends and seen.ends - now <= warning + SIGNAL_SLACK
            else JobStatus.RUNNING
        )
    # A preemption stamps the job again when it ends it. A cancel during the grace time does not.
    if preempted and seen.ends and seen.state != "CANCELLED" and seen.ends >= (grace_ends or 0):
        return JobStatus.PREEMPTED if seen.ends - preempted <= 1 or grace_ends else JobStatus.CANCELLED
    return JobStatus.PREEMPTED if seen.state == "PREEMPTED" else JobStatus.CANCELLED


class SlurmAllocation:
    def __init__(self, job: Job, run: RunDir, *, can_submit: bool = True) -> None:
        """With `can_submit`, `job` is all that a new Slurm job would need."""
        env = os.environ
        self._can_submit = can_submit
        self.job = job
        self.run = run
        # One task of an array has the array's own id, and requeueing that id would requeue them all.
        task = env.get("SLURM_ARRAY_TASK_ID")
        self.job_id: str | None = f"{env['SLURM_ARRAY_JOB_ID']}_{task}" if task else env["SLURM_JOB_ID"]
        self.nodes = int(env["SLURM_JOB_NUM_NODES"])
        self._restarts = int(env.get("SLURM_RESTART_COUNT", 0))
        self._seen: JobInfo | None = None
        self._grace_ends: float | None = None
        self._next_look = 0.0
        self._handed_on = self._had_grace = False
        self._controller_is_silent = False
        self._known_cluster: cluster.Cluster | None = None
        self._gpu_models: set[str] | None = None
        self._has_less_time = False
        """Backfill has cut the job's limit, which `time-min` allows. A requeue would not restore it."""

    def launch(self, arguments: Sequence[str]) -> list[subprocess.Popen[bytes]]:
        command = step_command(self.job, self.nodes, arguments)
        # Unbuffered, srun would cut the supervisors' messages into pieces and mix them.
        env = {name: value for name, value in os.environ.items() if name != "SLURM_UNBUFFEREDIO"}
        if self.job.command:  # What sbatch has set for the script's own steps would size this one too.
            env = {name: value for name, value in env.items() if not _OF_TASKS.match(name)}
        return [subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)]

    def _cluster(self) -> cluster.Cluster | None:
        """Read once, as the job starts, so that a stop does not wait for it. None if Slurm does not say."""
        if self._known_cluster is None:
            with contextlib.suppress(commands.SlurmError, ValueError):
                self._known_cluster = cluster.read(patience=0)
        return self._known_cluster

    def node_names(self) -> list[str]:
        with contextlib.suppress(commands.SlurmError):
            return commands.run(["scontrol", "show", "hostnames"]).split()
        return []

    def _models(self) -> set[str]:
        if self._gpu_models is None and gpus.per_node(self.job):
            with contextlib.suppress(commands.SlurmError):
                shown = commands.run(["scontrol", "--details", "show", "job", str(self.job_id)])
                of_nodes = " ".join(re.findall(r"^\s+Nodes=.* GRES=(\S*)", shown, re.MULTILINE))
                self._gpu_models = set(re.findall(r"\bgpu:([^\s:(),]+):\d", of_nodes))
        return self._gpu_models or set()

    def gpu_model(self) -> str | None:
        return min(self._models()) if len(self._models()) == 1 else None

    def moves_to_same_gpus(self) -> bool:
        wanted = model_to_keep(self.job, self.run)
        if not (wanted and self._can_submit and self._models() - {wanted}):
            return False
        log.info(f"this job has other GPUs than the run's {wanted}. `hardware: any` would let it go on here.")
        try:
            self._submit_successor(self._excluded_now())
        except (ResumerError, OSError) as error:
            log.warning(
                f"no job could be submitted for {wanted}, so the run goes on with other GPUs: {error}"
            )
            return False
        return True

    def end(self, *, completed: bool) -> None:
        if self.status() == JobStatus.UNKNOWN or not (self._had_grace or self._restarts):
            return
        site = self._cluster()
        with contextlib.suppress(commands.SlurmError):
            if site and site.remembers_preemption:
                # The job may now end as PREEMPTED, but it does not queue again.
                self._forbid_requeue()
                kinds = {"afterok": "afterany"} | ({"afternotok": "afterok"} if self._had_grace else {})
                queue.update_dependants(str(self.job_id), str(self.job_id), kinds if completed else {})

    def _forbid_requeue(self) -> None:
        commands.run(["scontrol", "update", f"JobId={self.job_id}", "Requeue=0"])

    def status(self) -> JobStatus:
        try:
            seen = JobInfo.of(str(self.job_id))
        except (commands.SlurmError, ValueError) as error:
            log.info(f"Slurm did not say what became of the job: {error}")
            self._controller_is_silent = isinstance(error, commands.Unreachable)
            return JobStatus.UNKNOWN
        if self._seen is None and "time-min" in self.job.slurm and seen.started and seen.ends:
            self._has_less_time = seen.ends - seen.started < (self.job.time or 0) < math.inf
        self._seen = seen
        warning = self.job.preemption.warning
        status = interpret(
            seen, restarts=self._restarts, grace_ends=self._grace_ends, warning=warning, now=time.time()
        )
        self._had_grace |= status == JobStatus.PREEMPTED and not seen.ending
        if status == JobStatus.PREEMPTED and not seen.ending and seen.ends and seen.preempted:
            self._grace_ends = seen.ends if seen.ends - seen.preempted < 86400 else None
        return status

    def due(self) -> bool:
        """Return whether the time limit is near. Slurm's own warning is lost if it comes between two job steps."""
        if not self._past_warning() or time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + 30
        self.status()  # An operator may have extended the limit.
        return self._past_warning()

    def _past_warning(self) -> bool:
        seen = self._seen
        if not seen or not seen.ends or not seen.started or seen.preempted:
            return False
        # The limit in force may be shorter than the job file's, or even than the warning.
        limit = seen.ends - seen.started
        warning = self.job.preemption.warning
        return time.time() >= seen.ends - (warning if warning < limit else limit / 4)

    def grace(self) -> tuple[float | None, str]:
        least: tuple[float | None, str] = (self.job.preemption.warning, "Raise preemption.warning.")
        qos = os.environ.get("SLURM_JOB_QOS")
        if site := self._cluster():
            for partition in site.partitions:
                seconds = site.seconds_to_save(partition, qos)
                ours = self._seen and partition.name == self._seen.partition
                if ours and seconds is not None and seconds < self.job.preemption.warning:
                    where = "the job's QOS" if site.by_qos else partition.name
                    least = (seconds, f"Lower checkpoint.every, or ask for a longer GraceTime on {where}.")
        return least

    def can_spare(self, nodes: Sequence[str]) -> bool:
        if self._seen is None or "nodelist" in self.job.slurm:
            return False
        try:
            # Slurm 24.11 refuses --all together with --partition.
            rows = commands.run(["sinfo", "--noheader", "--all", "--Node", "--format=%N %R"]).splitlines()
            partitions = self._seen.partition.split(",")
            usable = {row.split()[0] for row in rows if row.split()[1:] and row.split()[1] in partitions}
            return len(usable - set(nodes)) >= (self.nodes if self.job.sbatch else self.job.nodes.least)
        except commands.SlurmError:
            return False

    def requeue(self, exclude: Sequence[str]) -> Literal["queued", "cancelled"]:
        tries = refusals = 0
        problem = "Slurm's controller did not answer"
        blind_from = time.monotonic() + BLIND_SECONDS
        for _ in commands.backoff(PATIENCE_SECONDS):
            # Asked anew before each try: `scontrol requeue` would bring a cancelled job back to life.
            status = JobStatus.REQUEUED if self._handed_on else self.status()
            if status == JobStatus.CANCELLED:
                return "cancelled"
            if status == JobStatus.REQUEUED:
                self._ask_for_full_time()
                return "queued"
            if status == JobStatus.UNKNOWN and (self._controller_is_silent or time.monotonic() < blind_from):
                continue
            ways = self._ways_to_go_on(exclude)
            try:
                ways[tries % len(ways)]()
            except (ResumerError, OSError) as error:
                log.info(f"the job is not requeued yet: {error}")
                problem = str(error)
                tries += 1
                refusals += not isinstance(error, commands.Unreachable)
                if refusals >= 2 * REQUEUE_TRIES:
                    break
            else:
                self._handed_on = True
                return "queued"
        raise ResumerError(f"the job could not be requeued: {problem}\n`resumer resume` goes on from here.")

    def _ways_to_go_on(self, exclude: Sequence[str]) -> list[Callable[[], object]]:
        """Return the ways to get the next attempt its nodes, the best first."""
        avoided = self._excluded_now()
        ways: list[Callable[[], object]] = []
        new_job: list[Callable[[], object]] = []
        if self._can_submit:
            new_job.append(lambda: self._submit_successor(avoided))
            if self._has_less_time or set(exclude) - set(avoided):  # A requeue changes neither.
                ways.append(lambda: self._submit_successor(exclude))
        seen = self._seen
        site = self._cluster() if self._had_grace else None
        if seen and not seen.may_requeue:
            return [*ways, *new_job, self._requeue_now]
        if not (seen and site and site.remembers_preemption):
            return [*ways, *[self._requeue_now] * REQUEUE_TRIES, *new_job]
        # After `scontrol requeue` such a job would be taken for preempted once more, at its true end.
        would_be_held = seen.batch_flag >= site.max_batch_requeue
        if not would_be_held and site.requeues(seen.partition, os.environ.get("SLURM_JOB_QOS")):
            return [*ways, lambda: log.info("Slurm requeues the job as it exits")]
        return [*ways, *new_job, self._requeue_now]

    def _ask_for_full_time(self) -> None:
        """Raise the limit of a job that Slurm has requeued. Its owner may while it is pending."""
        if self._has_less_time and not self._handed_on:
            self._has_less_time = False
            minutes = math.ceil((self.job.time or 0) / 60)
            with contextlib.suppress(commands.SlurmError):
                commands.run(
                    ["scontrol", "update", f"JobId={self.job_id}", f"TimeLimit={minutes}"], patience=0
                )

    def _requeue_now(self) -> None:
        commands.run(["scontrol", "requeue", str(self.job_id)], patience=0)

    def _excluded_now(self) -> list[str]:
        submission = self.run.submission()
        return submission.excluded if submission else []

    def _submit_successor(self, exclude: Sequence[str]) -> None:
        current = self.run.submission()
        if current is None or current.job_id != self.job_id:
            return  # Someone has submitted the run again already.
        options = {k: v for k, v in self.job.slurm.items() if k not in ("dependency", "begin", "hold")}
        known = {name: os.environ[name] for name in self.job.env if name in os.environ and self.job.sbatch}
        env = secrets.among(known) | secrets.without_hidden(self.job.env)
        job = own_script.again(replace(self.job, env=env, slurm=options))
        successor = replace(
            current, ticket=layout.new_ticket(), job_name=job_name(job), excluded=list(exclude)
        )
        self.run.write_submission(replace(successor, job_id=None, process=presence.of(os.getpid())))
        try:
            job_id, indexes = queue.submit_job(job, [self.run], successor.ticket, exclude=exclude)
            job_id = "_".join([job_id, *indexes])
        except BaseException:
            self.run.write_submission(current)
            raise
        self.run.write_submission(replace(successor, job_id=job_id))
        log.info(f"the run goes on as job {job_id}")
        queue.update_dependants(str(self.job_id), job_id, {})
        if self._had_grace:
            with contextlib.suppress(commands.SlurmError):  # Or Slurm may requeue this job too, as it exits.
                self._forbid_requeue()
