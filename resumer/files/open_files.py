"""Keep track of the files that the script holds open for writing, and of its databases and mapped files."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import io
import mmap
import os
import weakref
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from resumer.files import calls

_MAP_FIXED = 0x10
_MS_SYNC = 4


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
        paths = {fd: path for fd, path in paths.items() if path not in console and os.path.isfile(path)}
        paths = {fd: path for fd, path in paths.items() if could_cover(path)}
        if not paths:
            return
        for file in gc.get_objects():
            if type(file) in (io.TextIOWrapper, io.BufferedWriter):
                with contextlib.suppress(OSError, ValueError):
                    if file.writable() and file.fileno() in paths:
                        self.paths[file.fileno()] = paths[file.fileno()]
                        self.add_object(file)

    def flush(self) -> None:
        if self.editable:
            with calls.below():
                flush_mappings(self.editable)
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
            watched |= self.editable & {mapping.path for mapping in writable_mappings()}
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


class Mapping(NamedTuple):
    start: int
    size: int
    offset: int
    path: str


def writable_mappings() -> list[Mapping]:
    """Return the files that this process can change through memory, with no call that the view could see."""
    mappings = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, rights, offset, *_, path = line.split(maxsplit=5)
        if rights == "rw-s":
            start, end = (int(bound, 16) for bound in span.split("-"))
            mappings.append(Mapping(start, end - start, int(offset, 16), path))
    return mappings


def flush_mappings(paths: Container[str]) -> None:
    """Write out the mappings of these files. Linux stamps a file only when a clean page is written to."""
    for start, size, _, path in writable_mappings():
        if path in paths:
            ctypes.CDLL(None).msync(ctypes.c_void_p(start), ctypes.c_size_t(size), _MS_SYNC)


def make_mappings_private(paths: Container[str]) -> None:
    """Have later writes to the mappings of these files go to copies of their pages."""
    rights = mmap.PROT_READ | mmap.PROT_WRITE
    for start, size, offset, path in writable_mappings():
        if path in paths:
            with open(path, "rb") as file:
                place = ctypes.c_void_p(start), ctypes.c_size_t(size)
                source = file.fileno(), ctypes.c_long(offset)
                ctypes.CDLL(None).mmap(*place, rights, mmap.MAP_PRIVATE | _MAP_FIXED, *source)
