"""The GPUs that a job asks for, in resumer's spelling or any of Slurm's."""

from __future__ import annotations

import contextlib
import re

from resumer.job import values
from resumer.job.spec import Job
from resumer.job.values import Gpus

_RESOURCE = re.compile(r"(?:gres[/:])?gpu(?:[:=](.*))?", re.IGNORECASE)
_COUNTED = ("gpus", "gpus-per-task")


def are_wanted(job: Job) -> bool:
    return bool(per_node(job)) or any(
        _count(job.slurm.get(name, "0")) for name in ("gpus", "gpus-per-socket")
    )


def per_node(job: Job) -> Gpus | None:
    """Return a node's GPUs, or None if there are none, or if only Slurm can tell how many."""
    in_gres = _among(job.slurm.get("gres", ""))
    if in_gres is not None:
        return in_gres
    if count := per_rank(job):
        return Gpus(count * job.procs_per_node, count.kind)
    if total := _count(job.slurm.get("gpus", "")):
        even = job.nodes.least == job.nodes.most and total % job.nodes.most == 0
        return Gpus(total // job.nodes.most, total.kind) if even else None
    return job.gpus_per_node


def per_rank(job: Job) -> Gpus | None:
    """Return the GPUs that the job asks for per task. Slurm sees one task per node, but the user means a rank."""
    return _count(job.slurm.get("gpus-per-task", "")) or _among(job.slurm.get("tres-per-task", ""))


def sbatch_options(job: Job, model: str | None = None) -> dict[str, str | None]:
    """Return the options that replace the job's own, with None to leave one out. `model` narrows any GPU to that."""
    count = per_node(job)
    if not count:
        return {}
    count = Gpus(count, model or count.kind)
    if _among(job.slurm.get("gres", "")) is not None:
        rest = [
            resource for resource in job.slurm["gres"].split(",") if not _RESOURCE.fullmatch(resource.strip())
        ]
        return {"gres": ",".join([f"gpu:{count}", *rest])} if model else {}
    others = [
        resource
        for resource in job.slurm.get("tres-per-task", "").split(",")
        if not _RESOURCE.fullmatch(resource)
    ]
    return {**dict.fromkeys(_COUNTED), "tres-per-task": ",".join(others) or None, "gpus-per-node": str(count)}


def cpus_per_node(job: Job) -> int:
    """Return a node's CPUs. sbatch refuses cpus-per-gpu beside our cpus-per-task, so that is worked in here."""
    by_gpu = int(job.slurm.get("cpus-per-gpu", 0)) * (per_node(job) or job.procs_per_node)
    return max(job.procs_per_node * job.cpus_per_proc, by_gpu)


def _among(resources: str) -> Gpus | None:
    matches = (_RESOURCE.fullmatch(resource.strip()) for resource in resources.split(","))
    specs = [match[1] or "1" for match in matches if match]
    counts = [count for count in map(_count, specs) if count is not None]
    counts = counts or [Gpus(1, spec) for spec in specs]  # A type with no number
    if not counts:
        return None
    return counts[0] if len(counts) == 1 else Gpus(sum(counts))


def _count(text: str) -> Gpus | None:
    with contextlib.suppress(ValueError):
        return values.gpus(text.replace("=", ":"))
    return None
