"""The files that this process can change through memory, with no call that the view could see."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

_MAP_FIXED = 0x10
_MS_SYNC = 4


class Mapping(NamedTuple):
    start: int
    size: int
    offset: int
    path: str


def writable() -> list[Mapping]:
    mappings = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, rights, offset, *_, path = line.split(maxsplit=5)
        if rights == "rw-s":
            start, end = (int(bound, 16) for bound in span.split("-"))
            mappings.append(Mapping(start, end - start, int(offset, 16), path))
    return mappings


def flush(paths: Container[str]) -> None:
    """Write out the mappings of these files. Linux stamps a file only when a clean page is written to."""
    for start, size, _, path in writable():
        if path in paths:
            ctypes.CDLL(None).msync(ctypes.c_void_p(start), ctypes.c_size_t(size), _MS_SYNC)


def make_private(paths: Container[str]) -> None:
    """Have later writes to the mappings of these files go to copies of their pages."""
    rights = mmap.PROT_READ | mmap.PROT_WRITE
    for start, size, offset, path in writable():
        if path in paths:
            with open(path, "rb") as file:
                place = ctypes.c_void_p(start), ctypes.c_size_t(size)
                source = file.fileno(), ctypes.c_long(offset)
                ctypes.CDLL(None).mmap(*place, rights, mmap.MAP_PRIVATE | _MAP_FIXED, *source)
