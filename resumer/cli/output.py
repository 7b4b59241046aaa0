"""Printing that all commands share."""

from __future__ import annotations

import json
import sys

from resumer.reports.text import printable
from resumer.runs.directory import RunDir


def say(text: str) -> None:
    print(printable(text, lines=True))


def aside(text: str) -> None:
    """To stderr, so that stdout stays fit for a program to read."""
    print(printable(text, lines=True), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=vars))


def skipped(run: RunDir, error: Exception) -> None:
    aside(f"warning: skipping {run.path}: {error}")
