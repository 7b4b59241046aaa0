"""File operations for a directory that others may have written, and that must survive a power cut."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import stat
from pathlib import Path
from typing import Any, BinaryIO

from resumer.errors import Damaged

MAX_RECORD_BYTES = 64 * 1024**2


def open_plain(path: Path) -> BinaryIO:
    """Open a regular file for reading. A link could lead out of the run, and a FIFO would block."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENXIO):
            raise Damaged(f"{path} is a link or a socket, not a plain file") from None
        raise
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Damaged(f"{path} is not a plain file")
    return os.fdopen(descriptor, "rb")


def parse_json(raw: bytes, what: object) -> Any:
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        raise Damaged(f"{what} is not valid JSON") from None


def read_json(path: Path) -> Any:
    """None if there is no such file."""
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


def replace(path: Path, text: str, *, sync: bool = True) -> None:
    """Readers see the old content or the new, never a part."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with temporary.open("xb") as file:
            file.write(text.encode(errors="surrogateescape"))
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
    """Not every file system has hard links. A copy is synced."""
    try:
        os.link(source, target)
    except OSError:
        with open_plain(source) as original, target.open("xb") as copy:
            shutil.copyfileobj(original, copy, 8 * 1024**2)
            copy.flush()
            os.fsync(copy.fileno())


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
    """The names of the real folders in `path`: links are not followed."""
    try:
        with os.scandir(path) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
