"""Give a script the snapshot's copy of a project file, by whatever path it opens that file.

The working directory stays the project's, so that data is found and outputs land there. A file that this run or
another writes is data, and is read from the project.
"""

from __future__ import annotations

import builtins
import contextlib
import filecmp
import importlib.machinery
import io
import os
import pathlib
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from resumer.log import log
from resumer.patches import base, opened_files
from resumer.rundir import copies
from resumer.rundir.layout import RunDir, token

_SUFFIXES = tuple(copies.SOURCE | copies.CONFIG)


def install(root: Path, snapshot: Path, *, is_resume: bool = False) -> base.Undo:
    """`snapshot` is a copy of the folder `root`."""
    paths = _Paths(root, snapshot, is_resume)
    undo = contextlib.ExitStack()

    def patch(owner: object, name: str, change: Callable[..., None]) -> None:
        plain = getattr(owner, name)

        def patched(*given: Any, **keywords: Any) -> Any:
            arguments = list(given)
            if arguments and not any(keywords.get(key) for key in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
                change(arguments, keywords)
            return plain(*arguments, **keywords)

        undo.callback(base.replace_function(owner, name, patched))

    def reading(arguments: list[Any], _: dict[str, Any]) -> None:
        arguments[0] = paths.to_read(arguments[0])

    def opening(arguments: list[Any], keywords: dict[str, Any]) -> None:
        mode = arguments[1] if len(arguments) > 1 else keywords.get("mode", "r")
        if set(str(mode)) & set("wax+"):
            paths.written(arguments[0])
        else:
            reading(arguments, keywords)

    def opening_by_flags(arguments: list[Any], keywords: dict[str, Any]) -> None:
        flags = arguments[1] if len(arguments) > 1 else keywords.get("flags", 0)
        if flags & (os.O_WRONLY | os.O_RDWR):
            paths.written(arguments[0])

    def changing(arguments: list[Any], _: dict[str, Any]) -> None:
        paths.written(arguments[0], is_removed=True)
        for destination in arguments[1:2]:
            paths.written(destination)

    def get_filename(loader: Any, name: str | None = None) -> Any:
        """A configuration may be a module that is loaded by its path."""
        return paths.to_read(loader.path)

    accessors = [getattr(pathlib, "_normal_accessor", None)]  # Python 3.10 holds on to the originals.
    for owner in filter(None, [builtins, io, *accessors]):
        patch(owner, "open", opening)
    patch(io, "open_code", reading)
    for owner in filter(None, [os, *accessors]):
        patch(owner, "stat", reading)
        for name in ("rename", "replace", "unlink"):
            patch(owner, name, changing)
    patch(os, "remove", changing)
    patch(os, "open", opening_by_flags)
    undo.callback(base.replace(importlib.machinery.SourceFileLoader, "get_filename", get_filename))
    return undo.close


class _Paths:
    def __init__(self, root: Path, snapshot: Path, is_resume: bool) -> None:
        self._root = os.path.join(os.path.realpath(root), "")
        self._snapshot = snapshot
        self._run = RunDir(snapshot.parent)
        self._shared = copies.SharedWrites(self._run)
        self._is_resume = is_resume
        self._given_as_copy: set[str] = set()
        self._busy = threading.local()

    def to_read(self, path: Any) -> Any:
        with self._looking_at(path) as relative:
            if relative is None or not self._reads_copy(relative):
                return path
            if opened_files.watching and relative not in self._given_as_copy:
                copies.note_read_in_set_up(self._snapshot, relative)
            self._given_as_copy.add(relative)
            return str(self._snapshot / relative)

    def written(self, path: Any, *, is_removed: bool = False) -> None:
        with self._looking_at(path) as relative:
            if relative is None:
                return
            original = self._root + relative
            has_copy = copies.in_use(self._snapshot, relative)
            if has_copy:
                self._keep_unseen_changes(relative)
                copies.note_written(self._snapshot, relative)
            # No snapshot has a file that is new, or the temporary one that is about to replace another.
            if has_copy or (os.path.exists(original) and not is_removed):
                self._shared.note(original)

    def _reads_copy(self, relative: str) -> bool:
        if not copies.in_use(self._snapshot, relative):
            return False
        # A resumed set-up must get what the first one got.
        is_repeated = self._is_resume and opened_files.watching
        if is_repeated and copies.was_read_in_set_up(self._snapshot, relative):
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

    @contextlib.contextmanager
    def _looking_at(self, path: Any) -> Iterator[str | None]:
        """Yield the path from the root, if a snapshot could have this file. Meanwhile the patches change nothing."""
        if not isinstance(path, (str, os.PathLike)) or getattr(self._busy, "looking", False):
            yield None
            return
        folder, name = os.path.split(os.fsdecode(path))
        if not name.endswith(_SUFFIXES) or "/site-packages" in folder:
            yield None
            return
        self._busy.looking = True
        try:
            real = os.path.join(os.path.realpath(folder), name)
            is_inside = real.startswith(self._root) and not real.startswith(f"{self._run.path}/")
            yield real.removeprefix(self._root) if is_inside else None
        finally:
            self._busy.looking = False
