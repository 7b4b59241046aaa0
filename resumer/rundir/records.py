"""The records in a run directory. Each has one writer, and none grows with the length of the run."""

from __future__ import annotations

from dataclasses import dataclass, field

FORMAT = 1

FINAL_STATES = {"complete": "completed", "fail": "failed", "pause": "paused", "cancel": "cancelled"}
"""The state in which each final action leaves a run."""


@dataclass(frozen=True)
class Identity:
    """run.json: written once."""

    format: int
    id: str
    name: str
    created: float
    seed: int
    """Used when the script gives none."""


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    born: str
    """Tells the process from a later one with the same id."""


@dataclass(frozen=True)
class Submission:
    """submission.json: who carries the run now."""

    series: str
    """Lasts from one `submit` or `resume` to the next. Requests and retries belong to a series."""
    ticket: str
    """Names one scheduler job. A job that holds another ticket has been superseded."""
    scheduler: str
    """slurm, local, or bare for a script started without `resumer submit`."""
    time: float
    process: Process | None = None
    handed_over: bool = False
    """Until the scheduler has the run, `process` is the command that is submitting it."""
    job_id: str | None = None
    job_name: str = ""
    job_file: str | None = None
    excluded: list[str] = field(default_factory=list)
    """The nodes that this scheduler job was told to avoid."""


@dataclass(frozen=True)
class Request:
    """request.json: what the user asked for."""

    series: str
    action: str
    """pause or cancel, which hold for the series; or preempt, which holds for one attempt."""
    attempt: int = 0


@dataclass(frozen=True)
class History:
    """What later decisions need of earlier attempts. Each attempt carries it forward."""

    failures: int = 0
    """Crashes and hangs in a row with no new checkpoint."""
    stalls: int = 0
    """Interruptions in a row with no new checkpoint."""
    blame: dict[str, int] = field(default_factory=dict)
    excluded: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Attempt:
    """attempts/N/attempt.json: written when the attempt starts and when it ends."""

    number: int
    series: str
    queued: float
    started: float
    processes: int
    job_id: str | None = None
    nodes: list[str] = field(default_factory=list)
    gpus: int = 0
    cpus: int = 0
    ended: float | None = None
    end_step: int | None = None
    reason: str | None = None
    action: str | None = None
    error: str | None = None
    failed_node: str | None = None
    failed_rank: int | None = None
    scheduler_word: str | None = None
    """Noted as soon as it is known, in case the job is killed before it can decide."""
    uses_resumer: bool | None = None
    history: History = field(default_factory=History)
    earlier_seconds: float = 0.0
    earlier_losses: int = 0
    """Earlier attempts that ended with no chance to save."""


@dataclass
class Progress:
    """attempts/N/progress.json: rank 0's view, at most a second old while steps go on."""

    start_step: int = 0
    step: int = 0
    world_size: int = 0
    updated: float = 0.0
    loop_entered: float | None = None
    total_steps: int | None = None
    step_seconds: float | None = None
    blocked_seconds: float = 0.0
    values: dict[str, float] = field(default_factory=dict)
    trend: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Saved:
    """saved.json: the last commit. It also proves that a run with no checkpoints has lost them."""

    step: int
    time: float
    attempt: int
    seconds: float
    bytes: int


@dataclass(frozen=True)
class Settings:
    """What the ranks need of the job file."""

    every_seconds: float | None = 600.0
    every_steps: int | None = None
    keep: int = 3
    keep_every: int | None = None
    keep_best: str | None = None
    background: bool = True
    allow_changes: list[str] = field(default_factory=list)
    logical_ranks: int | None = None
    resize: str = "refuse"
    grace: float | None = None
    """The least time that the scheduler gives to stop, and which setting governs it."""
    grace_advice: str = ""
    earlier_seconds: float = 0.0
    earlier_losses: int = 0
    gpus: bool | None = None
    """Whether the job asked for GPUs. None: use them if there are any."""


@dataclass(frozen=True)
class Launch:
    """attempts/N/launch.json: how each node starts torchrun."""

    nonce: str
    nodes: int
    procs_per_node: int
    workdir: str
    target: list[str]
    """`script` or `module`, its path or name, then its arguments."""
    import_from: str
    """What Python would put first on `sys.path`."""
    code_root: str | None
    """The folder that the snapshot is a copy of, if there is a snapshot."""
    env: dict[str, str]
    container: list[str]
    signal: str
    settings: Settings
