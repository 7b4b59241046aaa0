"""loops.json: the loops that `port` holds in this run. A run whose copy of the code has the edit in it has none."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from resumer.rundir import files

FILE = "loops.json"

Role = Literal["epochs", "steps", "batches"]
"""The function of `resumer.ported` that a loop's edit calls. A loop that holds others has "epochs"."""


@dataclass(frozen=True)
class Loop:
    """A `for` or `while` statement, described so that it can be found again in a changed file."""

    file: str
    """The path from site-packages or from the job's workdir, or else the whole path."""
    is_installed: bool
    function: str
    number: int
    """Its place among the loops of its function, from 0."""
    count: int = field(compare=False)
    """How many loops that function has."""
    head: str = field(compare=False)
    line: int = field(compare=False)
    path: str = field(compare=False)
    """Where the file was when the loop was found."""
    role: Role = field(default="steps", compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Program:
    """The Python process that trains, among all that a user's own script starts."""

    name: str
    """The name of its file or module."""
    is_launched: bool
    """torchrun or its like has started it. The same file may also be that launcher."""
    words: list[str]
    """Its path and its arguments in the look."""
    folder: str = "."
    """Its working directory, from the job's."""
    others: list[list[str]] = field(default_factory=list)
    """The same for each time that the file has run in the look, and has not trained."""


@dataclass(frozen=True)
class Loops:
    nests: list[list[Loop]] = field(default_factory=list)
    """For each phase of training, its loops from the outermost to the one whose iterations are the steps."""
    named: list[str] = field(default_factory=list)
    """The job's `FILE:LINE` entries, if the loops come from those."""
    trainer: str | None = None
    """The framework whose trainer has the loops. Only `resumer port` records it."""
    program: Program | None = None

    @property
    def all(self) -> list[Loop]:
        return list(dict.fromkeys(loop for nest in self.nests for loop in nest))


def read(run: Path) -> Loops | None:
    return files.read_record(run / FILE, Loops)


def write(run: Path, loops: Loops) -> None:
    files.write_record(run / FILE, loops)
