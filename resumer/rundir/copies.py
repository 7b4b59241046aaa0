"""Which of a project's files a run reads from its code snapshot: those that were copied, until the run writes them."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import xxhash

SOURCE = frozenset({".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".sh"})
CONFIG = frozenset({".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin", ".jinja", ".j2"})
_WRITTEN = ".written"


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
    return is_copy and not os.path.lexists(_mark(snapshot, relative))


def note_written(snapshot: Path, relative: str) -> None:
    """The file is an output of the run. From now on all its attempts read the project's own."""
    mark = _mark(snapshot, relative)
    with contextlib.suppress(OSError):
        mark.parent.mkdir(exist_ok=True)
        mark.touch()


def _mark(snapshot: Path, relative: str) -> Path:
    return snapshot / _WRITTEN / xxhash.xxh3_128_hexdigest(os.fsencode(relative))
