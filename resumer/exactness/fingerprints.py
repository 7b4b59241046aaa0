"""The log of fingerprints: twelve bytes for each step and rank, in attempts/N/steps-RANK.bin.

Each record has the step, a digest of the start of its batch, and a digest of a sample of the weights after it.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import NamedTuple

from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir

RECORD = struct.Struct("<III")


class Fingerprint(NamedTuple):
    """The digests of one step."""

    batch: int
    weights: int


def file_of(attempt: AttemptDir, rank: int) -> Path:
    return attempt.path / f"steps-{rank:05}.bin"


def of_attempt(attempt: AttemptDir, rank: int, after: int = 0) -> dict[int, Fingerprint]:
    """Return a rank's fingerprints by step, from the one that follows `after`."""
    try:
        with files.open_plain(file_of(attempt, rank)) as file:
            data = file.read()
    except FileNotFoundError:
        return {}
    whole = data[: len(data) - len(data) % RECORD.size]  # A kill may have cut the last one short.
    return {step: Fingerprint(*digests) for step, *digests in RECORD.iter_unpack(whole) if step > after}


def of_run(run: RunDir, rank: int, after: int = 0) -> dict[int, Fingerprint]:
    """Return the same for the steps that have lasted. An attempt replaces all from its first step on."""
    steps: dict[int, Fingerprint] = {}
    until = float("inf")
    for number in reversed(run.attempt_numbers()):
        made = of_attempt(run.attempt(number), rank, after)
        steps |= {step: fingerprint for step, fingerprint in made.items() if step < until}
        until = min([until, *made])
    return steps
