"""Ranks that plain `srun` or submitit has started, one task each, with no torchrun and no lead."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from resumer.errors import ResumerError
from resumer.log import log

_SPECIAL_STEPS = 2**32 - 16
"""From this id on, a step is the batch script or an interactive shell."""


def _submitit() -> Any:
    """Its description of this job, if it has started the process."""
    started = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "").startswith(
        "submitit."
    )
    return sys.modules["submitit"].JobEnvironment() if started else None


def _in_step() -> bool:
    return "SLURM_STEP_NUM_TASKS" in os.environ and int(os.environ.get("SLURM_STEP_ID", 0)) < _SPECIAL_STEPS


def name() -> str | None:
    """srun or submitit, if each rank is a task of its own."""
    if "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_PTY_PORT" in os.environ:
        return None
    return "submitit" if _submitit() else "srun" if _in_step() else None


def slurm_job() -> str | None:
    if not name() or not _in_step():
        return None
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}" if task else os.environ["SLURM_JOB_ID"]


def default_run_dir() -> Path | None:
    """submitit's jobs have no script of their own. A job's id outlasts its requeues."""
    job = _submitit()
    return Path(job.paths.folder, f"{job.job_id}_run") if job else None


def set_variables() -> None:
    """Those of torchrun, from the launcher's. What the script has set stays."""
    if not name() or "RANK" in os.environ:
        return
    env, job = os.environ, _submitit()
    if job and job.cluster != "slurm":
        rank, size, local, node, nodes = job.global_rank, job.num_tasks, job.local_rank, 0, 1
        host, number = "127.0.0.1", int(job.job_id)
    else:
        names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID", "STEP_NUM_NODES")
        rank, size, local, node, nodes = (int(env[f"SLURM_{each}"]) for each in names)
        hosts = (
            _output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]])
            if nodes > 1
            else "127.0.0.1"
        )
        host, number = hosts.split()[0], 16 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])
    if size > 1:
        found = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": -(-size // nodes)}
        # Below the ports that Linux hands out by itself.
        for key, value in {
            **found,
            "GROUP_RANK": node,
            "MASTER_ADDR": host,
            "MASTER_PORT": 10000 + number % 20011,
        }.items():
            env.setdefault(key, str(value))


def ask_slurm(what: str, run: Path) -> str:
    """In a process of its own: the ranks do not load the code that talks to Slurm."""
    return _output([sys.executable, "-m", "resumer.schedulers.slurm.own_job", what, str(run)]).strip()


def requeue_by_submitit(handler: Any) -> None:
    """Call submitit's own handler, now that the checkpoint is committed. Its rules for time limits hold."""
    try:
        handler(signal.SIGUSR2, None)
    except SystemExit as leaving:
        if not _in_step() and isinstance(leaving.code, int):  # Its local executor goes by the exit status.
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(leaving.code)
    except Exception as error:
        raise ResumerError(f"submitit did not requeue the job: {error}") from None


def _output(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise ResumerError(f"cannot run {command[0]}: {error.strerror}.") from None
    if done.returncode:
        raise ResumerError(done.stderr.strip())
    for line in done.stderr.splitlines():
        log.info(line.removeprefix("resumer: "))
    return done.stdout
