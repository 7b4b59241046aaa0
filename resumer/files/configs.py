"""Note which configuration files the script's set-up reads, so that a resume can tell whether one has changed."""

from __future__ import annotations

import os
import stat
from pathlib import Path

import xxhash

SUFFIXES = (".yaml", ".yml", ".json", ".jsonnet", ".toml", ".cfg", ".ini", ".conf", ".gin", ".txt", ".py")
MAX_FILES = 300
MAX_BYTES = 1024**2

read: dict[str, str | None] = {}
"""The digest that each file had when it was first opened, by its absolute path."""

written: set[str] = set()


def digest(path: str) -> str | None:
    """Return the digest of the file, or None for anything but a small regular file."""
    try:
        facts = os.stat(path)
        small = stat.S_ISREG(facts.st_mode) and facts.st_size <= MAX_BYTES
        return xxhash.xxh3_64_hexdigest(Path(path).read_bytes()) if small else None
    except (OSError, ValueError):
        return None


def note_read(path: str) -> None:
    if path.endswith(SUFFIXES) and path not in read and len(read) < MAX_FILES:
        read[path] = digest(path)


def note_written(path: str, *, in_set_up: bool) -> None:
    if path in read or (in_set_up and path.endswith(SUFFIXES)):
        written.add(path)
