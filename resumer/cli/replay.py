"""`resumer debug`, and the replay behind it and `diff`: run some steps of a run again, in a scratch run beside it.

The run, its files and its tracker are only read.
"""

from __future__ import annotations

import contextlib
import glob
import math
import os
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from resumer.checkpoint import check
from resumer.checkpoint.format.manifest import DiskFolder
from resumer.cli import foreground
from resumer.control import fork, trial
from resumer.control.find import find_run
from resumer.errors import InputError
from resumer.exactness.trace import Replay, TracePlan
from resumer.files import history
from resumer.job import gpus, secrets
from resumer.job.load import load_recorded
from resumer.job.spec import Checkpointing, Job
from resumer.job.values import Every, Gpus, Nodes
from resumer.reports.text import aside
from resumer.rundir import code_snapshot, layout, loops, rollbacks, terminal
from resumer.rundir.enums import Action, Reason
from resumer.rundir.layout import RunDir, token
from resumer.rundir.records import Attempt, Submission
from resumer.schedulers.local import nodes_of_salloc


def debug_command(arguments: Namespace) -> int:
    """Replay a run up to a step, and open the debugger there."""
    run = find_run(arguments.run)
    if arguments.step is not None and arguments.step < 1:
        raise InputError("--step counts from 1.")
    plan = Replay(arguments.step, debug_rank=0) if arguments.step else plan_for_failure(run)
    if arguments.rank is not None:
        plan = replace(plan, debug_rank=arguments.rank)
    with prepared(run, plan, refresh_code=arguments.refresh_code) as job:
        aside(describe(run, plan.step))
        is_interrupted = foreground.run(job, is_replay=True)
        scratch = RunDir(job.run_dir)
        if is_interrupted or any(terminal.is_claimed(scratch.attempt(n)) for n in scratch.attempt_numbers()):
            return 0
        last = scratch.last_record()
        aside(
            f"error: the replay ended before the debugger could open. {(last and last.error) or ''}".strip()
        )
        return 1


def last_training(run: RunDir) -> Attempt:
    """Return the newest attempt that has come to the loop."""
    for attempt in map(run.attempt, reversed(run.attempt_numbers())):
        record = attempt.record()
        progress = attempt.progress()
        if record and progress and progress.loop_entered:
            return record
    raise InputError(f"{run.path} has not trained, so there is no step to replay.")


def plan_for_failure(run: RunDir) -> Replay:
    """Return the plan that leads to the crash or the divergence that has ended the run."""
    last = last_training(run)
    faults = rollbacks.read(run).rollbacks
    if last.reason == Reason.DIVERGED and faults:
        return Replay(faults[-1].step, debug_rank=faults[-1].rank or 0)
    if last.reason not in (Reason.CRASHED, Reason.HUNG, Reason.REFUSED):
        raise InputError(f"{run.path} has not failed in its loop. Say where to stop, with --step N.")
    step = (last.end_step or 0) + 1
    if last.reason == Reason.REFUSED or "Traceback" in (last.error or ""):
        return Replay(step, expects_failure=True)
    return Replay(step, debug_rank=last.failed_rank or 0)  # A hang or a kill leaves nothing to look at.


def start_of(run: RunDir, step: int) -> DiskFolder | None:
    """Return the newest checkpoint before a step, or None if the replay has to begin with the run."""
    older = [folder for folder in check.candidates(run.checkpoints) if folder.step < step]
    origin = run.identity().forked_from
    first = next(filter(None, (run.attempt(number).progress() for number in run.attempt_numbers())), None)
    if not older and (origin or (first and first.start_step)):
        elsewhere = f"Replay its parent, {origin.run_dir}, or choose" if origin else "Choose"
        raise InputError(
            f"{run.path} has no checkpoint before step {step}, and did not begin at step 0.\n"
            f"{elsewhere} a step after one that `resumer checkpoints` lists. checkpoint.keep_every keeps older ones."
        )
    return older[0] if older else None


