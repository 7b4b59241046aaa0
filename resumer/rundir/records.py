"""The records in a run directory. Each has one writer, and none grows with the length of the run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from resumer.job.spec import Job
from resumer.rundir.enums import Action, JobStatus, Proof, Reason, RestoredFrom, Wanted
from resumer.rundir.findings import DOUBTS, NO_PROOF, Finding, Found, lacks_proof, texts, verdict
from resumer.rundir.loops import Loops

FORMAT = 2

# Bounds keep a damaged or forged record from overflowing whatever is computed from it.
Count = Annotated[int, Meta(ge=0, le=2**53)]
Seconds = Annotated[float, Meta(ge=-1e11, le=1e11)]

_DEFAULTS = Job()


@dataclass(frozen=True)
class Origin:
    """Where a fork came from."""

    run_dir: str
    name: str
    id: str
    step: Count
    changed: bool = True
    """False if the fork is known to have its parent's job and code."""


@dataclass(frozen=True)
class Identity:
    """run.json: written once."""

    format: int
    id: str
    name: str
    created: Seconds
    seed: int
    """Used when the script gives none."""
    placeholders: bool = False
    """This, `older_launch` and `file_view` tell which release began the run. Read them through `legacy.OlderWays`."""
    swept: dict[str, str] = field(default_factory=dict)
    """For a member of a sweep: its values."""
    forked_from: Origin | None = None
    path_used_at: Seconds | None = None
    """When the nodes last worked in the run that `--fresh` moved away from this path."""
    array_task: str | None = None
    """For a script with no job file: its index in a Slurm job array."""
    call: str | None = None
    """Under submitit: a digest of the function and its arguments."""
    older_launch: bool = True
    file_view: bool = False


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
    time: Seconds
    process: Process | None = None
    handed_over: bool = False
    """Until the scheduler has the run, `process` is the command that is submitting it."""
    job_id: str | None = None
    job_name: str = ""
    job_file: str | None = None
    excluded: list[str] = field(default_factory=list)
    """The nodes that this scheduler job was told to avoid."""
    run_dir: str | None = None
    """Where the run was when it was submitted. This tells a copy of the directory from the original."""
    cluster: str | None = None
    user: int | None = None
    """The id of the user whose Slurm job it is."""
    parallel: int | None = None
    """How many members of its sweep may run at once."""
    launcher: str | None = None
    """srun or submitit, if the Slurm job is the user's own and has no lead."""


@dataclass(frozen=True)
class JobEnd:
    """job-end.json: what Slurm said of a job that left no record of its own end. Slurm forgets it within minutes."""

    ticket: str
    cancelled: bool
    detail: str | None


@dataclass(frozen=True)
class Request:
    """request.json: what the user asked for."""

    series: str
    action: Wanted
    attempt: Count = 0


@dataclass(frozen=True)
class History:
    """What later decisions need of earlier attempts. Each attempt carries it forward."""

    failures: Count = 0
    """Crashes and hangs in a row with no checkpoint of a higher step."""
    stalls: Count = 0
    """Interruptions in a row with no checkpoint of a higher step."""
    blame: dict[str, int] = field(default_factory=dict)
    excluded: list[str] = field(default_factory=list)
    step: Count = 0
    """The highest step that had been committed when the attempt began."""
    advice: str | None = None
    """Which setting to change, while attempts end before they can save."""
    damage: bool = False
    """A restore has run into damage, and no higher step has been saved since."""
    warn_only: bool = False
    """An operation had no deterministic kernel, so later attempts only warn of those."""


