"""Treat the script's files as state: code that runs again sees the past, and leaves no trace.

Start with `view.py`, which decides where each read and write goes. `functions.py` sends Python's file functions
through it, and `scratch.py` holds the writes that are discarded. `journal.py` records the real ones, `history.py`
reads the journals, and `rollback.py` puts the files back as a checkpoint had them. `shelter.py` and
`shell_logs.py` keep them safe from a shell's lines. Nothing here imports torch.
"""

from __future__ import annotations

import os

from resumer.files import view

_MOST_OUTPUTS = 1000


def first_name_of(path: str) -> str:
    """Return an absolute path with the first attempt's name for each folder that this set-up has named anew."""
    for new, first in view.current.aliases.items() if view.current else ():
        if f"{path}/".startswith(f"{new}/"):
            return first + path.removeprefix(new)
    return path


def outputs() -> list[str] | None:
    """Return the first paths that training has changed in earlier attempts, or None if there is no record."""
    past = view.current.past if view.current else None
    return list(past.stamps)[:_MOST_OUTPUTS] if past and past.has_trained else None


def is_watched(path: str) -> bool:
    """Return whether a resume will name this database or mapped file if it has changed since the checkpoint."""
    return bool(view.current and view.current.journal and path in view.current.open_files.watched())


def temporary() -> dict[str, str]:
    """Return a marker for each temporary folder and file of this attempt, by its path. Every attempt has the same."""
    if view.current is None or view.current.journal is None:
        return {}
    markers = {path: marker for marker, path in view.current.scope.temporary.paths().items()}
    for name in ("SLURM_TMPDIR", "TMPDIR"):
        folder = os.environ.get(name, "").rstrip("/")
        if folder.count("/") > 1:  # Not /tmp, which is the same everywhere.
            markers.setdefault(f"{folder}/", f"\0run.{name}\0")
    return markers
