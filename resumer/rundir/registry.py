"""The list of a user's run directories, which lets commands take a run's name. Losing it loses no run."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from resumer.errors import Damaged
from resumer.rundir import files
from resumer.rundir.layout import RunDir, read_lines

SEARCH_DEPTH = 6


def _file() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "resumer" / "runs.jsonl"


def _paths() -> list[str]:
    paths = (line.get("path") for line in read_lines(_file()))
    return list(dict.fromkeys(path for path in paths if isinstance(path, str)))


def add(*runs: RunDir) -> None:
    with contextlib.suppress(OSError, Damaged):  # A read-only home must not stop a job.
        known = set(_paths())
        _file().parent.mkdir(parents=True, exist_ok=True)
        with _file().open("a") as file:
            file.writelines(
                json.dumps({"path": str(r.path)}) + "\n" for r in runs if str(r.path) not in known
            )


def forget_gone() -> None:
    """Drop the runs that were deleted. One whose parent folder is missing too stays: it may just not be mounted."""
    with contextlib.suppress(OSError, Damaged):
        paths = _paths()
        size = _file().stat().st_size
        kept = [path for path in paths if os.path.lexists(path) or not os.path.isdir(os.path.dirname(path))]
        if kept != paths and _file().stat().st_size == size:
            files.replace(_file(), "".join(json.dumps({"path": path}) + "\n" for path in kept), sync=False)


def known() -> list[RunDir]:
    return [run for path in _paths() if (run := RunDir(Path(path))).exists()]


def under(folder: Path, depth: int = SEARCH_DEPTH) -> list[RunDir]:
    """Return the runs in or below a folder. An unreadable folder is returned too, for its reader to report."""
    try:
        run = RunDir(folder)
        if run.exists():
            return [run]
        names = sorted(name for name in files.folders(folder) if not name.startswith("."))
    except OSError:
        return [RunDir(folder)]
    return [run for name in names for run in under(folder / name, depth - 1)] if depth else []
