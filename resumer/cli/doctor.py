"""`resumer doctor`: say what a cluster's settings mean for a job that has to save, and try them out with a real job."""

from __future__ import annotations

import errno
import math
import shutil
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from resumer.cli.submit import templates
from resumer.control import mirror, requests, trial
from resumer.control.find import find_run
from resumer.control.status import Status, attempts_of, status_of
from resumer.errors import InputError, ResumerError
from resumer.job.load import load, load_recorded
from resumer.job.values import show_duration
from resumer.reports.text import aside, print_json, say
from resumer.rundir import files
from resumer.rundir.enums import Reason, RunState
from resumer.rundir.layout import RunDir
from resumer.schedulers.slurm import cluster, commands
from resumer.schedulers.slurm.cluster import Cluster, Partition, Qos

RENAME = "rename"
ENOUGH_SECONDS = 60
"""Below this, a large model's step and save are unlikely to fit."""


def doctor_command(arguments: Namespace) -> int:
    """Examine the cluster."""
    if not commands.installed():
        raise ResumerError(
            "there is no Slurm here, so there is no cluster to examine. `resumer submit` runs locally."
        )
    site = cluster.read()
    run = find_run(arguments.run) if arguments.run else None
    sections = {
        "cluster": of_cluster(site),
        "partitions": [of_partition(site, partition) for partition in site.partitions],
        "qos": [of_preemption(site, qos) for qos in site.preemptible_qos],
        "storage": of_storage(run.path if run else Path.cwd() / "runs"),
        "run": of_run(site, status_of(run)) if run else [],
        "mirror": of_mirror(run) if run else [],
        "probe": probe(site, arguments.set) if arguments.probe else [],
    }
    if arguments.json:
        seconds = {partition.name: site.seconds_to_save(partition) for partition in site.partitions}
        print_json({"slurm_version": site.version, "seconds_to_save": seconds, **sections})
    else:
        say(f"Slurm {site.version}")
        for title, checks in sections.items():
            lines = [f"{'ok' if check.ok else '!!'}  {check.name}: {check.detail}" for check in checks]
            wrapped = (
                textwrap.fill(line, 100, initial_indent="  ", subsequent_indent=" " * 6) for line in lines
            )
            if lines:
                say("\n".join(["", title.capitalize().replace("Qos", "QOS"), *wrapped]))
    # A short grace time is advice. Only what was measured can fail.
    renaming = [check for check in sections["storage"] if check.name == RENAME]
    return int(not all(check.ok for check in [*renaming, *sections["run"], *sections["probe"]]))


@dataclass(frozen=True)
class Check:
    """One line of the answer."""

    name: str
    ok: bool
    detail: str


def of_mirror(run: RunDir) -> list[Check]:
    job = load_recorded(run.job_file) if run.job_file.exists() else None
    if not job or not job.mirror:
        return []
    if run.mirrored().may_take_over:
        return [Check(job.mirror, True, "This copy takes it over when it is resumed.")]
    try:
        problems = mirror.try_out(job)
    except InputError as error:
        problems = [str(error)]
    return [
        Check(job.mirror, not problems, " ".join(problems) or "It answers, and this copy of the run owns it.")
    ]


def of_cluster(site: Cluster) -> list[Check]:
    requeue = "Jobs may be requeued." if site.requeue_by_default else (
        "JobRequeue=0, so resumer asks with --requeue. If that is forbidden too, a run goes on as a new job."
    )  # fmt: skip
    accounting = "It is on." if site.accounting else "It is off. resumer does not need it."
    setting, seconds = site.requeue_wait
    requeue += f" A requeued job waits {seconds} s, by {setting}."
    if setting != "requeue_delay" and seconds > ENOUGH_SECONDS:
        requeue += " Operators: from Slurm 25.11 on, SchedulerParameters=requeue_delay shortens that."
    return [Check("requeue", True, requeue), Check("accounting", True, accounting)]


def of_partition(site: Cluster, partition: Partition) -> Check:
    limit = (
        "no time limit"
        if math.isinf(partition.max_time)
        else f"at most {show_duration(partition.max_time)} per attempt"
    )
    if site.qos_problem:
        detail = f"A job's QOS decides whether it is preempted, and sacctmgr failed: {site.qos_problem}"
        return Check(partition.name, False, detail)
    if site.by_qos and site.preemptible_qos:
        return Check(partition.name, True, f"A job's QOS decides whether and how it is preempted; {limit}.")
    if site.by_qos or not site.preemptible(partition):
        return Check(partition.name, True, f"Jobs are not preempted; {limit}.")
    return of_preemption(site, partition, f"; {limit}")


