"""What a job is. Each field declares its key once: for the reader, the printer and the JSON Schema."""

from __future__ import annotations

import math
import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from resumer.job import values
from resumer.job.values import Every, Gpus, Nodes

CHANGES = ("args", "seed", "batch_size", "dataset_length", "tracked", "hyperparameters")

Shape = Literal["scalar", "words", "lines", "table", "section", "sweep"]


@dataclass(frozen=True)
class Key:
    """How one key of a job file is documented, read and shown."""

    help: str
    parse: Callable[..., Any] = values.word
    show: Callable[[Any], Any] = lambda value: value
    shape: Shape = "scalar"


def _key(default: Any, *args: Any, **kwargs: Any) -> Any:
    factory = default if callable(default) else lambda: default
    return field(default_factory=factory, metadata={"key": Key(*args, **kwargs)})


def _path(text: str) -> Path:
    try:
        return Path(values.word(text)).expanduser()
    except RuntimeError:
        raise ValueError("expected a path, but no user has that home directory") from None


@dataclass(frozen=True)
class Checkpointing:
    every: Every = _key(Every(), "auto, 10m, 500 steps or never.", values.every, str)
    memory: Every = _key(
        Every(seconds=math.inf),
        "How often to save to the nodes' memory: 5s, 20 steps or auto.",
        values.every,
        str,
    )
    keep: int = _key(3, "How many of the newest checkpoints to keep.", values.positive)
    keep_every: int | None = _key(None, "Also save and keep every Nth step.", values.steps)
    keep_best: str | None = _key(None, "Also keep the best by a logged value: min val_loss.", values.best)
    background: bool = _key(True, "Write periodic checkpoints while training goes on.", values.switch)


@dataclass(frozen=True)
class Preemption:
    signal: str = _key("USR2", "The signal that warns of the time limit.", values.stop_signal)
    warning: float = _key(
        120.0, "How long before the time limit to stop.", values.positive_duration, values.show_duration
    )


@dataclass(frozen=True)
class Divergence:
    watch: str | None = _key(None, "A logged value to watch for a spike, such as loss.")
    factor: float = _key(
        5.0, "A spike is more than so many times the median of the last 100 values.", values.factor
    )
    patience: int = _key(
        20, "After so many values in a row that high, it has not recovered.", values.positive
    )
    max_skips: int = _key(10, "How often `on_divergence: skip` may skip in a run.", values.whole)


@dataclass(frozen=True)
class AfterCheckpoint:
    script: Path | None = _key(None, "A script to run for checkpoints, as a job of its own.", _path, str)
    args: tuple[str, ...] = _key(
        (), "Its arguments, with <checkpoint>, <step> and <result>.", str, shape="words"
    )
    every: int | None = _key(None, "Which checkpoints: 1000 steps.", values.steps)
    backlog: int = _key(8, "The most of these jobs that may be queued or running.", values.positive)
    nodes: int = _key(1, "Its nodes.", values.positive)
    procs_per_node: int = _key(
        1, "With more than one process in all, it runs under torchrun.", values.positive
    )
    gpus_per_node: Gpus | None = _key(None, "Its GPUs.", values.gpus, str)
    cpus_per_proc: int = _key(1, "Its CPUs.", values.positive)
    memory: int | None = _key(None, "Its memory.", values.size, values.show_size)
    time: float | None = _key(
        None, "Its time limit. Default: the job's.", values.time_limit, values.show_time_limit
    )
    slurm: dict[str, str] = _key(dict, "sbatch options, beside the job's.", shape="table")


@dataclass(frozen=True)
class Code:
    snapshot: bool = _key(True, "Run a copy of the code, taken at the first submit.", values.switch)
    root: Path | None = _key(None, "The folder to copy.", _path, str)
    exclude: tuple[str, ...] = _key((), "More patterns to leave out, as in .gitignore.", shape="lines")
    max_size: int = _key(100 * 1024**2, "The most that the copy may hold.", values.size, values.show_size)


