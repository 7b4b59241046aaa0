"""This process's place among the ranks, by what its launcher has said. A script may change those variables later."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

_SPECIAL_STEPS = 2**32 - 16
"""From this id on, a step is the batch script or an interactive shell."""


class Place(NamedTuple):
    rank: int
    size: int


def is_launched() -> bool:
    """Return whether torchrun or its like has started the process."""
    return all(os.environ.get(name, "").isdecimal() for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def is_task() -> bool:
    """Return whether the process is in a step that srun has started."""
    return "SLURM_STEP_NUM_TASKS" in os.environ and int(os.environ.get("SLURM_STEP_ID", 0)) < _SPECIAL_STEPS


@functools.cache
def current() -> Place:
    if is_launched():
        return Place(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    if is_task():
        return Place(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"]))
    return Place(0, 1)
