"""What is refused in a job, and what gets a warning."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from resumer.errors import InputError
from resumer.job import gpus, placeholders, values
from resumer.job.document import YamlNode
from resumer.job.layers import Flat
from resumer.job.spec import Job

# sbatch options that resumer sets itself, and the key that governs each.
_OURS = {
    "nodes": "nodes",
    "ntasks": "procs_per_node",
    "ntasks-per-node": "procs_per_node",
    "cpus-per-task": "cpus_per_proc",
    "gpus-per-node": "gpus_per_node",
    "mem": "memory",
    "time": "time",
    "job-name": "name",
    "signal": "preemption.signal",
    "chdir": "workdir",
    "array": "sweep",
    "wrap": "script",
    "export": "env",
    **dict.fromkeys(("output", "error", "open-mode"), "run_dir"),
    **dict.fromkeys(("wait", "parsable", "quiet", "test-only", "no-kill", "clusters"), ""),
}
_OURS_IN_SRUN = {
    *("nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "export", "kill-on-bad-exit", "wait"),
    *("input", "output", "error", "label", "pty", "multi-prog"),
}
_NOT_WITH_COMMAND = ("script", "module", "python", "container", "srun", "checkpoint.memory")
_ONE_TASK = "Slurm sees one task on each node, so its ranks would share that task's GPUs. Remove it."
_HARMFUL = {
    "srun.unbuffered": "srun would cut resumer's messages into pieces. Remove it: the ranks' logs are not buffered.",
    **{f"{table}.{name}": _ONE_TASK for table in ("slurm", "srun") for name in ("gpu-bind", "tres-bind")},
    **dict.fromkeys(("srun.gpus-per-task", "srun.ntasks-per-gpu", "slurm.ntasks-per-gpu"), _ONE_TASK),
}
_TURNED_OFF = ("false", "no", "off", "none", "verbose,none")
_MOST_GPUS_PER_NODE = 16
_OUTPUT = re.compile(
    r"(?i)[-+]*([\w.-]*[_.-])?(o|out|output|outputs|save|log|logging|ckpt|checkpoint|checkpoints|results?|run)"
    r"[_.-]?(dir|path|file|folder|root)|--?(o|out|output)|\+*(out|output)"
)


def require_sound(job: Job, flat: Flat, path: Path) -> None:
    def fail(key: str, problem: str) -> InputError:
        return flat.get(key, YamlNode("", f"{path}:1")).error(key, problem)

    if not job.script and not job.module and not job.command:
        raise fail("script", "is missing. Add `script: train.py` or `module: package.train`.")
    if job.sbatch and not str(job.command).startswith("#!"):
        raise fail("sbatch", "is for `resumer sbatch` to set. Put sbatch's options under `slurm`.")
    for key in _NOT_WITH_COMMAND if job.command else ():
        if operator.attrgetter(key)(job) != operator.attrgetter(key)(Job()):
            raise fail(key, "does not apply where a command or an sbatch script starts the ranks. Remove it.")
    if job.script and job.module:
        raise fail("module", "script is set too. Keep one of them.")
    if job.module and not all(part.isidentifier() for part in job.module.split(".")):
        raise fail("module", f"found {job.module!r}, but expected a dotted name such as package.train.")
    if job.time and job.preemption.warning >= job.time:
        raise fail(
            "preemption.warning",
            f"{values.show_duration(job.preemption.warning)} is not shorter than the time limit of "
            f"{values.show_duration(job.time)}, so every attempt would stop as soon as it starts. "
            "Shorten the warning or raise time.",
        )
    if job.nodes.least != job.nodes.most and not job.logical_ranks and job.resize == "refuse":
        raise fail("nodes", "a range changes the world size. Set logical_ranks, or `resize: inexact`.")
    if job.logical_ranks and job.logical_ranks < job.world_size:
        raise fail("logical_ranks", f"must be at least the number of processes, which is {job.world_size}.")
    if job.logical_ranks and job.resize != "refuse":
        raise fail("resize", "a job with logical_ranks resizes exactly. Remove one of the two keys.")
    if job.gpus_per_node and job.procs_per_node > job.gpus_per_node:
        raise fail("procs_per_node", f"each rank needs a GPU, and gpus_per_node is {job.gpus_per_node}.")
    if job.workdir.is_relative_to(job.run_dir):
        raise fail("run_dir", "would hold the job's own folder. Give the run a folder of its own.")
    for name in job.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise fail(f"env.{name}", "is not a variable's name. Write `NAME: value`.")
    if not job.slurm.get("cpus-per-gpu", "1").isdecimal():
        raise fail("slurm.cpus-per-gpu", "expected a whole number.")
    per_node = gpus.per_node(job) or 0
    if gpus.per_rank(job) and job.procs_per_node > 1 and per_node > _MOST_GPUS_PER_NODE:
        key = "slurm.gpus-per-task" if "gpus-per-task" in job.slurm else "slurm.tres-per-task"
        raise fail(key, _per_task(job))
    refused = [str(fail(key, problem)) for key, problem in _refused_options(job)]
    if refused:
        raise InputError("\n".join(refused))


def _refused_options(job: Job) -> Iterator[tuple[str, str]]:
    for name in job.srun:
        if name in _OURS_IN_SRUN or not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            yield f"srun.{name}", "expected the long name of an srun option that resumer does not set itself."
    for name in job.slurm:
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            yield f"slurm.{name}", "expected the long name of an sbatch option, such as partition."
        elif name in _OURS:
            advice = f"Use the key {_OURS[name]}." if _OURS[name] else "Remove it."
            yield f"slurm.{name}", f"resumer needs this option for itself. {advice}"
    if job.slurm.get("requeue", "").lower() == "expedite":
        yield "slurm.requeue", "with expedite, Slurm would hold the job of a paused or failed run. Remove it."
    for table, options in (("slurm", job.slurm), ("srun", job.srun)):
        for name, text in options.items():
            if f"{table}.{name}" in _HARMFUL and text.lower() not in _TURNED_OFF:
                yield f"{table}.{name}", _HARMFUL[f"{table}.{name}"]


def _per_task(job: Job) -> str:
    return (
        f"a task is a rank here, so {job.procs_per_node} ranks ask for {int(gpus.per_node(job) or 0)} GPUs on "
        "each node. For a node's GPUs, use gpus_per_node."
    )


def warnings(job: Job) -> Iterator[str]:
    """Yield a warning for each thing that is allowed, but most likely not meant."""
    if (gpus.per_rank(job) or 0) > 1 and job.procs_per_node > 1:
        yield _per_task(job)
    exclusive = job.slurm.get("exclusive", "no").lower() not in _TURNED_OFF
    if exclusive and job.gpus_per_node is None and not gpus.are_wanted(job):
        yield (
            "the job takes whole nodes but names no GPUs, so it trains on their CPUs. Set gpus_per_node, "
            "to 0 if that is meant."
        )
    for text in () if job.sbatch else job.args:
        for name in filter(str.isupper, placeholders.variables_in(text)):
            yield f"the script gets ${name} in args as that very text. For the variable's value, write <env.{name}>."
    for name, text in job.env.items():
        if "$(" in text.replace("$$", ""):
            yield f"env.{name} has $(...), which stays text. Export the variable in a setup line instead."


def shared_outputs(members: Sequence[Job]) -> Iterator[str]:
    """Yield a warning for each path to which several members of a sweep would write."""
    seen = set()
    for member in members:
        for output in set(_outputs(member)):
            if output in seen:
                name, path = output
                yield f"members of the sweep share {name} {path}, and would overwrite each other. Use <run_dir> in it."
            seen.add(output)


def _outputs(job: Job) -> Iterator[tuple[str, str]]:
    following = zip(job.args, job.args[1:], strict=False)
    pairs = [(name, value) for name, value in following if name.startswith("-") and not value.startswith("-")]
    pairs += [(name, value) for name, _, value in (word.partition("=") for word in job.args) if value]
    for name, value in dict([*pairs, *job.env.items()]).items():  # The last of an option counts.
        if value and _OUTPUT.fullmatch(name) and not placeholders.PATTERN.search(value) and "${" not in value:
            yield name, value