def describe(run: RunDir, step: int, first: int | None = None) -> str:
    start = start_of(run, first or step)
    count = step - 1 - (start.step if start else 0)
    where = (
        f"its checkpoint of step {start.step}" if start else "its start, since no checkpoint is old enough"
    )
    return f"{run.identity().name} has {count} step{'s' * (count != 1)} to replay before step {step}, from {where}."


@contextlib.contextmanager
def prepared(run: RunDir, plan: Replay, *, refresh_code: bool = False) -> Iterator[Job]:
    """Make the scratch run, and yield its job, ready for `submit.start_here`."""
    job = _job_of(run)
    if (plan.debug_rank or 0) not in range(job.world_size):
        raise InputError(f"there is no rank {plan.debug_rank}: the run has ranks 0 to {job.world_size - 1}.")
    last = last_training(run)
    if last.action == Action.COMPLETE and plan.step > (last.end_step or 0):
        raise InputError(f"there is no step {plan.step}: the run is complete, at step {last.end_step}.")
    source = start_of(run, plan.traced_from or plan.step)
    manifest = source.manifest() if source else None
    mark = history.mark_of(manifest.attempt, manifest.audit) if manifest else history.BEGINNING
    found = loops.read(run.path)
    inside = found.program.folder if found and found.program else "."
    plan = replace(plan, run_dir=str(run.path), folder=inside, mark=mark)
    with trial.scratch(run.path, "replay") as folder:
        try:
            job = trial.job_for(job, folder, TracePlan(0, 0, replay=plan))
            fork.fill(RunDir(folder), run, source, job, is_changed=refresh_code, refresh_code=refresh_code)
            RunDir(folder).write_submission(Submission(token(), layout.new_ticket(), "local", time.time()))
            yield replace(job, env=secrets.without_hidden(job.env))
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _job_of(run: RunDir) -> Job:
    if not run.job_file.exists():
        raise InputError(f"{run.path} was started without a job file, so resumer cannot start its script.")
    job = load_recorded(run.job_file)
    last = last_training(run)
    nodes = max(1, len(last.nodes))
    if job.command:
        job = _with_program(job, run, last, nodes)
    _require_room(job, nodes)
    return replace(
        job,
        nodes=Nodes(nodes, nodes),
        checkpoint=Checkpointing(Every(seconds=math.inf)),
        on_divergence="ignore",
        hang_timeout=math.inf,
        time=None,
        prove=False,
    )


def _with_program(job: Job, run: RunDir, last: Attempt, nodes: int) -> Job:
    """Return a job that starts the program of a user's own script directly. None of its shell lines runs."""
    found = loops.read(run.path)
    assert found and found.program, "the run has trained"
    name = found.program.words[0]
    newest = check.newest_manifest(run.checkpoints)
    args = newest.started_with["args"] if newest else found.program.words[1:]
    path = Path(os.path.normpath(job.workdir / found.program.folder / name))
    is_module = all(part.isidentifier() for part in name.split(".")) and not name.endswith(".py")
    if not path.is_file() and not is_module:
        raise InputError(f"the run's program, {path}, is not there, so it cannot be started here.")
    return replace(
        job,
        command=None,
        code=replace(job.code, root=code_snapshot.root_of(job)),
        sbatch=(),
        script=path if path.is_file() else None,
        module=None if path.is_file() else name,
        args=tuple(args),
        port=job.port or ("true",),
        procs_per_node=last.processes // nodes,
        gpus_per_node=Gpus(last.gpus // nodes) if last.gpus else None,
    )


def _require_room(job: Job, nodes: int) -> None:
    per_node = int(gpus.per_node(job) or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    here = (
        len(glob.glob("/dev/nvidia[0-9]*"))
        if visible is None
        else len(list(filter(None, visible.split(","))))
    )
    if nodes_of_salloc() < nodes and here < per_node * nodes:
        raise InputError(
            f"the run's ranks need {per_node * nodes} GPUs, and this machine has {here}. Run the command inside:\n"
            f"  salloc --nodes {nodes} --gpus-per-node {per_node} --cpus-per-task {gpus.cpus_per_node(job)}"
        )
