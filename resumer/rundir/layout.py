"""Where things are in a run directory, and how its records are read and written."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resumer.errors import Damaged, InputError, Refused
from resumer.rundir import files, typed
from resumer.rundir.records import FORMAT, Attempt, Identity, Launch, Progress, Request, Saved, Submission

MAX_LINE_BYTES = 1024**2


def token() -> str:
    return os.urandom(6).hex()


@dataclass(frozen=True)
class AttemptDir:
    path: Path
    number: int

    def record(self) -> Attempt | None:
        return typed.read(self.path / "attempt.json", Attempt)

    def write_record(self, record: Attempt) -> None:
        typed.write(self.path / "attempt.json", record)

    def progress(self) -> Progress | None:
        try:
            return typed.read(self.path / "progress.json", Progress)
        except Damaged:  # It is not synced, so a node's crash may leave it empty.
            return None

    def write_progress(self, progress: Progress) -> None:
        typed.write(self.path / "progress.json", progress, sync=False)

    def launch(self) -> Launch | None:
        return typed.read(self.path / "launch.json", Launch)

    def write_launch(self, launch: Launch) -> None:
        typed.write(self.path / "launch.json", launch)

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank:05}.log"

    def node_log(self, node: int) -> Path:
        return self.path / f"node-{node:04}.log"

    def add_event(self, event: str, **details: object) -> None:
        with (self.path / "events.jsonl").open("a") as file:
            file.write(json.dumps({"time": time.time(), "event": event, **details}) + "\n")

    def events(self) -> Iterator[dict[str, Any]]:
        return read_lines(self.path / "events.jsonl")


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def lead_log(self) -> Path:
        """Output of the batch script and the lead, over all attempts."""
        return self.path / "lead.log"

    def exists(self) -> bool:
        return os.path.lexists(self.path / "run.json")

    def create(self, name: str) -> Identity:
        self.path.mkdir(parents=True, exist_ok=True)
        seed = int.from_bytes(os.urandom(4), "little")
        identity = Identity(FORMAT, token(), name, time.time(), seed)
        typed.write(self.path / "run.json", identity)
        return identity

    def identity(self) -> Identity:
        identity = typed.read(self.path / "run.json", Identity)
        if identity is None:
            raise InputError(f"{self.path} is not a run directory: it has no run.json.")
        if identity.format > FORMAT:
            raise Refused(
                f"{self.path} has format {identity.format}, and this resumer reads up to {FORMAT}. Upgrade it."
            )
        return identity

    def submission(self) -> Submission | None:
        return typed.read(self.path / "submission.json", Submission)

    def write_submission(self, submission: Submission) -> None:
        typed.write(self.path / "submission.json", submission)

    def saved(self) -> Saved | None:
        return typed.read(self.path / "saved.json", Saved)

    def write_saved(self, saved: Saved) -> None:
        typed.write(self.path / "saved.json", saved)

    def ask(self, request: Request) -> None:
        typed.write(self.path / "request.json", request)

    def requested(self, series: str, attempt: int = 0) -> str | None:
        """The user's wish for this series and attempt."""
        request = typed.read(self.path / "request.json", Request)
        if not request or request.series != series:
            return None
        return request.action if request.action != "preempt" or request.attempt == attempt else None

    def attempt(self, number: int) -> AttemptDir:
        return AttemptDir(self.path / "attempts" / f"{number:03}", number)

    def attempt_numbers(self) -> list[int]:
        folder = self.path / "attempts"
        if folder.is_symlink():
            raise Damaged(f"{folder} is a link, not a folder")
        return sorted(int(name) for name in files.folders(folder) if name.isascii() and name.isdigit())

    def new_attempt(self) -> AttemptDir:
        while True:
            attempt = self.attempt(max(self.attempt_numbers(), default=0) + 1)
            try:
                attempt.path.mkdir(parents=True)
            except FileExistsError:
                if not attempt.path.is_dir() or attempt.path.is_symlink():
                    raise Damaged(f"{attempt.path} is not a folder") from None
            else:
                return attempt

    def last_record(self) -> Attempt | None:
        records = (self.attempt(number).record() for number in reversed(self.attempt_numbers()))
        return next((record for record in records if record), None)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The objects in a JSON Lines file, less any line that a kill cut short."""
    try:
        file = files.open_plain(path)
    except FileNotFoundError:
        return
    with file:
        while line := file.readline(MAX_LINE_BYTES):
            try:
                record = files.parse_json(line, path)
            except Damaged:
                continue
            if isinstance(record, dict):
                yield record
