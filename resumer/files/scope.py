"""Tell the script's files from those of resumer, of libraries and of one attempt."""

from __future__ import annotations

import fnmatch
import linecache
import os
import sys
import tempfile
from collections.abc import Collection
from types import FrameType

import xxhash

from resumer.cpython import frames
from resumer.files.layer import KERNEL
from resumer.files.scratch import Use
from resumer.ipc.status_page import MEMORY

_WITH_OWN_FILES = (
    *("wandb.", "mlflow.", "comet_ml.", "neptune.", "clearml.", "aim.", "filelock.", "triton."),
    *("torch._inductor.", "torch._dynamo.", "torch._functorch.", "torch.utils.cpp_extension."),
    *("torch.distributed.elastic.", "multiprocessing.util.", "multiprocessing.heap.", "coverage."),
)
"""The libraries whose files are their own affair, wherever they lie."""
_CACHES = {
    "XDG_CACHE_HOME": "~/.cache",
    "XDG_CONFIG_HOME": "~/.config",
    **dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "MPLCONFIGDIR"), ""),
}
_IN_BETWEEN = ("resumer.files.", "resumer.patches.", "resumer.rundir.files.")
_NO_RECORDS = ("resumer.integrations.",)
_RECORDS = ("attempts/", ".files/", "checkpoints/.attempt-", "checkpoints/step-00")
"""How the paths in a run directory begin that are resumer's, whoever writes them."""
_MAX_PER_SITE = 100
_MAX_NAMED = 5
_MOST_PER_LINE = 100


class Scope:
    """Decides whose a write is. `ignored` holds the names under `ignore`, of which some are paths."""

    def __init__(self, run: str, workdir: str, ignored: Collection[str]) -> None:
        self._workdir = workdir
        self.ignored = ignored
        self._records = tuple(f"{run}/{start}" for start in _RECORDS)
        self._temporary: set[str] = set()
        self.temporary = Temporary()
        self._sites: dict[str, list[str]] = {}

    def covers(self, path: str, use: Use, *, in_set_up: bool) -> bool:
        """Return whether the call that is under way changes one of the script's files."""
        if not in_set_up and self.is_temporary(path):
            self.temporary.changed.add(path)
        return self.could_cover(path) and self._is_by_script(path, use)

    def could_cover(self, path: str) -> bool:
        if path.startswith(self._records) or "/__pycache__" in path or "/site-packages/" in path:
            return False
        caches = [os.environ.get(name) or os.path.expanduser(default) for name, default in _CACHES.items()]
        others = [f"{os.path.realpath(folder)}/" for folder in caches if folder]
        others += [f"{MEMORY}/resumer-"] if path.startswith(f"{MEMORY}/") else KERNEL
        if any(path.startswith(folder) and not f"{self._workdir}/".startswith(folder) for folder in others):
            return False
        return os.path.isabs(path) and not self.is_ignored(path) and not self.is_temporary(path)

    def site(self, path: str, use: Use) -> str:
        """Return a name for the place in the script that uses this path, which holds in later attempts.

        It is empty for a thread of a library's, and for the many files of an archive that is unpacked.
        """
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames.script_frames()]
        lines = [linecache.getline(*place).strip() for place in places]
        library = next((frame.f_code.co_name for frame in frames.stack() if not _is_pythons(frame)), "")
        site = f"{use.name}-{xxhash.xxh3_64_hexdigest(ascii([lines, library, path.count('/')]).encode())}"
        paths = self._sites.setdefault(site, [])
        if path not in paths and len(paths) < _MAX_PER_SITE:
            paths.append(path)
        return f"{site}-{paths.index(path)}" if places and path in paths else ""

    def is_ignored(self, path: str) -> bool:
        """Match the names that look like paths. A plain word is a variable's, even if a folder has that name."""
        for name in self.ignored:
            if set(name) & set("/.*"):
                pattern = os.path.realpath(os.path.join(self._workdir, os.path.expanduser(name)))
                if fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}/*"):
                    return True
        return False

    def is_temporary(self, path: str) -> bool:
        while path not in ("/", "") and path not in self._temporary:
            path = os.path.dirname(path)
        return path in self._temporary

    def _is_by_script(self, path: str, use: Use) -> bool:
        frame: FrameType | None = sys._getframe()
        has_left_python = makes_temporary = False
        while frame and not frames.is_script(frame):
            module = f"{frame.f_globals.get('__name__')}."
            is_resumer = module.startswith("resumer.") and not module.startswith(_IN_BETWEEN + _NO_RECORDS)
            if module.startswith(_WITH_OWN_FILES) or (is_resumer and not has_left_python):
                return False
            if frame.f_code.co_filename == tempfile.__file__ and use in (Use.CREATE, Use.FOLDER):
                makes_temporary = makes_temporary or frame.f_code.co_name != "_get_default_tempdir"
                self._temporary.add(path)
            if not _is_pythons(frame) and not module.startswith(_IN_BETWEEN):
                has_left_python = True
            frame = frame.f_back
        if makes_temporary and frame and not has_left_python:
            self.temporary.add(path, frame)
        return path not in self._temporary


def _is_pythons(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def as_shown(path: str) -> str:
    """Return the path as `ignore` takes it."""
    return f"./{os.path.relpath(path)}" if path.startswith(f"{os.getcwd()}/") else path


def some_of(paths: list[str]) -> str:
    """List the first few paths for a message."""
    more = len(paths) - _MAX_NAMED
    return ", ".join(map(as_shown, sorted(paths)[:_MAX_NAMED])) + (f" and {more} more" if more > 0 else "")


class Temporary:
    """The folders and files that the script has made through `tempfile`. Each attempt has its own, under other names.

    A checkpoint has a marker in place of such a path. It says which line made the path, and how many newer ones from
    that line still exist, so a resume finds the one that it has made in the same way.
    """

    def __init__(self) -> None:
        self._made: dict[str, list[str]] = {}
        self.earlier: dict[str, str] = {}
        """The restored checkpoint's paths, by their markers. One that this attempt has not made again stays."""
        self.changed: set[str] = set()
        """The paths in them that the script has changed since its set-up."""

    def add(self, path: str, frame: FrameType) -> None:
        """Note a path that this frame of the script's is making."""
        line = frame.f_code.co_name + linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        paths = self._made.setdefault(xxhash.xxh32_hexdigest(line.encode(errors="replace")), [])
        if path not in paths:
            paths[:] = [*filter(os.path.lexists, paths[-_MOST_PER_LINE:]), path]

    def paths(self) -> dict[str, str]:
        """Return the paths by their markers."""
        paths = dict(self.earlier)
        for line, made in self._made.items():
            living = filter(os.path.lexists, reversed(made))
            paths |= {f"\0run.temporary.{line}.{number}\0": path for number, path in enumerate(living)}
        return paths

    def changed_in(self, roots: dict[str, str]) -> dict[str, str]:
        """Return the changed paths that lie in these, by their marked names, and forget the others."""
        changed = {}
        for path in list(self.changed):
            marker = next(
                (marker for marker, root in roots.items() if f"{path}/".startswith(f"{root}/")), None
            )
            if marker:
                changed[marker + path.removeprefix(roots[marker])] = path
            else:
                self.changed.discard(path)
        return changed
