"""Write a large file front to back, past the page cache where the file system allows.

Through the cache, a checkpoint costs more processor time than anything else in a save, and pushes the
job's data out of memory. Direct writes cost almost none, but need aligned memory: so other bytes go
through two buffers, one filling while the other is written.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import threading
from collections.abc import Callable
from pathlib import Path

from resumer.checkpoint import threads

PAGE = 4096
BUFFER_BYTES = 8 * 1024**2
_PAGES_AT_ONCE = 64 * 1024**2
_LARGE = 256 * 1024


class DirectWriter:
    """One file, written in order. One that exists keeps its pages."""

    def __init__(self, file: Path, start: int, beat: Callable[[], None]) -> None:
        """Open the file. Writing begins at `start`, a multiple of PAGE. `finish` fills in what lies before it."""
        self.beat = beat
        self._direct: int | None = None
        self._cached = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):
            self._direct = os.open(file, os.O_WRONLY | os.O_DIRECT)
        self._buffer = _aligned()
        self._other = _aligned()
        self._filled = 0
        self._offset = start
        self._writer: threading.Thread | None = None
        self._error: OSError | None = None

    def begin_with(self, pages: memoryview) -> None:
        """Write bytes that start on a page of memory, and so need no buffer. Call it before any `write`."""
        whole = len(pages) - len(pages) % PAGE
        for start in range(0, whole, _PAGES_AT_ONCE):
            self._write_out(pages[start : min(start + _PAGES_AT_ONCE, whole)], self._offset + start)
            self._wait()
            self.beat()
        self._offset += whole
        self._put(pages[whole:])

    def write(self, data: memoryview | bytes) -> None:
        while len(data) >= (room := BUFFER_BYTES - self._filled):
            self._put(memoryview(data)[:room])
            data = memoryview(data)[room:]
            self._wait()
            self._writer = threads.start(
                functools.partial(self._write_out, self._buffer, self._offset), "resumer-write"
            )
            self._buffer, self._other = self._other, self._buffer
            self._filled = 0
            self._offset = self._offset + BUFFER_BYTES
            self.beat()
        self._put(data)

    def finish(self, head: bytes) -> None:
        """Write what is left, put `head` at the file's start, and sync."""
        self._wait()
        _write_all(self._cached, self._buffer[: self._filled], self._offset)
        _write_all(self._cached, memoryview(head), 0)
        os.ftruncate(self._cached, max(len(head), self._offset + self._filled))
        os.fsync(self._cached)

    def close(self) -> None:
        if self._writer:
            self._writer.join()
        if self._direct is not None:
            os.close(self._direct)
        os.close(self._cached)

    def _put(self, data: memoryview | bytes) -> None:
        target = self._buffer[self._filled : self._filled + len(data)]
        if len(data) >= _LARGE and isinstance(data, memoryview) and not data.readonly:
            # Unlike an assignment, this releases the interpreter's lock, which training needs.
            ctypes.memmove(_address(target), _address(data), len(data))
        else:
            target[:] = data
        self._filled += len(data)

    def _wait(self) -> None:
        if self._writer:
            self._writer.join()
        if self._error:
            raise self._error

    def _write_out(self, buffer: memoryview, offset: int) -> None:
        try:
            if self._direct is not None:
                try:
                    return _write_all(self._direct, buffer, offset)
                except OSError as error:
                    # Some file systems open for direct writes, but take none, or none from a driver's memory.
                    if error.errno not in (errno.EINVAL, errno.EFAULT):
                        raise
            _write_all(self._cached, buffer, offset)
        except OSError as error:
            self._error = error


def _aligned() -> memoryview:
    pages = mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, 2 * 1024**2)  # A few bytes alone should not cost a large page.
    return memoryview(pages)


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def _write_all(descriptor: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
