"""Support ranks that plain `srun` or submitit has started, one task each, with no torchrun and no lead."""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
import xxhash

from resumer.errors import ResumerError
from resumer.ipc import network, processes
from resumer.log import log
from resumer.patches import bound_store


def _submitit() -> Any:
    """Return submitit's description of this job, or None unless submitit has started the process."""
    main_spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    started = getattr(main_spec, "name", "").startswith("submitit.")
    return sys.modules["submitit"].JobEnvironment() if started else None


def launcher_name() -> str | None:
    """Return "srun" or "submitit" if each rank is a task of its own, and else None."""
    if "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_PTY_PORT" in os.environ:
        return None
    if _submitit():
        return "submitit"
    return "srun" if processes.is_task() else None


def slurm_job() -> str | None:
    if not launcher_name() or not processes.is_task():
        return None
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}" if task else os.environ["SLURM_JOB_ID"]


def array_task() -> str | None:
    """Return the task's number in a job array, except under submitit, which gives each task a folder itself."""
    return None if _submitit() else os.environ.get("SLURM_ARRAY_TASK_ID")


@dataclass(frozen=True)
class Call:
    """The function that submitit runs."""

    digest: str
    """A digest of its name and arguments."""
    run_dir: Path
    """Named after the job's id, which outlasts its requeues."""
    others: str
    """A pattern for the run directories of the executor's other jobs."""


@functools.cache
def submitit_call() -> Call | None:
    """Return what submitit runs in this job, or None unless submitit has started the process."""
    job = _submitit()
    if not job:
        return None
    delayed = sys.modules["submitit.core.utils"].DelayedSubmission.load(job.paths.submitted_pickle)
    function = delayed.function
    named = (function.__module__, function.__qualname__) if inspect.isfunction(function) else function
    described = sys.modules["cloudpickle"].dumps((named, delayed.args, delayed.kwargs))
    folder = Path(job.paths.folder)
    parts = ["*" if job.job_id in part else glob.escape(part) for part in folder.parts]
    return Call(
        xxhash.xxh3_64_hexdigest(described), folder / f"{job.job_id}_run", os.path.join(*parts, "*_run")
    )


def meet() -> object | None:
    """Set torchrun's variables from the launcher's. What the script has set stays.

    Returns the store at which the ranks meet, unless torch is to find it by those variables.
    """
    if not launcher_name() or "RANK" in os.environ:
        return None
    env = os.environ
    job = _submitit()
    if job and job.cluster != "slurm":
        rank = job.global_rank
        size = job.num_tasks
        local_rank = job.local_rank
        node = 0
        nodes = 1
        number = int(job.job_id)
    else:
        keys = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID", "STEP_NUM_NODES")
        rank, size, local_rank, node, nodes = (int(env[f"SLURM_{key}"]) for key in keys)
        number = 16 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])
    if size == 1:
        return None
    network.allow_many_sockets()
    variables = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": node,
        "LOCAL_WORLD_SIZE": (size + nodes - 1) // nodes,
        "MASTER_PORT": 10000 + number % 20011,  # Below the ports that Linux hands out by itself.
    }
    for key, value in variables.items():
        env.setdefault(key, str(value))
    if "MASTER_ADDR" in env or dist.is_initialized():
        return None
    return _store(int(env["MASTER_PORT"]), nodes, local_rank)


def _store(port: int, nodes: int, local_rank: int) -> object:
    """Serve or join the ranks' store. The first task of the first listed node serves, which need not be task 0."""
    host = address = "127.0.0.1"
    serves = local_rank == 0
    if nodes > 1:
        host = _output(["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]).split()[0]
        serves &= os.environ["SLURMD_NODENAME"] == host
        interface = network.of_this_node(os.environ)
        if interface.names:
            os.environ[network.GLOO] = interface.names
        address = network.of_this_node({}).address  # The others know this node only by its name.
    os.environ["MASTER_ADDR"] = host
    if serves:
        return bound_store.serve(address, port)
    return dist.TCPStore(host, port, timeout=timedelta(minutes=30))  # type: ignore[attr-defined]


def ask_slurm(what: str, run: Path) -> str:
    """Put a question to Slurm from a process of its own: the ranks do not load the code that talks to it."""
    return _output([sys.executable, "-m", "resumer.schedulers.slurm.own_job", what, str(run)]).strip()


def requeue_by_submitit(handler: Any) -> bool:
    """Call submitit's own handler, now that the checkpoint is committed. Return whether it has requeued the job.

    At the time limit it refuses a function that has no `checkpoint` method.
    """
    try:
        handler(signal.SIGUSR2, None)
    except SystemExit as leaving:
        # Its local executor goes by the exit status.
        if not processes.is_task() and isinstance(leaving.code, int):
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(leaving.code)
    except Exception as error:
        log.info(f"submitit did not requeue the job: {error}")
        return False
    return True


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
