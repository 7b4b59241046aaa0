"""List a folder as the layers show it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any

from resumer.files import calls
from resumer.files.layer import Layer


def functions(plain: Any) -> dict[str, Callable[..., Any]]:
    """Return the replacements for `os.listdir` and `os.scandir`. `plain` has the originals."""

    def listdir(path: Any = None) -> Any:
        layer = calls.top()
        if layer is None:
            return plain.listdir(path)
        with calls.below():
            folder = _folder(layer, path)
            if not folder or not layer.scratch:
                return listdir(folder or path)
            found = layer.scratch.names(folder)
            return [os.fsencode(name) for name in found] if isinstance(path, bytes) else found

    def scandir(path: Any = None) -> Any:
        if not any(layer.scratch or layer.aliases for layer in calls.idle_layers()):
            return plain.scandir(path)
        found = listdir(path)
        with contextlib.suppress(OSError):
            if "" not in calls.endings and calls.names.isdisjoint(found) and found == plain.listdir(path):
                return plain.scandir(path)
        return _Listing([_Entry("." if path is None else path, name) for name in found])

    return {"listdir": listdir, "scandir": scandir}


def _folder(layer: Layer, path: Any) -> str | None:
    """Return the folder that is to be listed, if the layer may have a say in that."""
    if not layer.scratch and (not layer.aliases or isinstance(path, (int, bytes))):
        return None
    return (
        calls.resolve(layer, ".", path)
        if path is None or isinstance(path, int)
        else calls.resolve(layer, path)
    )


class _Entry:
    """An `os.DirEntry` under the path that the script knows."""

    def __init__(self, folder: Any, name: Any) -> None:
        self._descriptor = folder if isinstance(folder, int) else None
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._descriptor, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _is(self, kind: Callable[[int], bool], *, follow_symlinks: bool = True) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False

    is_dir = functools.partialmethod(_is, S_ISDIR)
    is_file = functools.partialmethod(_is, S_ISREG)
    is_symlink = functools.partialmethod(_is, S_ISLNK, follow_symlinks=False)
    is_junction = functools.partialmethod(_is, lambda _: False)


class _Listing(contextlib.AbstractContextManager["_Listing"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close
