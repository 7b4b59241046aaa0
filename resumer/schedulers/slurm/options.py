"""A job as options of sbatch and srun: the srun command of an attempt, and which jobs can share an array."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from resumer.errors import Damaged
from resumer.job import gpus, secrets, values
from resumer.job.spec import Job
from resumer.rundir.layout import RunDir

_FLAGS = {"exclusive", "contiguous", "hold", "overcommit", "oversubscribe", "spread-job", "use-min-nodes"}
_FLAGS |= {"requeue", "no-requeue", "reboot", "nice", "get-user-env"}
# srun answers a task's failure with TERM to the others, which looks like a preemption. So the task is a shell, which
# tells the lead of its supervisor's failure instead, in the form of `ipc.messages`.
# Under proctrack/cgroup Slurm signals only the task, so the shell passes each stop on. A trap interrupts `wait`,
# which then gives the signal's number even if the child has ended. Once it has given the child's status, it gives 127.
_WATCH = r"""
stop= child= status=
for name in USR1 USR2 TERM; do trap "stop=$name woken=1; kill -$name \$child 2>/dev/null" $name; done
exec 3<&0
"$@" <&3 3<&- &
child=$!
[ -z "$stop" ] || kill -$stop $child
while :; do
  woken=; wait $child; now=$?
  [ $now = 127 ] && [ -n "$status" ] && break
  status=$now
  [ -n "$woken" ] && [ $status -gt 128 ] || break
done
[ $status = 0 ] || printf '\n@resumer %d . {"kind": "exited", "status": %d, "name": "%s"}\n' \
  "$SLURM_PROCID" $status "$SLURMD_NODENAME"
"""


def job_name(job: Job) -> str:
    if job.sbatch:
        return job.sbatch[0].removeprefix("--job-name=")
    return re.sub(r"[\x00-\x1f\x7f]", " ", job.name).strip()[:100]


def flag_or_text(name: str, text: str) -> str | bool:
    if name in _FLAGS and not (name == "nice" and text.isdigit()):
        with contextlib.suppress(ValueError):
            return values.switch(text)
    return {"true": True, "false": False}.get(text.lower(), text) if name != "comment" else text


def flags(options: Mapping[str, str | bool]) -> list[str]:
    given = ((name, value) for name, value in options.items() if value is not False)
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given]


def arrays(name: str, jobs: Sequence[Job]) -> list[tuple[Job, list[RunDir]]]:
    """Members of a sweep that ask the same of Slurm form one job array, which has the sweep's name."""
    found: dict[str, tuple[Job, list[RunDir]]] = {}
    for job in jobs:
        resources = (
            job.nodes,
            job.procs_per_node,
            str(job.gpus_per_node),
            job.cpus_per_proc,
            job.memory,
            job.time,
        )
        key = repr((resources, job.preemption, job.slurm, job.setup, job.workdir, secrets.among(job.env)))
        found.setdefault(key, (replace(job, name=name), []))[1].append(RunDir(job.run_dir))
    return list(found.values())


def step_command(job: Job, nodes: int, arguments: Sequence[str]) -> list[str]:
    in_container = any(name in job.srun for name in ("container", "container-image", "container-name"))
    python = (job.python or "python3") if in_container else sys.executable
    return [*srun(job, nodes), "/bin/sh", "-c", _WATCH, "watch", python, *arguments]


def srun(job: Job, nodes: int) -> list[str]:
    """Return the srun command that starts the supervisors."""
    options: dict[str, str | bool] = {"nodes": str(nodes), "ntasks": str(nodes), "ntasks-per-node": "1"}
    options |= {"cpus-per-task": str(gpus.cpus_per_node(job)), "export": "ALL", "input": "all"}
    options |= {"kill-on-bad-exit": "1", "wait": "0"}
    if flag_or_text("exclusive", job.slurm.get("exclusive", "no")) is True:
        options |= {"cpus-per-task": str(_all_cpus() or gpus.cpus_per_node(job)), "cpu-bind": "none"}
    if job.command:  # The supervisors run beside the script's own steps, and take nothing from them.
        options |= {"cpus-per-task": "1", "overlap": True, "mem": "0", "gres": "none", "mpi": "none"}
    options |= {name: flag_or_text(name, text) for name, text in job.srun.items()}
    return ["srun", *flags(options)]


def _all_cpus() -> int:
    """Return the CPUs of the job's smallest node, or 0 if not all of their threads may be used."""
    if os.environ.keys() & {"SLURM_THREADS_PER_CORE", "SLURM_HINT"}:
        return 0
    return min(
        map(int, re.findall(r"(?<![x\d])\d+", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))), default=0
    )


def model_to_keep(job: Job, run: RunDir) -> str | None:
    """Return the model of GPU that the run has trained on, if the job leaves the model open."""
    count = gpus.per_node(job)
    if job.hardware == "any" or not count or count.kind:
        return None
    with contextlib.suppress(Damaged):
        last = run.last_record() if run.saved() else None
        return last.gpu_model if last else None
    return None