@dataclass(frozen=True)
class Job:
    """A job file's keys. After `load`, paths are absolute and defaults are filled in."""

    name: str = _key("", "The run's name. Default: the job file's stem.")
    script: Path | None = _key(
        None, "The training script, or the name of an installed console script.", _path, str
    )
    module: str | None = _key(None, "A module to run in place of a script. It may be installed.")
    command: str | None = _key(None, "A shell line that starts the ranks itself, in place of a script.", str)
    sbatch: tuple[str, ...] = _key(
        (),
        "Set by `resumer sbatch`: sbatch's options. `command` is then the whole script.",
        str,
        shape="words",
    )
    args: tuple[str, ...] = _key((), "The script's arguments, passed as typed.", str, shape="words")
    port: tuple[str, ...] = _key(
        (),
        "true has resumer find and hold the script's loops. Or the loops to hold, as FILE:LINE.",
        values.port,
        shape="words",
    )
    log: tuple[str, ...] = _key(
        (), "Variables of the script to record, such as loss or self.best.", values.variable, shape="words"
    )
    workdir: Path = _key(Path, "Where the script runs. Default: the job file's folder.", _path, str)
    run_dir: Path = _key(Path, "The run directory. Default: runs/NAME.", _path, str)
    nodes: Nodes = _key(Nodes(), "A number of nodes, or a range such as 1-3.", values.nodes, str)
    procs_per_node: int = _key(0, "Ranks per node. Default: gpus_per_node, else 1.", values.positive)
    gpus_per_node: Gpus | None = _key(None, "GPUs per node: 4, or a100:4.", values.gpus, str)
    hardware: str = _key(
        "same",
        "same asks Slurm for the model of GPU that the run has trained on. any takes what is free.",
        lambda t: values.choice(t, "same", "any"),
    )
    cpus_per_proc: int = _key(1, "CPUs per rank.", values.positive)
    memory: int | None = _key(None, "Memory per node, such as 64G.", values.size, values.show_size)
    time: float | None = _key(None, "The limit of one attempt.", values.time_limit, values.show_time_limit)
    env: dict[str, str] = _key(dict, "Environment variables for the ranks.", shape="table")
    setup: tuple[str, ...] = _key((), "Shell lines to run first.", shape="lines")
    python: str | None = _key(None, "The ranks' Python: a path, or a name that is looked up after setup.")
    container: tuple[str, ...] = _key((), "A command that torchrun runs inside.", str, shape="words")
    network_interface: str | None = _key(None, "The interface for gloo and NCCL.")
    checkpoint: Checkpointing = _key(Checkpointing, "When to save and what to keep.", shape="section")
    after_checkpoint: AfterCheckpoint = _key(
        AfterCheckpoint, "Evaluate checkpoints beside training.", shape="section"
    )
    mirror: str | None = _key(
        None, "A second home for the run: s3://bucket/prefix, gs://, az:// or a folder.", values.mirror
    )
    preemption: Preemption = _key(Preemption, "How the time limit is announced.", shape="section")
    code: Code = _key(Code, "The copy of the code that the job runs.", shape="section")
    on_divergence: str = _key(
        "stop",
        "If a run diverges in a replay too: stop, or skip the offending batches. ignore turns the watching off.",
        lambda t: values.choice(t, "stop", "skip", "ignore"),
    )
    divergence: Divergence = _key(
        Divergence, "What counts as divergence, beside weights that are not finite.", shape="section"
    )
    retries: int = _key(3, "Restarts in a row after failures with no new checkpoint.", values.whole)
    restart: str = _key(
        "warm",
        "warm forks the ranks from a process that has imported torch, if the script allows. cold never does.",
        lambda t: values.choice(t, "warm", "cold"),
    )
    hang_timeout: float | None = _key(
        None, "How long without a step is a hang: auto, off or 10m.", values.timeout, values.show_duration
    )
    allow_changes: tuple[str, ...] = _key(
        (),
        f"What may change on a resume: {', '.join(CHANGES)}.",
        lambda t: values.choice(t, *CHANGES),
        shape="words",
    )
    ignore: tuple[str, ...] = _key(
        (),
        "Variables and paths that training does not depend on: not saved, checked or taken back.",
        shape="words",
    )
    prove: bool = _key(True, "On a stop, train one step more, for the resume to compare with.", values.switch)
    reduction: str = _key(
        "backend",
        "Who orders the sum of gradients: backend, or ordered for the same bits on any nodes.",
        lambda t: values.choice(t, "backend", "ordered"),
    )
    logical_ranks: int | None = _key(None, "A world size that holds on any number of nodes.", values.positive)
    resize: str = _key(
        "refuse",
        "On a changed world size: refuse or inexact.",
        lambda t: values.choice(t, "refuse", "inexact"),
    )
    notify: tuple[str, ...] = _key((), "A command that gets events as JSON.", str, shape="words")
    profile: str | None = _key(None, "A named profile from the site's or the user's defaults.")
    slurm: dict[str, str] = _key(dict, "Any other sbatch option.", shape="table")
    srun: dict[str, str] = _key(dict, "Options for srun, such as those of pyxis.", shape="table")

    @property
    def world_size(self) -> int:
        """The number of processes when every node that the job may use is free."""
        return self.nodes.most * self.procs_per_node

    @property
    def is_ported(self) -> bool:
        return bool(self.command) or self.port not in ((), ("false",))

    @property
    def own_script(self) -> Path | None:
        """The script, unless that is the bare name of an installed console script."""
        return self.script if self.script and self.script.is_absolute() else None


def console_script(name: str) -> str | None:
    """Return the path of the Python script that pip has installed under this name, if there is one."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        return None
    with open(path, "rb") as file:
        start = file.read(1024)
    return path if start.startswith(b"#!") and b"python" in start else None


def _keys_of(section: Any = Job, prefix: str = "") -> dict[str, Key]:
    found = {}
    for item in fields(section):
        found[prefix + item.name] = key = item.metadata["key"]
        if key.shape == "section":
            found.update(_keys_of(item.default_factory, f"{prefix}{item.name}."))
    return found


KEYS = {**_keys_of(), "sweep": Key("Several runs from one file.", shape="sweep")}
"""Every key of a job file, by its dotted name."""