def of_preemption(site: Cluster, rule: Partition | Qos, also: str = "") -> Check:
    seconds = site.seconds_under(rule)
    if seconds is None:
        return Check(rule.name, True, f"Preempted jobs are suspended{also}.")
    who = "Slurm cancels it, so resumer requeues it" if "CANCEL" in rule.preempt_mode else "it is requeued"
    detail = (
        f"A preempted job gets {seconds} s to save ({rule.grace} s of grace time, then {site.kill_wait} s "
        f"until KILL); {who}{also}."
    )
    if seconds < ENOUGH_SECONDS:
        detail += (
            f" That is short. Operators: set GraceTime={2 * ENOUGH_SECONDS}. Users: lower checkpoint.every."
        )
    return Check(rule.name, seconds >= ENOUGH_SECONDS, detail)


def of_storage(folder: Path) -> list[Check]:
    """Examine the file system that holds a run directory, or would hold it."""
    folder = next(parent for parent in (folder, *folder.parents) if parent.is_dir())
    kind = files.file_system(folder)
    local = files.is_local(folder)
    sharing = (
        "That is a disk of this host. Unless the nodes mount it too, set run_dir to a shared folder; --probe tries it."
        if local
        else "--probe tries whether the nodes share it."
    )
    found = [Check("file system", not local, f"{folder} is on {kind}. {sharing}")]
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
        return [*found, Check(RENAME, False, detail)]
    return [*found, Check(RENAME, True, "Folders can be renamed, as a commit needs.")]


def of_run(site: Cluster, status: Status) -> list[Check]:
    step = status.progress and status.progress.step_seconds
    if not status.saved or not status.saved.attempt or not status.run.job_file.exists():
        return [
            Check("save", True, "The run has not saved under resumer submit yet, so nothing is measured.")
        ]
    job = load_recorded(status.run.job_file)
    need = (step or 0) + status.saved.seconds
    names = job.slurm.get("partition", "").split(",")
    windows = {"the time-limit warning": (job.preemption.warning, "Raise preemption.warning.")}
    for partition in site.partitions:
        seconds = site.seconds_to_save(partition, job.slurm.get("qos"))
        if seconds is not None and (partition.name in names or (names == [""] and partition.default)):
            windows[f"preemption on {partition.name}"] = (
                seconds,
                "Lower checkpoint.every, or ask for more GraceTime.",
            )
    return [
        Check(
            name,
            need <= seconds,
            f"A step and a save take {need:.1f} s, which {'fits' if need <= seconds else 'does not fit'} in "
            f"{seconds:.0f} s.{'' if need <= seconds else f' {advice}'}",
        )
        for name, (seconds, advice) in windows.items()
    ]


def probe(site: Cluster, overrides: Sequence[str]) -> list[Check]:
    """Try the cluster out with a real job. It runs in the current folder, which the nodes have to share."""
    nodes = min(2, max((partition.nodes for partition in site.partitions if partition.default), default=1))
    with trial.scratch(Path.cwd() / "runs" / "cluster", "probe") as folder:
        folder.mkdir(parents=True)
        shutil.copyfile(templates() / "probe.py", folder / "probe.py")
        files.replace(
            folder / "probe.yaml",
            f"script: probe.py\nrun_dir: run\nnodes: {nodes}\ntime: 10m\nretries: 0\nnotify:\n",
        )
        file = load(folder / "probe.yaml", overrides)
        trial.start(file, file.job, local=False)
        aside("Submitted a probe. It has to get through the queue twice.")
        run = RunDir(file.job.run_dir)
        (status,) = requests.wait(
            [run], lambda s: not s.active or (s.state == RunState.RUNNING and s.step > 0)
        )
        if status.active and status.submission and status.submission.job_id:
            commands.run(["scancel", f"--signal={file.job.preemption.signal}", status.submission.job_id])
        return _checks_of_probe(requests.wait([run])[0])


def _checks_of_probe(status: Status) -> list[Check]:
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
        Check("shared directory", shared, f"{', '.join(nodes)} see the run directory."),
        Check("Python and rendezvous", started, f"The ranks met. They run {report}."),
        Check("signal and save", stopped, "A real signal led to a checkpoint."),
        Check("write speed", bool(saved), speed),
        Check(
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
        Check(steps[failed].name, False, status.error or f"The probe is {status.state}."),
    ]
