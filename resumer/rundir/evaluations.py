"""evaluations/step-N: the job that `after_checkpoint` runs for one checkpoint, and its result."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from resumer.errors import Damaged
from resumer.rundir import files
from resumer.rundir.enums import Text
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Count, Process

FOLDER = "evaluations"
MOST_TRIES = 3


class Stage(Text):
    OPEN = "open"
    """It is queued or running, and its checkpoint is held."""
    DONE = "done"
    FAILED = "failed"
    DROPPED = "dropped"
    """The backlog was full."""
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Evaluation:
    """evaluation.json. While its job lives only that writes it, and otherwise whoever starts the job."""

    step: Count
    stage: Stage = Stage.OPEN
    failures: Count = 0
    error: str | None = None
    values: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Carrier:
    """job.json: the Slurm job or the process that was last started for it."""

    job_id: str | None = None
    process: Process | None = None


def folder_of(run: RunDir, step: int) -> Path:
    return run.path / FOLDER / f"step-{step:09}"


def read(run: RunDir, step: int) -> Evaluation | None:
    with contextlib.suppress(Damaged):
        return files.read_record(folder_of(run, step) / "evaluation.json", Evaluation)
    return None


def write(run: RunDir, evaluation: Evaluation) -> None:
    folder_of(run, evaluation.step).mkdir(parents=True, exist_ok=True)
    files.write_record(folder_of(run, evaluation.step) / "evaluation.json", evaluation)


def steps_of(run: RunDir) -> list[int]:
    names = (re.fullmatch(r"step-([0-9]{9,18})", name) for name in files.folders(run.path / FOLDER))
    return sorted(int(name[1]) for name in names if name)


def newest_first(run: RunDir) -> Iterator[Evaluation]:
    return filter(None, (read(run, step) for step in reversed(steps_of(run))))


def holds(run: RunDir, step: int, every: int | None) -> bool:
    """Return whether the checkpoint of this step has yet to be evaluated."""
    if evaluation := read(run, step):
        return evaluation.stage == Stage.OPEN
    return bool(every and step and step % every == 0)
