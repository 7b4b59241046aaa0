"""Translate a job into what its nodes and ranks are told."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import xxhash

from resumer.errors import Damaged
from resumer.ipc import network
from resumer.job import gpus, secrets
from resumer.job.spec import Job
from resumer.rundir import code_snapshot, loops
from resumer.rundir.layout import RunDir, token
from resumer.rundir.records import Attempt, Launch, Settings
from resumer.schedulers.base import Allocation
from resumer.supervisor import environment


def plan(job: Job, run: RunDir, record: Attempt, allocation: Allocation) -> Launch:
    root = code_snapshot.root_of(job) if job.code.snapshot else None
    entry = job.own_script or job.workdir
    if root:
        entry = run.code / entry.relative_to(root) if entry.is_relative_to(root) else run.code
    # The thread count changes results, so it must not depend on the node that an attempt lands on.
    env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(job.cpus_per_proc))}
    if job.sbatch:  # The script's own launcher decides that.
        env = {}
    # Otherwise the order of a set of strings, and so of a vocabulary built from one, differs in each attempt.
    env["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or "0"
    env |= interface_variables(job, on_slurm=bool(allocation.job_id))
    own = secrets.without_hidden(job.env)
    identity = run.identity()
    trackers = _trackers(run, {**os.environ, **job.env})
    env |= trackers
    plain, expanded = environment.of_job(job, run)
    env |= plain
    grace, advice = allocation.grace()
    return Launch(
        nonce=token(),
        nodes=allocation.nodes,
        procs_per_node=job.procs_per_node,
        workdir=str(job.workdir),
        target=[*_target(job, entry), *job.args],
        import_from=str(entry.parent if job.own_script else entry),
        port=[name for name in job.port if name not in ("true", "false")],
        loops=loops.read(run.path) if job.is_ported else None,
        has_trained=bool(record.uses_resumer or record.history.step),
        starts_over=_starts_over(run, record),
        code_root=str(root) if root else None,
        env=env,
        expanded=expanded,
        is_resume=record.history.step > 0,
        seed=identity.seed if _repeats_seeds(job, run, record) else None,
        trackers=trackers,
        container=list(job.container),
        python=job.python,
        cold=job.restart == "cold",
        check_first=record.history.damage,
        name=None if run.older_ways().placeholders_are_text else identity.name,
        signal=job.preemption.signal,
        settings=Settings.of(
            job,
            env=own,
            grace=grace,
            grace_advice=advice,
            earlier_seconds=record.earlier_seconds,
            earlier_losses=record.earlier_losses,
            warn_only=record.history.warn_only,
            gpus=None if job.sbatch else gpus.are_wanted(job),
        ),
    )


def _starts_over(run: RunDir, record: Attempt) -> bool:
    first = run.attempt(1).record()
    return first is not None and first.series == record.series and not record.history.step


def _target(job: Job, script: Path) -> list[str]:
    if job.command:
        lines = [line.strip() for line in job.command.splitlines()]
        commands = [line for line in lines if line[:1] not in ("", "#")]
        return ["command", xxhash.xxh3_64_hexdigest(ascii([commands, job.env]).encode())]
    if job.module:
        return ["module", job.module]
    return ["script", str(script)] if job.own_script else ["installed", str(job.script)]


def interface_variables(job: Job, *, on_slurm: bool) -> dict[str, str]:
    """Return the variables that have gloo and NCCL use the job's `network_interface`."""
    if job.network_interface and on_slurm:
        return dict.fromkeys((network.GLOO, network.NCCL), job.network_interface)
    return {}


def _repeats_seeds(job: Job, run: RunDir, record: Attempt) -> bool:
    """Return False for a restart of a script that resumes by itself, which would draw the same batches again."""
    earlier = (run.attempt(number).record() for number in range(1, record.number))
    is_ours = job.is_ported or record.history.step > 0
    return record.number == 1 or is_ours or any(attempt and attempt.uses_resumer for attempt in earlier)


def _trackers(run: RunDir, given: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make all attempts one tracker run, unless the user has seen to that."""
    env: dict[str, str] = {}
    if given.keys().isdisjoint(("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID")):
        env |= {"WANDB_RUN_ID": run.identity().id, "WANDB_RESUME": "allow"}
    if "MLFLOW_RUN_ID" not in given:
        with contextlib.suppress(Damaged):
            earlier = (
                run.attempt(number).progress() for number in sorted(run.attempt_numbers(), reverse=True)
            )
            last = next((progress for progress in earlier if progress and progress.mlflow_run), None)
            if last and os.path.exists(last.mlflow_path or "/"):
                env["MLFLOW_RUN_ID"] = str(last.mlflow_run)
    return env
