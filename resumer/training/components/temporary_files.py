"""Keep in the checkpoint what training has written to the script's temporary folders, such as its best weights."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from resumer.files import calls, view
from resumer.job import secrets
from resumer.training.base.component import Capture, SavedState
from resumer.training.records.reporter import Reporter

PATHS = ".temporary"
CONTENTS = ".temporary files"
MOST_BYTES = 2 * 1024**3
_FOLDER = "folder"
_MOST_TEXT_BYTES = 64 * 1024


class TemporaryFiles:
    """The `Component` for those files. They go with the attempt, so the next one gets them in its own folders."""

    def __init__(self, reporter: Reporter, saved: SavedState | None) -> None:
        assert view.current is not None
        self._scope = view.current.scope
        self._temporary = view.current.scope.temporary
        self._reporter = reporter
        if saved:
            self._temporary.earlier = saved.get(PATHS) or {}

    def collect(self, capture: Capture) -> None:
        roots = self._temporary.paths()
        contents: dict[str, object] = {}
        room = MOST_BYTES
        for name, path in sorted(self._temporary.changed_in(roots).items()):
            if self._scope.is_ignored(path):
                continue
            if not os.path.isfile(path):
                contents[name] = _FOLDER if os.path.isdir(path) else None
            elif os.path.getsize(path) > room:
                self._name("more than a checkpoint takes", path)
            elif _holds_secret(path):
                self._name("a secret, which is never stored,", path)
            else:
                room -= os.path.getsize(path)
                contents[name] = np.fromfile(path, np.uint8)
        capture.of_process.add(PATHS, roots)
        capture.of_process.add(CONTENTS, contents)

    def _name(self, what: str, path: str) -> None:
        folder = os.path.dirname(path)
        while self._scope.is_temporary(folder):
            folder = os.path.dirname(folder)
        self._reporter.unrestored(
            f"the loop has written {what} to a temporary file. If training does not depend on it, add "
            f'`ignore: ["{folder}/tmp*"]` to the job file. Otherwise write it to another folder.'
        )

    def restore(self, saved: SavedState) -> None:
        roots = (saved.get(PATHS) or {}) | self._temporary.paths()
        for name, content in (saved.get(CONTENTS) or {}).items():
            marker, _, rest = name.rpartition("\0")
            path = Path(roots[marker + "\0"] + rest)
            self._temporary.changed.add(str(path))
            with calls.below():
                if isinstance(content, np.ndarray):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    content.tofile(path)
                elif content == _FOLDER:
                    path.mkdir(parents=True, exist_ok=True)
                elif path.is_file():
                    path.unlink()


def _holds_secret(path: str) -> bool:
    """Return whether a file is one of keys. Libraries often take their credentials only from a file."""
    with open(path, "rb") as file:
        start = file.read(_MOST_TEXT_BYTES)
    is_text = b"\0" not in start
    return secrets.is_secret_file(os.path.basename(path)) or (
        is_text and secrets.are_in(start.decode(errors="replace"), bare=not Path(path).suffix)
    )
