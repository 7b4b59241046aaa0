"""Give a script the snapshot's copy of a project file, by whatever path it opens that file.

The working directory stays the project's, so that data is found and outputs land there.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.machinery
import io
import os
import pathlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from resumer.patches import base
from resumer.rundir import copies

_SUFFIXES = tuple(copies.SOURCE | copies.CONFIG)


def install(root: Path, snapshot: Path) -> base.Undo:
    """`snapshot` is a copy of the folder `root`."""
    paths = _Paths(root, snapshot)
    undo = contextlib.ExitStack()

    def patch(owner: object, name: str, change: Callable[..., None]) -> None:
        plain = getattr(owner, name)

        def patched(*given: Any, **keywords: Any) -> Any:
            arguments = list(given)
            if arguments and not any(keywords.get(key) for key in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
                change(arguments, keywords)
            return plain(*arguments, **keywords)

        # Unlike a function, a partial does not turn into a method where a class keeps it.
        replacement = functools.wraps(plain)(functools.partial(patched))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if plain in able:
                able.add(replacement)
        undo.callback(base.replace(owner, name, replacement))

    def reading(arguments: list[Any], _: dict[str, Any]) -> None:
        arguments[0] = paths.to_read(arguments[0])

    def opening(arguments: list[Any], keywords: dict[str, Any]) -> None:
        mode = arguments[1] if len(arguments) > 1 else keywords.get("mode", "r")
        if set(str(mode)) & set("wax+"):
            paths.written(arguments[0])
        else:
            reading(arguments, keywords)

    def changing(arguments: list[Any], _: dict[str, Any]) -> None:
        for path in arguments[:2]:
            paths.written(path)

    accessors = [getattr(pathlib, "_normal_accessor", None)]  # Python 3.10 holds on to the originals.
    for owner in filter(None, [builtins, io, *accessors]):
        patch(owner, "open", opening)
    patch(io, "open_code", reading)
    for owner in filter(None, [os, *accessors]):
        patch(owner, "stat", reading)
        for name in ("rename", "replace", "unlink"):
            patch(owner, name, changing)
    patch(os, "remove", changing)
    loader = (
        importlib.machinery.SourceFileLoader
    )  # A configuration may be a module that is loaded by its path.
    undo.callback(base.replace(loader, "get_filename", lambda self, name=None: paths.to_read(self.path)))
    return undo.close


class _Paths:
    def __init__(self, root: Path, snapshot: Path) -> None:
        self._root = os.path.join(os.path.realpath(root), "")
        self._snapshot = snapshot
        self._busy = threading.local()

    def to_read(self, path: Any) -> Any:
        relative = self._copied(path)
        return path if relative is None else str(self._snapshot / relative)

    def written(self, path: Any) -> None:
        relative = self._copied(path)
        if relative is not None:
            copies.note_written(self._snapshot, relative)

    def _copied(self, path: Any) -> str | None:
        """The path from the root, if the snapshot's copy stands for this file."""
        if not isinstance(path, (str, os.PathLike)) or getattr(self._busy, "looking", False):
            return None
        folder, name = os.path.split(os.fsdecode(path))
        if not name.endswith(_SUFFIXES) or "/site-packages" in folder:
            return None
        self._busy.looking = True  # Looking calls the patched functions.
        try:
            real = os.path.join(os.path.realpath(folder), name)
            relative = real.removeprefix(self._root)
            return relative if relative != real and copies.in_use(self._snapshot, relative) else None
        finally:
            self._busy.looking = False
