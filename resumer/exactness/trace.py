"""What `resumer verify` and the ranks that it watches have to agree on."""

from __future__ import annotations

from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class Timing:
    """timing.json in the attempt's folder: the least seconds that a step took."""

    deterministic: float
    otherwise: float


@dataclass(frozen=True)
class Value:
    digest: str
    samples: list[float] = field(default_factory=list)
    total: float = 0.0


@dataclass(frozen=True)
class TracedStep:
    """One line of a trace file."""

    step: int
    rank: int
    stages: dict[str, dict[str, Value]]
