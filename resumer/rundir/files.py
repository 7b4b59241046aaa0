"""Read and write files and records in a directory that others may have written, and that must survive a power cut.

A record is a dataclass in a JSON file. The type of each field is checked as it is read.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import json
import os
import shutil
import stat
import time
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from resumer.errors import Damaged

MAX_RECORD_BYTES = 64 * 1024**2

CACHE_SECONDS = 75.0
"""How long another host's change may take to show here. NFS caches a folder's entries for up to 60 s."""

_LOCAL_TYPES = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}
_EMPTY_PATH = 0x1000
_FORCE_SYNC = 0x2000
_BASIC_STATS = 0x7FF

T = TypeVar("T")


def open_plain(path: Path) -> BinaryIO:
    """Open a regular file for reading. A link could lead out of the run, and a FIFO would block."""
    exists_now(path)
    try:
        file = _open_plain(path)
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    # Another host has replaced it, and this one has the old file in its cache.
    os.listdir(os.path.dirname(os.path.abspath(path)))
    return _open_plain(path)


def _open_plain(path: Path) -> BinaryIO:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENXIO):
            raise Damaged(f"{path} is a link or a socket, not a plain file") from None
        raise
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, descriptor)
        refresh(descriptor)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise Damaged(f"{path} is not a plain file")
        on_failure.pop_all()
    return os.fdopen(descriptor, "rb")


def refresh(descriptor: int) -> None:
    """Ask the server for the file's size. With a cached one, a file that was replaced reads as cut short."""
    if statx := getattr(_libc(), "statx", None):
        statx(descriptor, b"", _EMPTY_PATH | _FORCE_SYNC, _BASIC_STATS, ctypes.create_string_buffer(256))


def exists_now(path: str | Path) -> bool:
    """Return whether a path exists, even if this host has cached that it does not.

    On NFS and on FUSE, a listing of its folder corrects that cache.
    """
    if os.path.lexists(path):
        return True
    folder, name = os.path.split(os.path.abspath(path))
    try:
        return exists_now(folder) and name in os.listdir(folder)
    except OSError:
        return False


def make_folder(path: str | Path, *, parents: bool = True) -> None:
    """Make a folder that another host may be making too."""
    if not os.path.isdir(path):
        if parents:
            make_folder(os.path.dirname(os.path.abspath(path)))
        try:
            os.mkdir(path)
        except FileExistsError:
            if not (exists_now(path) and os.path.isdir(path)):
                raise


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def file_system(path: Path) -> str:
    """Return the type of the mount that holds a path, such as nfs4 or lustre."""
    path = Path(os.path.realpath(path))
    with contextlib.suppress(OSError), open("/proc/self/mounts", encoding="unicode_escape") as mounts:
        rows = [row.rsplit(" ", 4) for row in mounts]
        holding = [
            (point, row[1])
            for row in rows
            if len(row) == 5 and path.is_relative_to(point := row[0].partition(" ")[2])
        ]
        return max(reversed(holding), key=lambda mount: len(mount[0]), default=("", "unknown"))[1]
    return "unknown"


def is_local(path: Path) -> bool:
    """Return whether it is on a disk of this host, whose page cache serves all processes."""
    return file_system(path) in _LOCAL_TYPES


def has_page_cache(path: Path) -> bool:
    """Return whether bytes that were read once are known to come from memory the next time."""
    return file_system(path) in {*_LOCAL_TYPES, "nfs", "nfs4", "lustre", "ceph"}


def parse_json(raw: bytes, what: object) -> Any:
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        raise Damaged(f"{what} is not valid JSON") from None


def read_json(path: Path) -> Any:
    """Return a file's value, or None if it is absent.

    Try again if NFS gives a stale handle, as it was just replaced.
    """
    for pause in (0, 0.1, 0.5, 2):
        try:
            return _read_json(path)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(pause)
    return _read_json(path)


def _read_json(path: Path) -> Any:
    try:
        with open_plain(path) as file:
            if os.fstat(file.fileno()).st_size > MAX_RECORD_BYTES:
                raise Damaged(f"{path} is larger than any record")
            return parse_json(file.read(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def tail(path: Path, count: int = 4000) -> str:
    try:
        with open_plain(path) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - count))
            return file.read().decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def replace(path: Path, text: str | bytes, *, sync: bool = True) -> None:
    """Write a file so that readers see the old content or the new, and never a part."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with temporary.open("xb") as file:
            file.write(text if isinstance(text, bytes) else text.encode(errors="surrogateescape"))
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if sync:
        sync_directory(path.parent)


def link_or_copy(source: Path, target: Path) -> None:
    """Make a hard link, or a synced copy where that is not possible."""
    try:
        os.link(source, target)
    except OSError:
        with open_plain(source) as original:
            copy(original, target)


def copy(original: BinaryIO, target: Path) -> None:
    """Copy into a new file, and sync that."""
    with target.open("xb") as file:
        shutil.copyfileobj(original, file, 8 * 1024**2)
        file.flush()
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems need none.
            raise
    finally:
        os.close(descriptor)


def folders(path: Path) -> list[str]:
    """Return the names of the real folders in `path`: links are not followed."""
    exists_now(path)
    try:
        with os.scandir(path) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def write_record(path: Path, record: Any, *, sync: bool = True) -> None:
    replace(path, record_text(record), sync=sync)


def record_text(record: Any) -> str:
    # Not msgspec's own JSON, which has no NaN, and refuses paths that are not UTF-8.
    return json.dumps(record, default=vars) + "\n"


def read_record(path: Path, kind: type[T]) -> T | None:
    data = read_json(path)
    return None if data is None else build_record(kind, data, path)


def build_record(kind: type[T], data: object, what: object) -> T:
    """Build a record from JSON's values.

    Unknown fields are ignored and missing ones take their defaults, so records can grow.
    """
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, OverflowError) as error:
        raise Damaged(f"{what} is not a valid record: {error}") from None
