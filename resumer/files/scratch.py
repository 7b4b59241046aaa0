"""Hold writes that must not reach the script's files, in a folder that the ranks on all nodes share.

`tree/` mirrors the file system, with only what was written. A link in it that begins with two slashes stands for a
file that was renamed, which saves the copy. `gone/` has the names that were removed, by folder.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import xxhash

from resumer.files.history import Version, lstat
from resumer.rundir import files
from resumer.rundir.layout import token

MAX_COPY_BYTES = 1024**3
_IN_A_TREE = re.compile(r".*/\.files/[^/]+/tree(?=/)")


class Use(enum.Enum):
    """What a call does with a path."""

    READ = enum.auto()
    """It opens the file to read it."""
    LOOK = enum.auto()
    WRITE = enum.auto()
    """It replaces the file's content."""
    APPEND = enum.auto()
    EDIT = enum.auto()
    """It may change any part of the file."""
    TOUCH = enum.auto()
    """It changes the mode, the owner or the times."""
    CREATE = enum.auto()
    """It makes a file or a link, and fails if the name is taken."""
    FOLDER = enum.auto()
    REMOVE = enum.auto()
    """It removes the name, or renames something from or to it."""
    DATABASE = enum.auto()
    """Compiled code opens the file, and changes it whenever it likes."""


def known_as(path: str) -> str:
    """Return the path by which the script knows a file that may lie in a scratch folder."""
    return _IN_A_TREE.sub("", path)


def error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Scratch:
    """Lays the writes in `root` over the real files. All paths that it is given are absolute, and hold no links.

    `earlier` has versions to show in place of the real files, and None for each that is hidden.
    """

    def __init__(self, root: str, earlier: Mapping[str, Version | None] | None = None) -> None:
        self._root = root
        self._tree = f"{root}/tree"
        self._earlier = earlier or {}
        self._earlier_names: dict[str, list[str]] = {}
        for folder, name in map(os.path.split, self._earlier):
            self._earlier_names.setdefault(folder, []).append(name)

    def has(self, path: str) -> bool:
        """Return whether the path was written or removed here."""
        return os.path.lexists(self._tree + path) or os.path.lexists(self._gone(path))

    def find(self, path: str) -> str:
        """Return where the file is. If there is none, nothing is at the path that is returned."""
        own = self._tree + path
        if os.path.lexists(own):
            target = os.readlink(own) if os.path.islink(own) else ""
            if target.startswith("//"):
                return target[1:]
            return path if _is_folder(own) and _is_folder(path) else own
        version = self._earlier.get(path)
        if os.path.lexists(self._gone(path)) or (version is None and path in self._earlier):
            return own
        if version is None:
            return path
        facts = lstat(version.source)
        if version.is_file and facts and facts.st_size == version.size:
            return version.source
        files.make_folder(os.path.dirname(own))
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            os.rename(version.copy_to(self.unused()), own)
        return own

    def names(self, folder: str) -> list[str]:
        names = os.listdir(self.find(folder))
        changed = list(self._earlier_names.get(folder, ()))
        for place in (self._tree + folder, os.path.dirname(self._gone(f"{folder}/name"))):
            changed += os.listdir(place) if _is_folder(place) else []
        absent = {name for name in changed if not os.path.lexists(self.find(os.path.join(folder, name)))}
        return [name for name in dict.fromkeys(names + changed) if name not in absent]

    def to_change(self, path: str, use: Use) -> str:
        """Return the path to write in place of this one, with a copy of the file there if the call needs that."""
        found = self.find(path)
        exists = os.path.lexists(found)
        if exists and (use in (Use.CREATE, Use.FOLDER) or not (os.path.isfile(found) or _is_folder(found))):
            return found  # The call is bound to fail, or this is a pipe or a device.
        own = self._entry(path)
        if _is_folder(found):
            files.make_folder(own)
        elif exists and found != own:
            self._copy(found, own, use)
        return own

    def unused(self) -> str:
        """Return a path that nothing else uses."""
        files.make_folder(self._root)
        return f"{self._root}/{token()}"

    def remove(self, path: str, *, is_folder: bool) -> None:
        found = self.find(path)
        if not os.path.lexists(found):
            raise self._absence(path)
        if _is_folder(found) != is_folder:
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.names(path):
            raise error(errno.ENOTEMPTY, path)
        self.hide(path)

    def hide(self, path: str) -> None:
        files.make_folder(self._gone(path))
        with contextlib.suppress(FileNotFoundError):
            (os.rmdir if _is_folder(self._tree + path) else os.unlink)(self._tree + path)

    def rename(self, old: str, new: str) -> None:
        found = self.find(old)
        if not os.path.lexists(found):
            raise self._absence(old)
        if old == new:
            return
        if new.startswith(f"{old}/"):
            raise error(errno.EINVAL, old)
        own = self._entry(new)
        if os.path.lexists(self.find(new)):
            self.remove(new, is_folder=_is_folder(found))
        if _is_folder(found):
            os.mkdir(own)
            for name in self.names(old):
                self.rename(f"{old}/{name}", f"{new}/{name}")
        elif found == self._tree + old:
            os.rename(found, own)
        else:
            os.symlink(os.readlink(found) if os.path.islink(found) else f"/{found}", own)
        self.hide(old)

    def _entry(self, path: str) -> str:
        """Return the path in the tree, and make its folder. A folder that is only hidden may be written to."""
        folder = os.path.dirname(path)
        is_hidden = os.path.isdir(folder) and not self.has(folder)
        if not is_hidden and not os.path.isdir(self.find(folder)):
            raise self._absence(path)
        files.make_folder(self._tree + folder)
        return self._tree + path

    def _absence(self, path: str) -> OSError:
        is_below_a_file = any(os.path.isfile(self.find(str(folder))) for folder in Path(path).parents)
        return error(errno.ENOTDIR if is_below_a_file else errno.ENOENT, path)

    def _copy(self, original: str, own: str, use: Use) -> None:
        facts = os.stat(original)
        is_small = facts.st_size <= MAX_COPY_BYTES
        if not is_small and use not in (Use.WRITE, Use.APPEND):
            raise PermissionError(
                errno.EACCES, "it is too large to copy for writing. Permission denied", original
            )
        draft = self.unused()
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, facts.st_mode & 0o777), "wb") as copy:
            if is_small and use is not Use.WRITE:
                with open(original, "rb") as source:
                    shutil.copyfileobj(source, copy)
        if os.path.islink(own) or not os.path.lexists(own):  # Unless another rank was first.
            os.rename(draft, own)

    def _gone(self, path: str) -> str:
        folder, name = os.path.split(path)
        return f"{self._root}/gone/{xxhash.xxh3_128_hexdigest(os.fsencode(folder))}/{name}"


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
