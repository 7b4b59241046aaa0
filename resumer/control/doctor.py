"""What a cluster's settings mean for a job that has to save, and a real job that tries them out."""

from __future__ import annotations

import errno
import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from resumer.control import mirror, requests, trial
from resumer.control.init import templates
from resumer.control.status import Status, attempts_of
from resumer.errors import InputError
from resumer.job.load import load, load_recorded
from resumer.job.values import show_duration
from resumer.rundir import files
from resumer.rundir.enums import Reason, RunState
from resumer.rundir.layout import RunDir
from resumer.schedulers.slurm import commands
from resumer.schedulers.slurm.cluster import Cluster, Partition, Qos

RENAME = "rename"
ENOUGH_SECONDS = 60
"""Below this, a large model's step and save are unlikely to fit."""


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str


def of_mirror(run: RunDir) -> list[Finding]:
    job = load_recorded(run.job_file) if run.job_file.exists() else None
    if not job or not job.mirror:
        return []
    if run.mirrored().may_take_over:
        return [Finding(job.mirror, True, "This copy takes it over when it is resumed.")]
    try:
        problems = mirror.try_out(job)
    except InputError as error:
        problems = [str(error)]
    return [
        Finding(
            job.mirror, not problems, " ".join(problems) or "It answers, and this copy of the run owns it."
        )
    ]


def of_cluster(cluster: Cluster) -> list[Finding]:
    requeue = "Jobs may be requeued." if cluster.requeue_by_default else (
        "JobRequeue=0, so resumer asks with --requeue. If that is forbidden too, a run goes on as a new job."
    )  # fmt: skip
    accounting = "It is on." if cluster.accounting else "It is off. resumer does not need it."
    setting, seconds = cluster.requeue_wait
    requeue += f" A requeued job waits {seconds} s, by {setting}."
    if setting != "requeue_delay" and seconds > ENOUGH_SECONDS:
        requeue += " Operators: from Slurm 25.11 on, SchedulerParameters=requeue_delay shortens that."
    return [Finding("requeue", True, requeue), Finding("accounting", True, accounting)]


def of_partition(cluster: Cluster, partition: Partition) -> Finding:
    limit = (
        "no time limit"
        if math.isinf(partition.max_time)
        else f"at most {show_duration(partition.max_time)} per attempt"
    )
    if cluster.qos_problem:
        detail = f"A job's QOS decides whether it is preempted, and sacctmgr failed: {cluster.qos_problem}"
        return Finding(partition.name, False, detail)
    if cluster.by_qos and cluster.preemptible_qos:
        return Finding(partition.name, True, f"A job's QOS decides whether and how it is preempted; {limit}.")
    if cluster.by_qos or not cluster.preemptible(partition):
        return Finding(partition.name, True, f"Jobs are not preempted; {limit}.")
    return of_preemption(cluster, partition, f"; {limit}")


def of_preemption(cluster: Cluster, rule: Partition | Qos, also: str = "") -> Finding:
    seconds = cluster.seconds_under(rule)
    if seconds is None:
        return Finding(rule.name, True, f"Preempted jobs are suspended{also}.")
    who = "Slurm cancels it, so resumer requeues it" if "CANCEL" in rule.preempt_mode else "it is requeued"
    detail = (
        f"A preempted job gets {seconds} s to save ({rule.grace} s of grace time, then {cluster.kill_wait} s "
        f"until KILL); {who}{also}."
    )
    if seconds < ENOUGH_SECONDS:
        detail += (
            f" That is short. Operators: set GraceTime={2 * ENOUGH_SECONDS}. Users: lower checkpoint.every."
        )
    return Finding(rule.name, seconds >= ENOUGH_SECONDS, detail)


def of_storage(folder: Path) -> list[Finding]:
    """Examine the file system that holds a run directory, or would hold it."""
    folder = next(parent for parent in (folder, *folder.parents) if parent.is_dir())
    kind = files.file_system(folder)
    local = files.is_local(folder)
    sharing = (
        "That is a disk of this host. Unless the nodes mount it too, set run_dir to a shared folder; --probe tries it."
        if local
        else "--probe tries whether the nodes share it."
    )
    found = [Finding("file system", not local, f"{folder} is on {kind}. {sharing}")]
    try:
        with tempfile.TemporaryDirectory(prefix=".resumer-doctor-", dir=folder) as name:
            draft = Path(name, "draft")
            draft.mkdir()
            files.replace(draft / "file", "")
            draft.rename(draft.with_name("committed"))
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):
            return found  # Someone else's folder
        detail = (
            f"Renaming fails: {error.strerror}. A commit is a rename, so put run_dir on another file system."
        )
        return [*found, Finding(RENAME, False, detail)]
    return [*found, Finding(RENAME, True, "Folders can be renamed, as a commit needs.")]


