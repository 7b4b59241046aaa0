"""Printing that all commands share."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from resumer.errors import InputError
from resumer.reports.text import printable
from resumer.rundir import files
from resumer.rundir.layout import RunDir

if TYPE_CHECKING:
    from resumer.control.status import Status


def say(text: str) -> None:
    print(printable(text, lines=True))


def aside(text: str) -> None:
    """Print to stderr, so that stdout stays fit for a program to read."""
    print(printable(text, lines=True), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=vars))


def skipped(run: RunDir, error: Exception) -> None:
    aside(f"warning: skipping {run.path}: {error}")


def write_output(name: str, content: str) -> None:
    path = Path(os.path.realpath(name))
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"--output {name} is not a plain file in a folder that exists.")
    files.replace(path, content)


def say_states(statuses: Sequence[Status], active: str = "") -> int:
    for status in statuses:
        saved = f" Its newest checkpoint is of step {status.saved.step}." if status.saved else ""
        say(f"{status.identity.name}: {active if status.active else status.state}.{saved}")
    return 0
