"""Which of a project's files a run reads from its code snapshot: those that were copied, until a run writes them.

A run notes its writes in its own snapshot, and also beside its run directory, where the project's other runs look.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import xxhash

from resumer.rundir import files
from resumer.rundir.layout import RunDir

SOURCE = frozenset({".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".sh"})
CONFIG = frozenset({".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin", ".jinja", ".j2"})
_WRITTEN = ".written"
_READ_IN_SET_UP = ".read-in-set-up"


def files_in(snapshot: Path) -> list[Path]:
    """Return the snapshot's plain files, less Python's caches."""
    paths = [Path(folder, name) for folder, _, names in os.walk(snapshot) for name in names]
    plain = [path for path in paths if path.is_file() and not path.is_symlink()]
    return sorted(path for path in plain if "__pycache__" not in path.parts)


def links_in(snapshot: Path) -> list[Path]:
    paths = [Path(folder, name) for folder, inner, names in os.walk(snapshot) for name in (*inner, *names)]
    return sorted(path for path in paths if path.is_symlink())


def in_use(snapshot: Path, relative: str) -> bool:
    copy = snapshot / relative
    is_copy = os.path.isfile(copy) and os.path.realpath(copy) == os.path.join(
        os.path.realpath(snapshot), relative
    )
    return is_copy and not os.path.lexists(_mark(snapshot / _WRITTEN, relative))


def note_written(snapshot: Path, relative: str) -> None:
    """Record that the file is an output of the run. From now on all its attempts read the project's own."""
    _touch(_mark(snapshot / _WRITTEN, relative))


def note_read_in_set_up(snapshot: Path, relative: str) -> None:
    _touch(_mark(snapshot / _READ_IN_SET_UP, relative))


def was_read_in_set_up(snapshot: Path, relative: str) -> bool:
    return os.path.lexists(_mark(snapshot / _READ_IN_SET_UP, relative))


class SharedWrites:
    """When the runs in one folder, with the members of its sweeps, last wrote each of their projects' files."""

    def __init__(self, run: RunDir) -> None:
        levels = 2 if run.identity().swept else 1
        self._folders = [folder / _WRITTEN for folder in run.path.parents[:levels]]

    def note(self, original: str) -> None:
        for folder in self._folders:
            _touch(_mark(folder, original))

    def has_outdated(self, copy: Path, original: str) -> bool:
        """Return whether a run has written the original since the edit that the copy holds."""
        for folder in self._folders:
            with contextlib.suppress(OSError):
                if _mark(folder, original).stat().st_mtime_ns >= copy.stat().st_mtime_ns:
                    return os.path.exists(original)
        return False


def _touch(mark: Path) -> None:
    with contextlib.suppress(OSError):
        files.make_folder(mark.parent, parents=False)
        mark.touch()


def _mark(folder: Path, path: str) -> Path:
    return folder / xxhash.xxh3_128_hexdigest(os.fsencode(path))
