"""Give a script the snapshot's copy of a project file, by whatever path it opens that file.

The working directory stays the project's, so that data is found and outputs land there. A file that this run or
another writes is data, and is read from the project.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from pathlib import Path

from resumer.log import log
from resumer.rundir import copies
from resumer.rundir.layout import RunDir, token

_SUFFIXES = tuple(copies.SOURCE | copies.CONFIG)


class CodeCopy:
    """Knows which files are read from `snapshot`, the copy of the folder `root`. It takes real paths."""

    def __init__(self, root: Path, snapshot: Path, *, is_resume: bool) -> None:
        self._root = os.path.join(os.path.realpath(root), "")
        self._snapshot = snapshot
        self._run = RunDir(snapshot.parent)
        self._shared = copies.SharedWrites(self._run)
        self._is_resume = is_resume
        self._given_as_copy: set[str] = set()
        self.names = {name for _, _, names in os.walk(snapshot) for name in names if name.endswith(_SUFFIXES)}

    def to_read(self, path: str, *, in_set_up: bool) -> str | None:
        """Return the copy, if that is to be read in place of the path."""
        relative = self._relative(path)
        if relative is None or not self._reads_copy(relative, in_set_up):
            return None
        if in_set_up and relative not in self._given_as_copy:
            copies.note_read_in_set_up(self._snapshot, relative)
        self._given_as_copy.add(relative)
        return str(self._snapshot / relative)

    def written(self, path: str, *, is_removed: bool = False) -> None:
        relative = self._relative(path)
        if relative is None:
            return
        has_copy = copies.in_use(self._snapshot, relative)
        if has_copy:
            self._keep_unseen_changes(relative)
            copies.note_written(self._snapshot, relative)
        # No snapshot has a file that is new, or the temporary one that is about to replace another.
        if has_copy or (os.path.exists(path) and not is_removed):
            self._shared.note(path)

    def _reads_copy(self, relative: str, in_set_up: bool) -> bool:
        if not copies.in_use(self._snapshot, relative):
            return False
        # A resumed set-up must get what the first one got.
        if self._is_resume and in_set_up and copies.was_read_in_set_up(self._snapshot, relative):
            return True
        if not self._shared.has_outdated(self._snapshot / relative, self._root + relative):
            return True
        self._given_as_copy.discard(relative)
        return False

    def _keep_unseen_changes(self, relative: str) -> None:
        """Save the project's file, if the script has read an older copy and is about to write over the newer one."""
        original = self._root + relative
        if relative not in self._given_as_copy or not os.path.isfile(original):
            return
        with contextlib.suppress(FileNotFoundError):
            if not filecmp.cmp(original, self._snapshot / relative, shallow=False):
                kept = shutil.copy2(original, self._run.path / f"overwritten-{token()}-{Path(relative).name}")
                log.warning(
                    f"{original} has changed since it was copied, and the script now writes it. It was: {kept}"
                )

    def _relative(self, path: str) -> str | None:
        """Return the path from the root, if a snapshot could have this file."""
        is_inside = path.startswith(self._root) and not path.startswith(f"{self._run.path}/")
        could_be_copied = is_inside and path.endswith(_SUFFIXES) and "/site-packages/" not in path
        return path.removeprefix(self._root) if could_be_copied else None
