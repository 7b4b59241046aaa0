"""A copy-on-write view of the file system, which processes on several nodes can share.

The first change to one of the user's folders makes a *stand-in* for it: a folder with a link to each entry.
From then on the stand-in takes the folder's place, and a link in it is replaced by a file once that is written.
Those links begin with two slashes, which tells them from links that the script knows of.
"""

from __future__ import annotations

import enum
import errno
import functools
import os
import posix  # The functions of `os` are replaced by ones that call this module.
import stat
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import xxhash

MAX_ENTRIES = 20_000
MAX_COPY_BYTES = 1024**3
_KERNEL = ("/proc", "/sys", "/dev")
_MAX_LINKS = 40
_REMEMBERED = 4096


class Use(enum.Enum):
    """What a call does with a path."""

    READ = enum.auto()
    READ_LINK = enum.auto()
    ENTER = enum.auto()
    WRITE = enum.auto()
    """It replaces the file's content."""
    EDIT = enum.auto()
    """It changes the file, and keeps the rest of it."""
    CREATE = enum.auto()
    ENTRY = enum.auto()
    """It removes or renames the name."""


class Overlay:
    """Turns the paths that a script uses into those that are really read and written.

    Args:
        root: Where the stand-ins are kept.
        writable: Real paths of the folders that may be changed directly. One of them holds `root`.
    """

    def __init__(self, root: str, writable: Sequence[str]) -> None:
        os.makedirs(root, exist_ok=True)
        self._root, self._writable = root, tuple(f"{each}/" for each in (*writable, *_KERNEL))
        self._plain_folder = functools.lru_cache(_REMEMBERED)(self._look_for_plain_folder)

    def real(self, start: str, path: str, use: Use, follow: bool = True) -> str:
        """The path to use in place of `path`, which may be relative to the real folder `start`."""
        folder, name = self._walk(start, path, follow and use not in (Use.READ_LINK, Use.ENTRY, Use.CREATE))
        if use in (Use.WRITE, Use.EDIT):
            return self._to_write(folder, name, keep=use is Use.EDIT)
        found = self._target(folder, name)
        # A call that is bound to fail needs no stand-in, as in `makedirs(exist_ok=True)`.
        if use is Use.ENTRY or (use is Use.CREATE and not _is(bool, found)):
            return os.path.join(self._changeable(folder), name) if _is(stat.S_ISDIR, folder) else found
        return found if use is Use.ENTER else self._view(found)

    def _to_write(self, folder: str, name: str, keep: bool) -> str:
        original = self._target(folder, name)
        if self._is_ours(original) or not _is(stat.S_ISDIR, folder):
            return original
        if _is(stat.S_ISDIR, original):
            return self._changeable(original)
        if _is(lambda mode: not stat.S_ISREG(mode) and not stat.S_ISLNK(mode), original):
            return original  # A pipe, a socket or a device.
        entry = os.path.join(self._changeable(folder), name)
        if _is(stat.S_ISREG, original):
            self._copy(original, entry, keep)
        return entry

    def _walk(self, start: str, path: str, follow: bool) -> tuple[str, str]:
        """The real folder that holds the last name, and that name."""
        folders, names, links = [*_way_to("/" if path.startswith("/") else start)], path.split("/")[::-1], 0
        changed = posix.listdir(self._root)
        while names:
            name, folder = names.pop(), folders[-1]
            if any(names) and (plain := self._plain_folder(folder, name)) and plain[1] not in changed:
                folders.append(plain[0])
                continue
            if name == "..":
                if not _is(stat.S_ISDIR, folder):
                    return folder, name
                del folders[max(1, len(folders) - 1) :]
            if name in ("", ".", ".."):
                continue
            if folder.startswith(_KERNEL) and f"{folder}/".startswith(self._writable):
                return folder, os.path.join(name, *reversed(names))  # Links such as /dev/stdout are magic.
            last = not any(names)
            link = _link(self._target(folder, name)) if follow or not last else None
            if link and (links := links + 1) <= _MAX_LINKS:
                names += link.split("/")[::-1]
                del folders[1 if link.startswith("/") else len(folders) :]
            elif last:
                return folder, name
            else:
                folders.append(self._target(folder, name))
        return folders[-1], ""

    def _look_for_plain_folder(self, folder: str, name: str) -> tuple[str, str] | None:
        """If both are the user's folders: the path, and the name of a stand-in that would hide it.

        A trial cannot change those, so the answer is kept. Imports walk them tens of thousands of times.
        """
        entry = os.path.join(folder, name)
        plain = name not in ("", ".", "..") and not self._is_ours(entry) and _is(stat.S_ISDIR, entry)
        return (entry, _name_for(folder)) if plain else None

    def _target(self, folder: str, name: str) -> str:
        if not name:
            return folder
        entry = os.path.join(self._view(folder), name)
        link = _link(entry) if self._is_ours(entry) else None
        return link[1:] if link and link.startswith("//") else entry

    def _is_ours(self, path: str) -> bool:
        return f"{path}/".startswith(self._writable)

    def _stand_in(self, folder: str) -> str:
        return f"{self._root}/{_name_for(folder)}"

    def _view(self, path: str) -> str:
        if self._is_ours(path) or not _is(stat.S_ISDIR, stand_in := self._stand_in(path)):
            return path
        return stand_in

    def _changeable(self, folder: str) -> str:
        if self._is_ours(view := self._view(folder)):
            return view
        if len(names := posix.listdir(folder)) > MAX_ENTRIES:
            raise PermissionError(
                errno.EACCES, f"it holds over {MAX_ENTRIES} files. Permission denied", folder
            )
        posix.mkdir(draft := self._draft())
        for name in names:
            posix.symlink("/" + os.path.join(folder, name), os.path.join(draft, name))
        try:
            posix.rename(draft, self._stand_in(folder))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another rank was first.
                raise
        return self._stand_in(folder)

    def _copy(self, original: str, entry: str, keep: bool) -> None:
        facts = posix.stat(original)
        if keep and facts.st_size > MAX_COPY_BYTES:
            raise PermissionError(
                errno.EACCES, "it is too large to copy for writing. Permission denied", original
            )
        flags, draft = os.O_WRONLY | os.O_CREAT, self._draft()
        with open(posix.open(draft, flags, stat.S_IMODE(facts.st_mode)), "wb") as copy:
            if keep:
                with open(posix.open(original, os.O_RDONLY), "rb") as source:
                    copy.writelines(iter(lambda: source.read(1024**2), b""))
        if _link(entry):  # Unless another rank was first.
            posix.rename(draft, entry)

    def _draft(self) -> str:
        return os.path.join(self._root, f"draft-{os.urandom(8).hex()}")


@functools.lru_cache(_REMEMBERED)
def _name_for(folder: str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(folder))


@functools.lru_cache(_REMEMBERED)
def _way_to(folder: str) -> tuple[str, ...]:
    return (*map(str, reversed(PurePosixPath(folder).parents)), str(PurePosixPath(folder)))


def _link(path: str) -> str | None:
    try:
        return posix.readlink(path)
    except OSError:
        return None


def _is(kind: Callable[[int], bool], path: str) -> bool:
    try:
        return kind(posix.lstat(path).st_mode)
    except OSError:
        return False
