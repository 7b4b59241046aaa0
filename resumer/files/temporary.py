"""The folders and files that the script has made through `tempfile`. Each attempt has its own, under other names.

A checkpoint has a marker in place of such a path. It says which line made the path, and how many newer ones from
that line still exist, so a resume finds the one that it has made in the same way.
"""

from __future__ import annotations

import linecache
import os
from types import FrameType

import xxhash

_MOST_PER_LINE = 100


class Temporary:
    def __init__(self) -> None:
        self._made: dict[str, list[str]] = {}
        self.earlier: dict[str, str] = {}
        """The restored checkpoint's paths, by their markers. One that this attempt has not made again stays."""
        self.changed: set[str] = set()
        """The paths in them that the script has changed since its set-up."""

    def add(self, path: str, frame: FrameType) -> None:
        """Note a path that this frame of the script's is making."""
        line = frame.f_code.co_name + linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        paths = self._made.setdefault(xxhash.xxh32_hexdigest(line.encode(errors="replace")), [])
        if path not in paths:
            paths[:] = [*filter(os.path.lexists, paths[-_MOST_PER_LINE:]), path]

    def paths(self) -> dict[str, str]:
        """Return the paths by their markers."""
        paths = dict(self.earlier)
        for line, made in self._made.items():
            living = filter(os.path.lexists, reversed(made))
            paths |= {f"\0run.temporary.{line}.{number}\0": path for number, path in enumerate(living)}
        return paths

    def changed_in(self, roots: dict[str, str]) -> dict[str, str]:
        """Return the changed paths that lie in these, by their marked names, and forget the others."""
        changed = {}
        for path in list(self.changed):
            marker = next(
                (marker for marker, root in roots.items() if f"{path}/".startswith(f"{root}/")), None
            )
            if marker:
                changed[marker + path.removeprefix(roots[marker])] = path
            else:
                self.changed.discard(path)
        return changed
