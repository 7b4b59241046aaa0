"""A job file's text as options of sbatch and srun, and which jobs have the same."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from resumer.job import secrets, values
from resumer.job.spec import Job
from resumer.rundir.layout import RunDir

_FLAGS = {"exclusive", "contiguous", "hold", "overcommit", "oversubscribe", "spread-job", "use-min-nodes"}
_FLAGS |= {"requeue", "no-requeue", "reboot", "nice", "get-user-env"}


def job_name(job: Job) -> str:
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
