"""Treat the script's files as state: code that runs again sees the past, and leaves no trace.

Start with `view.py`, which decides where each read and write goes. `calls.py` sends Python's file functions through
it, and `scratch.py` holds the writes that are discarded. `journal.py` records the real ones, `history.py` reads the
journals, and `rollback.py` puts the files back as a checkpoint had them. Nothing here imports torch.
"""

from __future__ import annotations

from resumer.files import view


def aliases() -> dict[str, str]:
    """Return the first attempt's path for each folder or file that this attempt's set-up has named anew.

    The paths are absolute and hold no links. The last name of a key is what differs.
    """
    return dict(view.current.aliases) if view.current else {}


def temporary() -> list[str]:
    """Return the folders and files that the script's set-up has made through `tempfile` in this attempt, in order."""
    return list(view.current.scope.made_in_set_up) if view.current else []
