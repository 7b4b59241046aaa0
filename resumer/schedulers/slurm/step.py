"""The srun command of one attempt."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

from resumer.job import gpus
from resumer.job.spec import Job
from resumer.schedulers.slurm.options import flag_or_text, flags

# srun answers a task's failure with TERM to the others, which looks like a preemption. So a shell stays beside each
# supervisor, and tells the lead of its failure instead, in the form of `ipc.messages`.
_WATCH = """trap : USR1 USR2 TERM; "$@" || printf '\\n@resumer %d . {"kind": "exited", "status": %d, "name": "%s"}\\n' \
"$SLURM_PROCID" $? "$SLURMD_NODENAME"
"""


def command(job: Job, nodes: int, arguments: Sequence[str]) -> list[str]:
    options: dict[str, str | bool] = {"nodes": str(nodes), "ntasks": str(nodes), "ntasks-per-node": "1"}
    options |= {"cpus-per-task": str(gpus.cpus_per_node(job)), "export": "ALL", "input": "all"}
    options |= {"kill-on-bad-exit": "1", "wait": "0"}
    if flag_or_text("exclusive", job.slurm.get("exclusive", "no")) is True:
        options |= {"cpus-per-task": str(_all_cpus() or gpus.cpus_per_node(job)), "cpu-bind": "none"}
    options |= {name: flag_or_text(name, text) for name, text in job.srun.items()}
    in_container = any(name in job.srun for name in ("container", "container-image", "container-name"))
    python = (job.python or "python3") if in_container else sys.executable
    return ["srun", *flags(options), "/bin/sh", "-c", _WATCH, "watch", python, *arguments]


def _all_cpus() -> int:
    """Of the job's smallest node. 0 if not all of their threads may be used."""
    if os.environ.keys() & {"SLURM_THREADS_PER_CORE", "SLURM_HINT"}:
        return 0
    return min(
        map(int, re.findall(r"(?<![x\d])\d+", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))), default=0
    )
