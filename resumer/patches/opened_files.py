"""Note which configuration files the script reads, so that a resume can tell whether one has changed.

Python cannot remove an audit hook, so the undo only silences it.
"""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path
from typing import Any

import xxhash

from resumer.patches import base

SUFFIXES = (".yaml", ".yml", ".json", ".jsonnet", ".toml", ".cfg", ".ini", ".conf", ".gin", ".txt", ".py")
MAX_FILES, MAX_BYTES = 300, 1024**2

read: dict[str, str | None] = {}
"""The digest that each file had when it was first opened, by its absolute path."""

written: set[str] = set()
watching = False
"""Whether reads are noted. Those after the script's set-up are data."""

_installed = _hooked = False


def digest(path: str) -> str | None:
    """None for anything but a small regular file."""
    try:
        facts = os.stat(path)
        small = stat.S_ISREG(facts.st_mode) and facts.st_size <= MAX_BYTES
        return xxhash.xxh3_64_hexdigest(Path(path).read_bytes()) if small else None
    except (OSError, ValueError):
        return None


def install() -> base.Undo:
    """A supervised rank calls it before its script starts, and `resumer.start` calls it again."""
    global watching, _installed, _hooked
    if not _hooked:
        sys.addaudithook(_hook)
    watching = _installed = _hooked = True
    return _undo


def _undo() -> None:
    global _installed
    _installed = False


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if (event != "open" and event != "os.rename") or not _installed:
        return
    given = arguments[0 if event == "open" else 1]
    if not isinstance(given, (str, os.PathLike)) or not str(given).endswith(SUFFIXES):
        return
    if "/site-packages/" in (path := os.path.abspath(given)):
        return
    if event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        if watching or path in read:
            written.add(path)
    elif watching and path not in read and len(read) < MAX_FILES:
        read[path] = None  # Taking the digest opens it again.
        read[path] = digest(path)
