"""Slurm's variables as each rank would have them if `srun` had started it as a task.

Slurm starts only one task on each node, the supervisor, so the ranks inherit values that describe that.
"""

from __future__ import annotations

import json
import os

from resumer.schedulers.base import ENV_SHELLS_SLURM

OF_A_RANK = (
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_TASK_PID", "SLURM_CPUS_PER_TASK"),
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS"),
)
"""The variables that begin so have other values in a rank than in its supervisor."""


def set_own() -> None:
    """Give this rank its values, from torchrun's. A run that has nothing to do with Slurm gets none."""
    env = os.environ
    env.update(json.loads(env.pop(ENV_SHELLS_SLURM, "{}")))
    if "SLURM_PROCID" not in env:
        return
    node = int(env["GROUP_RANK"])
    nodes = int(env["GROUP_WORLD_SIZE"])
    per_node = int(env["LOCAL_WORLD_SIZE"])
    layout = f"{per_node}(x{nodes})" if nodes > 1 else per_node
    values = {
        "PROCID": env["RANK"],
        "LOCALID": env["LOCAL_RANK"],
        "NODEID": node,
        "GTIDS": ",".join(str(node * per_node + local) for local in range(per_node)),
        "TASK_PID": os.getpid(),
        "NTASKS_PER_NODE": per_node,
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), env["WORLD_SIZE"]),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), layout),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"), nodes),
    }
    if "SLURM_CPUS_PER_TASK" in env:
        values["CPUS_PER_TASK"] = max(1, int(env["SLURM_CPUS_PER_TASK"]) // per_node)
    env.update({f"SLURM_{name}": str(value) for name, value in values.items()})
