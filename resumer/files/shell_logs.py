"""Keep the earlier lines of a log that the shell empties in each attempt, as `> train.log` and `| tee train.log` do.

The lead notes which files the script's processes hold open for writing while they train. Ahead of the next attempt
it copies those that have got rank 0's output. When that attempt is over, it puts each copy back in front.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import xxhash

from resumer.files import history, rollback
from resumer.files.scope import Scope
from resumer.files.shelter import begins_with
from resumer.rundir import files
from resumer.rundir.layout import RunDir

_TAIL_BYTES = 65536
_SHORTEST_LINE = 8
"""A shorter line of the output may be in any file by chance."""


class ShellLogs:
    """The logs of one run. Its methods may raise OSError."""

    def __init__(self, run: RunDir, workdir: Path, ignored: Collection[str]) -> None:
        self._run = run
        self._workdir = os.path.realpath(workdir)
        self._folder = history.folder_of(run) / "shell-logs"
        self._scope = Scope(str(history.folder_of(run).parent), self._workdir, ignored)

    def note(self, pids: Iterable[int]) -> None:
        """Record the files that these processes write, and this one does not. Call it while the ranks train."""
        paths = {path for pid in pids for path in _written_by(pid)} - set(_written_by(os.getpid()))
        paths |= {path for path, copy in self._noted() if os.path.exists(copy)}
        names = [path.removeprefix(f"{self._workdir}/") for path in paths]  # The project may be moved.
        files.make_folder(self._folder)
        files.replace(self._folder / "names.json", json.dumps(names))

    def _noted(self) -> Iterator[tuple[str, str]]:
        """Yield each recorded file, with the place for its copy."""
        for name in files.read_json(self._folder / "names.json") or []:
            copy = self._folder / xxhash.xxh3_64_hexdigest(os.fsencode(name))
            yield os.path.join(self._workdir, name), str(copy)

    def copy(self) -> None:
        """Copy the logs, ahead of starting the script. What Python writes is left to the journal."""
        self.join()  # An earlier lead may have been killed ahead of that.
        noted = [(path, copy) for path, copy in self._noted() if self._scope.could_cover(path)]
        if not noted:
            return
        journaled = history.read(self._run, self._run.last_attempt_number(), self._workdir).by_path()
        for path, copy in noted:
            if path not in journaled and self._has_output(path):
                history.keep(path, copy, may_link=False)

    def _has_output(self, path: str) -> bool:
        """Return whether the file's end has a line that rank 0 has printed. Any other file may be data."""
        text = files.tail(Path(path), _TAIL_BYTES) if os.path.isfile(path) else ""
        for number in reversed(self._run.attempt_numbers()):
            lines = files.tail(self._run.attempt(number).rank_log(0), _TAIL_BYTES).splitlines()
            if any(len(line) >= _SHORTEST_LINE and f"{line}\n" in text for line in lines):
                return True
        return False

    def join(self) -> None:
        """Put the earlier lines back in front of each log that has lost them. The script must not be running."""
        for path, copy in self._noted():
            if not os.path.isfile(copy):
                continue
            if begins_with(path, copy):
                os.unlink(copy)
                continue
            if not begins_with(copy, path):
                if not self._has_output(path):
                    continue  # It is gone, or another job's. A later attempt may make it again.
                _append(path, copy)
            shutil.copyfile(copy, path)  # In place, since another job may hold it open.
            os.unlink(copy)


def _append(later: str, path: str) -> None:
    """Add one file's bytes to another in one step."""
    with rollback.draft_for(path) as draft:
        shutil.copy(path, draft)
        with open(draft, "ab") as joined, open(later, "rb") as rest:
            shutil.copyfileobj(rest, joined)
            joined.flush()
            os.fsync(joined.fileno())
        os.rename(draft, path)


def _written_by(pid: int) -> Iterator[str]:
    """Yield the regular files that a process holds open only for writing. Each link has the mode of that opening."""
    with contextlib.suppress(OSError):  # The process may have ended,
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # or have closed the file.
                if link.lstat().st_mode & (stat.S_IRUSR | stat.S_IWUSR) == stat.S_IWUSR and link.is_file():
                    yield os.readlink(link)
