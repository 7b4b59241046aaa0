"""mirror.json: how far this copy of a run has got with its mirror."""

from __future__ import annotations

from dataclasses import dataclass

from resumer.rundir import typed
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Count, Seconds

FILE = "mirror.json"


@dataclass(frozen=True)
class Mirrored:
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


def read(run: RunDir) -> Mirrored:
    return typed.read(run.path / FILE, Mirrored) or Mirrored()


def write(run: RunDir, record: Mirrored) -> None:
    typed.write(run.path / FILE, record)
