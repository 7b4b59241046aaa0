"""Where things are in a run directory, and how its records are read and written."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resumer.errors import Damaged, InputError, Refused, ResumerError
from resumer.rundir import files, legacy
from resumer.rundir.enums import Action, Reason, Wanted
from resumer.rundir.records import (
    FORMAT,
    Attempt,
    Identity,
    Launch,
    Mirrored,
    Progress,
    Request,
    Saved,
    Submission,
)

MAX_LINE_BYTES = 1024**2

RECORD_NAMES = ("attempts", "metrics.jsonl", "request.json", "saved.json", "submission.json")
"""What every run writes or replaces, beside run.json and its own checkpoints."""


def token() -> str:
    return os.urandom(6).hex()


@dataclass(frozen=True)
class AttemptDir:
    path: Path
    number: int

    @classmethod
    def at(cls, path: str) -> AttemptDir:
        return cls(Path(path), int(Path(path).name))

    @property
    def run(self) -> RunDir:
        return RunDir(self.path.parent.parent)

    def record(self) -> Attempt | None:
        record = files.read_record(self.path / "attempt.json", Attempt)
        if record and record.action == Action.COMPLETE and (status := self._worst_exit_status()):
            error = f"the script ended with status {status}. Its output may say why."
            return replace(record, reason=Reason.CRASHED, action=Action.FAIL, error=error)
        return record

    @property
    def sign_of_life(self) -> Path:
        """An empty file that is touched now and then while the attempt runs."""
        return self.path / ".alive"

    @property
    def exit_statuses(self) -> Path:
        """The file that has, with no supervisor, one byte from each rank, written after Python has ended."""
        return self.path / "exit-statuses"

    def _worst_exit_status(self) -> int:
        try:
            with files.open_plain(self.exit_statuses) as file:
                return max(file.read(MAX_LINE_BYTES), default=0)
        except FileNotFoundError:
            return 0

    def write_record(self, record: Attempt) -> None:
        files.write_record(self.path / "attempt.json", record)

    def progress(self) -> Progress | None:
        path = self.path / "progress.json"
        try:
            record = legacy.migrated(files.read_json(path), self.number)
            return None if record is None else files.build_record(Progress, record, path)
        except Damaged:  # It is not synced, so a node's crash may leave it empty.
            return None

    def write_progress(self, progress: Progress) -> None:
        files.write_record(self.path / "progress.json", progress, sync=False)

    def launch(self) -> Launch | None:
        return files.read_record(self.path / "launch.json", Launch)

    def write_launch(self, launch: Launch) -> None:
        files.write_record(self.path / "launch.json", launch)

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank:05}.log"

    @property
    def command_log(self) -> Path:
        """The output of a job's `command`, with that of its ranks."""
        return self.path / "command.log"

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

    def create(self, name: str, **facts: Any) -> Identity:
        """Make the run directory. `facts` are fields of the identity."""
        self.path.mkdir(parents=True, exist_ok=True)
        seed = int.from_bytes(os.urandom(4), "little")
        identity = Identity(FORMAT, token(), name, time.time(), seed, placeholders=True, older_launch=False)
        identity = replace(identity, **{"file_view": True, **facts})
        files.write_record(self.path / "run.json", identity)
        return identity

    def identity(self) -> Identity:
        identity = files.read_record(self.path / "run.json", Identity)
        if identity is None:
            raise InputError(f"{self.path} is not a run directory: it has no run.json.")
        if identity.format > FORMAT:
            raise Refused(
                f"{self.path} has format {identity.format}, and this resumer reads up to {FORMAT}. Upgrade it."
            )
        return identity

    def older_ways(self) -> legacy.OlderWays:
        return legacy.OlderWays.of(self.identity())

    def submission(self) -> Submission | None:
        """Return the last submission, or None for a copy of a run: the job that its record names is the original's."""
        submission = self.recorded_submission()
        if submission and self.is_copy_of(submission.run_dir or legacy.run_path_in(self.job_file)):
            return None
        return submission

    def recorded_submission(self) -> Submission | None:
        return files.read_record(self.path / "submission.json", Submission)

    def is_copy_of(self, path: str | Path | None) -> bool:
        """Return whether `path` is another directory that holds this same run."""
        if path is None or str(path) == str(self.path):
            return False
        with contextlib.suppress(ResumerError, OSError, ValueError):
            return RunDir(Path(path)).identity().id == self.identity().id and not self.path.samefile(path)
        return False

    def write_submission(self, submission: Submission) -> None:
        files.write_record(self.path / "submission.json", replace(submission, run_dir=str(self.path)))

    def saved(self) -> Saved | None:
        return files.read_record(self.path / "saved.json", Saved)

    def write_saved(self, saved: Saved) -> None:
        files.write_record(self.path / "saved.json", saved)

    def mirrored(self) -> Mirrored:
        return files.read_record(self.path / "mirror.json", Mirrored) or Mirrored()

    def write_mirrored(self, record: Mirrored) -> None:
        files.write_record(self.path / "mirror.json", record)

    def ask(self, request: Request) -> None:
        files.write_record(self.path / "request.json", request)

    def begin_empty_series(self, wanted: Wanted, scheduler: str, job_file: str | None = None) -> None:
        """Leave the run paused or cancelled: record a submission that no scheduler gets, and the request for it."""
        submission = Submission(token(), new_ticket(), scheduler, time.time(), job_file=job_file)
        self.ask(Request(submission.series, wanted))
        self.write_submission(submission)

    def requested(self, series: str, attempt: int = 0) -> Wanted | None:
        """Return what the user asked of this series and attempt."""
        request = files.read_record(self.path / "request.json", Request)
        if not request or request.series != series:
            return None
        return request.action if request.action != Wanted.PREEMPT or request.attempt == attempt else None

    def attempt(self, number: int) -> AttemptDir:
        return AttemptDir(self.path / "attempts" / f"{number:03}", number)

    def attempt_numbers(self) -> list[int]:
        folder = self.path / "attempts"
        if folder.is_symlink():
            raise Damaged(f"{folder} is a link, not a folder")
        return sorted(int(name) for name in files.folders(folder) if name.isascii() and name.isdigit())

    def last_attempt_number(self) -> int:
        """Return 0 if there has been none."""
        return max(self.attempt_numbers(), default=0)

    def new_attempt(self) -> AttemptDir:
        while True:
            attempt = self.attempt(self.last_attempt_number() + 1)
            try:
                attempt.path.mkdir(parents=True)
            except FileExistsError:
                if not attempt.path.is_dir() or attempt.path.is_symlink():
                    raise Damaged(f"{attempt.path} is not a folder") from None
            else:
                return attempt

    def last_launch(self) -> Launch | None:
        launches = (self.attempt(number).launch() for number in reversed(self.attempt_numbers()))
        return next((launch for launch in launches if launch), None)

    def last_record(self) -> Attempt | None:
        records = (self.attempt(number).record() for number in reversed(self.attempt_numbers()))
        return next((record for record in records if record), None)


@contextlib.contextmanager
def drafted(folder: Path, label: str) -> Iterator[Path]:
    """Give a hidden name beside a new folder. What the block makes there becomes that folder, whole or not at all."""
    draft = folder.with_name(f".{label}-{token()}")
    try:
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects in a JSON Lines file, less any line that a kill cut short."""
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


def new_ticket() -> str:
    """Return a name for one scheduler job. Its time tells a superseded job from a node that reads an old record."""
    return f"{token()}-{time.time_ns() // 10**6}"


def is_older_ticket(ticket: str, other: str) -> bool:
    """Compare two tickets. Those of the first release have no time, and are older than all that have one."""
    return ticket.partition("-")[2] < other.partition("-")[2]
