"""Check the arguments of `resumer.start`, and have the run built."""

from __future__ import annotations

import contextlib
import multiprocessing
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from resumer.errors import InputError
from resumer.job.spec import KEYS, Checkpointing, Job
from resumer.rundir.records import Settings
from resumer.training import bootstrap
from resumer.training.run import Run

_current: Run | None = None
_DEFAULTS = Job()


def current() -> Run | None:
    """Return this process's run, if it has one. A framework's adapter joins one that the script has started."""
    return _current


def start(
    seed: int | None = None,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    deterministic: bool | None = None,
    exact_reduction: bool = True,
    reduction: str = _DEFAULTS.reduction,
    reseed: bool = True,
    join_group: bool = True,
    allow_changes: Sequence[str] = (),
    every: str = str(_DEFAULTS.checkpoint.every),
    keep: int = _DEFAULTS.checkpoint.keep,
    logical_ranks: int | None = None,
    resize: str = _DEFAULTS.resize,
    prove: bool = _DEFAULTS.prove,
    on_divergence: str = _DEFAULTS.on_divergence,
) -> Run:
    """Begin or resume this script's run.

    Call it once, on every rank, before building the model. It joins the process group if there is none, checks
    the newest checkpoint, seeds Python, NumPy and torch, and takes over the stop signals.

    Args:
        seed: Shared by all ranks during set-up. In the loop each rank gets a stream of its own. By default one
            is drawn when the run is created.
        run_dir: The run directory. By default `runs/STEM` beside the script, and in a job array `runs/STEM-TASK`.
        deterministic: Exact resumes on a GPU need torch's deterministic kernels. By default a new run has them, and
            an operation that has none runs all the same. With True it raises. False leaves torch's switches alone.
        exact_reduction: Fix the order in which DDP adds gradients. Without it a resumed run drifts.
        reduction: With "ordered", sum DDP's gradients in a fixed tree, which gives the same bits on any nodes.
        reseed: With False, seed nothing and leave the script's random streams and data order as they are. The
            script then gives the numbers that it gives without resumer, and a resume replays the current pass.
        join_group: With False, make no process group. The script then sees only one that it makes itself.
        allow_changes: What may differ from the checkpoint, in addition to what the job file allows.
        every: How often to save: a duration such as "10m", "500 steps", "auto" or "never".
        keep: How many of the newest checkpoints to keep.
        logical_ranks: A world size that holds on any number of processes.
        resize: What to do about another world size: "refuse" or "inexact".
        prove: On a stop, train on up to the next optimizer step, for the resume to compare with.
        on_divergence: What to do if the weights turn NaN in a replay too: "stop", "skip" or "ignore".

    `run_dir` and the arguments from `every` on serve a script under plain `python`, `torchrun`, `srun` or
    submitit. Under `resumer submit` the job file sets them.

    Returns:
        The run, as this rank sees it.

    Raises:
        ResumerError: An argument is wrong, or going on would change or lose the run.

    Example:
        run = resumer.start(seed=0)
        model = DistributedDataParallel(Net().to(run.device))
    """
    global _current
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise InputError(
            "a child process has run the script again, up to resumer.start. "
            'Put the training under `if __name__ == "__main__":`.'
        )
    if _current:
        raise InputError(
            "resumer.start was called twice in this process. Pass the first `run` around instead."
        )
    allowed = [allow_changes] if isinstance(allow_changes, str) else allow_changes
    job = Job(
        checkpoint=Checkpointing(
            every=_parsed("checkpoint.every", every), keep=_parsed("checkpoint.keep", keep)
        ),
        allow_changes=tuple(_parsed("allow_changes", what) for what in allowed),
        logical_ranks=None if logical_ranks is None else _parsed("logical_ranks", logical_ranks),
        resize=_parsed("resize", resize),
        prove=_parsed("prove", prove),
        on_divergence=_parsed("on_divergence", on_divergence),
        reduction=_parsed("reduction", reduction),
    )
    if seed is not None and hasattr(seed, "__index__"):
        seed = operator.index(seed)
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**64):
        raise InputError(f"seed is {seed!r}, but must be a whole number from 0 to 2**64 - 1.")
    with contextlib.ExitStack() as patches:
        _current = bootstrap.build(
            patches,
            Settings.of(job),
            run_dir=None if run_dir is None else Path(os.path.abspath(run_dir)),
            seed=seed,
            deterministic=deterministic,
            exact_reduction=exact_reduction,
            reseed=bool(reseed),
            join_group=join_group,
        )
    return _current


def _parsed(key: str, given: object) -> Any:
    """Parse an argument as the job file's key of the same meaning is parsed."""
    try:
        return KEYS[key].parse(str(given))
    except ValueError as error:
        raise InputError(f"resumer.start got {key.rpartition('.')[2]}={given!r}, but {error}.") from None
