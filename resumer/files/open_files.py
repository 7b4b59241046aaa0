"""Keep track of the files that the script holds open for writing, and of its databases and mapped files."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import os
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

from resumer.files import calls, mappings


class OpenFiles:
    def __init__(self) -> None:
        self.paths: dict[int, str] = {}
        """The path that the script knows, by descriptor."""
        self.objects: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
        self.editable: set[str] = set()
        """The files that were opened for reading and writing, and so may be mapped."""
        self.databases: set[str] = set()

    def has(self, path: str) -> bool:
        return path in self.paths.values()

    def add_object(self, file: IO[Any]) -> None:
        """Follow the file object of a descriptor in `paths`, whose buffer has to be flushed."""
        self.objects.add(file)
        calls.report_closing(file)

    def adopt(self, could_cover: Callable[[str], bool]) -> None:
        """Follow the files that the script has opened for writing ahead of `resumer.start`."""
        paths = dict(descriptors())
        console = {paths.get(1), paths.get(2)}
        paths = {fd: path for fd, path in paths.items() if path not in console and could_cover(path)}
        if not any(map(os.path.isfile, paths.values())):
            return
        for file in gc.get_objects():
            if type(file) in (io.TextIOWrapper, io.BufferedWriter):
                with contextlib.suppress(OSError, ValueError, KeyError):
                    if file.writable() and os.path.isfile(paths[file.fileno()]):
                        self.paths[file.fileno()] = paths[file.fileno()]
                        self.add_object(file)

    def flush(self) -> None:
        if self.editable:
            with calls.below():
                mappings.flush(self.editable)
        for file in list(self.objects):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                file.flush()

    def held(self) -> dict[str, bool]:
        """Return the open files that are not `watched`, each with whether it is only appended to."""
        held = {}
        watched = self.watched()
        for descriptor, path in list(self.paths.items()):
            with contextlib.suppress(OSError):
                if path not in watched and os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    held[path] = has_flag(descriptor, os.O_APPEND)
        return held

    def watched(self) -> set[str]:
        """Return the databases and mapped files, which can only be compared."""
        watched = self.databases | {f"{path}-wal" for path in self.databases}
        if self.editable:
            watched |= self.editable & {mapping.path for mapping in mappings.writable()}
        return watched

    def follow_rename(self, old: str, new: str) -> list[str]:
        """Give the open files at or under the old path their new paths, and return those."""
        moved = {
            descriptor: new + path.removeprefix(old)
            for descriptor, path in list(self.paths.items())
            if f"{path}/".startswith(f"{old}/")
        }
        self.paths |= moved
        return list(moved.values())


def descriptors() -> Iterator[tuple[int, str]]:
    """Yield each descriptor of this process, with the real path that it leads to."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield int(name), os.readlink(f"/proc/self/fd/{name}")


def has_flag(descriptor: int, flag: int) -> bool:
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & flag)


def is_writable(descriptor: int) -> bool:
    return has_flag(descriptor, os.O_WRONLY | os.O_RDWR)


def redirect(descriptor: int, real: str, *, appends: bool) -> None:
    """Have an open descriptor lead to another file: to its end if it `appends`, and else to the same position."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    new = os.open(real, flags | (os.O_CREAT if appends else 0), 0o666)
    if appends:
        os.lseek(new, 0, os.SEEK_END)
    else:
        os.lseek(new, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(new, descriptor, os.get_inheritable(descriptor))
    os.close(new)