@dataclass(frozen=True)
class Attempt:
    """attempts/N/attempt.json: written when the attempt starts and when it ends."""

    number: Count
    series: str
    queued: Seconds
    started: Seconds
    processes: Count
    job_id: str | None = None
    nodes: list[str] = field(default_factory=list)
    gpus: Count = 0
    cpus: Count = 0
    ended: Seconds | None = None
    end_step: Count | None = None
    reason: Reason | None = None
    action: Action | None = None
    error: str | None = None
    failed_node: str | None = None
    failed_rank: Count | None = None
    scheduler_word: JobStatus | None = None
    """The job's status. Noted as soon as it is known, in case the job is killed before it can decide."""
    uses_resumer: bool | None = None
    history: History = field(default_factory=History)
    earlier_seconds: Seconds = 0.0
    earlier_losses: Count = 0
    """Earlier attempts that ended with no chance to save."""
    warning: str | None = None
    """From the first node's supervisor."""
    lead_node: str | None = None
    """Where Slurm ran the batch script."""
    gpu_model: str | None = None
    """Slurm's name for the type of all the attempt's GPUs."""
    unprotected: str | None = None
    """Why no attempt may follow: the user's own script has done work that resumer cannot take up again."""


@dataclass
class Progress:
    """attempts/N/progress.json: rank 0's view, at most a second old while steps go on."""

    start_step: Count = 0
    step: Count = 0
    world_size: Count = 0
    updated: Seconds = 0.0
    loop_entered: Seconds | None = None
    total_steps: Count | None = None
    step_seconds: Seconds | None = None
    blocked_seconds: Seconds = 0.0
    values: dict[str, float] = field(default_factory=dict)
    trend: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Of the whole run. Checkpoints carry them on."""
    resumes: Count = 0
    """How often the run has trained on after a restore. One whose steps were all lost does not count."""
    proved_resumes: Count = 0
    proof: Proof | None = None
    tier: RestoredFrom | None = None
    """Where the checkpoint was that the attempt went on from."""
    gaps: list[int] = field(default_factory=list)
    """The last two steps at which a long time passed with no boundary."""
    is_out_of_time: bool = False
    """The script has left its last loop by a time limit of its own."""
    mlflow_run: str | None = None
    mlflow_path: str | None = None
    """Of its store, if that is a folder or a file. A run that has moved to another cluster lacks it."""

    @property
    def exact(self) -> bool | None:
        """Whether the run is exact, or None if that is not known."""
        return verdict(self.findings, self.step)

    @property
    def inexact(self) -> list[str]:
        return texts(self.findings, Found.DIFFERS)

    @property
    def unrestored(self) -> list[str]:
        """What a resume did not bring back, or could not check."""
        return texts(self.findings, *DOUBTS) + [NO_PROOF] * lacks_proof(self.findings)

    @property
    def changes(self) -> list[str]:
        return texts(self.findings, Found.CHANGED)


@dataclass(frozen=True)
class Saved:
    """saved.json: the last commit. It also proves that a run with no checkpoints has lost them."""

    step: Count
    time: Seconds
    attempt: Count
    seconds: Seconds
    bytes: Count


@dataclass(frozen=True)
class Mirrored:
    """mirror.json: how far this copy of a run has got with its mirror."""

    url: str | None = None
    token: str = ""
    """Tells this copy of the run from others."""
    term: Count = 0
    """Of its ownership of the mirror. 0 until it has claimed that."""
    step: Count | None = None
    time: Seconds | None = None
    error: str | None = None
    may_take_over: bool = False
    """It was pulled from there, so it takes the mirror over when it is resumed."""
    from_term: Count = 0
    """The term of the commit from which it takes over."""
    copy_of: str | None = None
    """The run directory that it was copied from. The mirror stays with that one."""


@dataclass(frozen=True)
class Settings:
    """What the ranks need of the job. `resumer.job.spec` defines each setting, its parser and its default."""

    every_seconds: float | None = _DEFAULTS.checkpoint.every.seconds
    every_steps: int | None = None
    keep: int = _DEFAULTS.checkpoint.keep
    keep_every: int | None = None
    keep_best: str | None = None
    background: bool = _DEFAULTS.checkpoint.background
    allow_changes: list[str] = field(default_factory=list)
    logical_ranks: int | None = None
    resize: str = _DEFAULTS.resize
    grace: float | None = None
    """The least time that the scheduler gives to stop, and which setting governs it."""
    grace_advice: str = ""
    earlier_seconds: Seconds = 0.0
    earlier_losses: Count = 0
    gpus: bool | None = None
    """Whether the job asked for GPUs. None: use them if there are any."""
    prove: bool = _DEFAULTS.prove
    reduction: str = _DEFAULTS.reduction
    env: dict[str, str] | None = None
    """The job's own variables, less the secret ones."""
    memory: str | None = None
    """How often to save to the nodes' memory, as in the job file. None: never."""
    memory_limit: int | None = None
    """The job's bytes per node."""
    warn_only: bool = False
    on_divergence: str = _DEFAULTS.on_divergence
    spike_watch: str | None = None
    spike_factor: float = _DEFAULTS.divergence.factor
    spike_patience: int = _DEFAULTS.divergence.patience
    most_skips: int = _DEFAULTS.divergence.max_skips
    evaluate_every: int | None = None
    ignore: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    time_limit: float | None = None

    @classmethod
    def of(cls, job: Job, **circumstances: Any) -> Settings:
        saving = job.checkpoint
        return cls(
            every_seconds=saving.every.seconds,
            every_steps=saving.every.steps,
            keep=saving.keep,
            keep_every=saving.keep_every,
            keep_best=saving.keep_best,
            background=saving.background,
            allow_changes=list(job.allow_changes),
            logical_ranks=job.logical_ranks,
            resize=job.resize,
            prove=job.prove,
            reduction=job.reduction,
            memory=None if saving.memory == _DEFAULTS.checkpoint.memory else str(saving.memory),
            memory_limit=job.memory,
            on_divergence=job.on_divergence,
            spike_watch=job.divergence.watch,
            spike_factor=job.divergence.factor,
            spike_patience=job.divergence.patience,
            most_skips=job.divergence.max_skips,
            evaluate_every=job.after_checkpoint.every,
            ignore=list(job.ignore),
            log=list(job.log),
            time_limit=job.time,
            **circumstances,
        )