def of_run(cluster: Cluster, status: Status) -> list[Finding]:
    step = status.progress and status.progress.step_seconds
    if not status.saved or not status.saved.attempt or not status.run.job_file.exists():
        return [
            Finding("save", True, "The run has not saved under resumer submit yet, so nothing is measured.")
        ]
    job = load_recorded(status.run.job_file)
    need = (step or 0) + status.saved.seconds
    names = job.slurm.get("partition", "").split(",")
    windows = {"the time-limit warning": (job.preemption.warning, "Raise preemption.warning.")}
    for partition in cluster.partitions:
        seconds = cluster.seconds_to_save(partition, job.slurm.get("qos"))
        if seconds is not None and (partition.name in names or (names == [""] and partition.default)):
            windows[f"preemption on {partition.name}"] = (
                seconds,
                "Lower checkpoint.every, or ask for more GraceTime.",
            )
    return [
        Finding(
            name,
            need <= seconds,
            f"A step and a save take {need:.1f} s, which {'fits' if need <= seconds else 'does not fit'} in "
            f"{seconds:.0f} s.{'' if need <= seconds else f' {advice}'}",
        )
        for name, (seconds, advice) in windows.items()
    ]


def probe(cluster: Cluster, overrides: Sequence[str], tell: Callable[[str], None]) -> list[Finding]:
    """Runs in the current folder, which is what the nodes have to share."""
    nodes = min(2, max((partition.nodes for partition in cluster.partitions if partition.default), default=1))
    with trial.scratch(Path.cwd() / "runs" / "cluster", "probe") as folder:
        folder.mkdir(parents=True)
        shutil.copyfile(templates() / "probe.py", folder / "probe.py")
        files.replace(
            folder / "probe.yaml",
            f"script: probe.py\nrun_dir: run\nnodes: {nodes}\ntime: 10m\nretries: 0\nnotify:\n",
        )
        file = load(folder / "probe.yaml", overrides)
        trial.start(file, file.job, local=False)
        tell("Submitted a probe. It has to get through the queue twice.")
        run = RunDir(file.job.run_dir)
        (status,) = requests.wait(
            [run], lambda s: not s.active or (s.state == RunState.RUNNING and s.step > 0)
        )
        if status.active and status.submission and status.submission.job_id:
            commands.run(["scancel", f"--signal={file.job.preemption.signal}", status.submission.job_id])
        return _findings(requests.wait([run])[0])


def _findings(status: Status) -> list[Finding]:
    attempts = attempts_of(status.run)
    report = files.read_json(status.run.path / "probe.json")
    nodes = attempts[0][0].nodes if attempts else []
    shared = bool(nodes) and attempts[0][0].reason != Reason.REFUSED
    started = bool(attempts and attempts[0][1])
    stopped = bool(attempts) and attempts[0][0].reason == Reason.PREEMPTED and status.saved is not None
    saved = status.saved
    speed = (
        f"{saved.bytes / 1e6 / saved.seconds:.0f} MB/s, synced, for {saved.bytes / 1e6:.0f} MB."
        if saved
        else ""
    )
    steps = [
        Finding("shared directory", shared, f"{', '.join(nodes)} see the run directory."),
        Finding("Python and rendezvous", started, f"The ranks met. They run {report}."),
        Finding("signal and save", stopped, "A real signal led to a checkpoint."),
        Finding("write speed", bool(saved), speed),
        Finding(
            "requeue and resume",
            status.state == RunState.COMPLETED,
            "The job came back, and went on from it.",
        ),
    ]
    failed = next((number for number, step in enumerate(steps) if not step.ok), None)
    if failed is None:
        return steps
    return [
        *steps[:failed],
        Finding(steps[failed].name, False, status.error or f"The probe is {status.state}."),
    ]
