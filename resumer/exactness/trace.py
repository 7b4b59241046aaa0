"""What `resumer verify`, `debug` and `diff`, and the ranks that they watch, have to agree on."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from typing import NamedTuple

from resumer.rundir import files

ENV_PROBE = "RESUMER_PROBE"

STAGES = (
    "batch",
    "random generator",
    "local gradient",
    "reduced gradient",
    "weights",
    "optimizer state",
    "tracked state",
    "logged value",
)
"""In the order in which a difference spreads within one step."""

SUSPECTS = "other generator"


@dataclass(frozen=True)
class Replay:
    """What the ranks do in a replay of another run."""

    step: int
    debug_rank: int | None = None
    """The rank whose debugger opens as the step begins."""
    expects_failure: bool = False
    """The script is to fail in the step, or just after it."""
    traced_from: int | None = None
    """From this step on every event is recorded, and the replay ends after `step`."""
    run_dir: str = ""
    folder: str = "."
    """Where the script runs, from the job's workdir."""
    mark: tuple[int, int] = (0, 0)
    """The moment as of which the script sees that run's files."""


class Event(NamedTuple):
    """One value that a replayed step has used or computed."""

    stage: str
    name: str
    digest: str


@dataclass(frozen=True)
class TracePlan:
    """What the ranks do to themselves."""

    steps: int
    epoch_batches: int
    stop_at: int | None = None
    stop_after_epoch: bool = False
    save_at: int | None = None
    kill_at: int | None = None
    pause_at: int | None = None
    timed_steps: int = 0
    """After `steps`: so many more with deterministic kernels, and as many without."""
    replay: Replay | None = None
    """With one, the other fields do not count."""


def plan_of_this_rank() -> TracePlan | None:
    text = os.environ.get(ENV_PROBE)
    return files.build_record(TracePlan, json.loads(text), ENV_PROBE) if text else None


@dataclass(frozen=True)
class Timing:
    """timing.json in the attempt's folder: the least seconds that a step took."""

    deterministic: float
    otherwise: float


@dataclass(frozen=True)
class Value:
    """What a trace keeps of a tensor or a number."""

    digest: str
    samples: list[float] = field(default_factory=list)
    total: float = 0.0


@dataclass(frozen=True)
class TracedStep:
    """One line of a trace file."""

    step: int
    rank: int
    stages: dict[str, dict[str, Value]]