@dataclass(frozen=True)
class Launch:
    """attempts/N/launch.json: how each node starts torchrun."""

    nonce: str
    nodes: Count
    procs_per_node: Count
    workdir: str
    target: list[str]
    """`script`, `installed` for a console script, or `module`, its path or name, then its arguments.

    For a user's own script it is `command`, and a digest of that.
    """
    import_from: str
    """What Python would put first on `sys.path`."""
    code_root: str | None
    """The folder that the snapshot is a copy of, if there is a snapshot."""
    env: dict[str, str]
    container: list[str]
    signal: str
    settings: Settings
    python: str | None = None
    cold: bool = False
    check_first: bool = True
    """Whether even a large checkpoint is checked whole before any of it is restored."""
    name: str | None = None
    """What `<name>` stands for in the arguments. None if the run has no placeholders."""
    expanded: dict[str, str] = field(default_factory=dict)
    """Variables whose values refer to others. Each node fills them in, in this order."""
    seed: int | None = None
    """For the generators of a script that sets none. With None, each attempt draws its own."""
    is_resume: bool = False
    """A rank must not look for itself: its node would remember for a while that there are no checkpoints."""
    trackers: dict[str, str] = field(default_factory=dict)
    """The variables that make all attempts one tracker run."""
    loops: Loops | None = None
    """None if the ranks have no loops to edit or to look for."""
    port: list[str] = field(default_factory=list)
    """The loops that the job names."""
    has_trained: bool = False
    starts_over: bool = False
    """Earlier attempts of the run's first series have left no checkpoint."""

    @property
    def attaches(self) -> bool:
        """Return whether the user's own script starts the ranks."""
        return self.target[0] == "command"
