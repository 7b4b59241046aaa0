"""Work out what a later set-up is to see in place of the real files: those that the first set-up found.

Only caches are an exception, since they may take long to build.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from resumer.files import history
from resumer.files.history import SET_UP, History, Kind, LostError, Version
from resumer.rundir.layout import RunDir


def versions(past: History, run: RunDir, *, hides_caches: bool) -> dict[str, Version | None]:
    """Return what each of the run's outputs was before the run, with None for one that did not exist."""
    earlier: dict[str, Version | None] = {}
    by_path = past.by_path()
    for path, entries in by_path.items():
        is_output = path in past.stamps or (hides_caches and past.has_trained)
        if is_output and not any(entry.kind is Kind.WATCHED for entry in entries):
            with contextlib.suppress(LostError):
                earlier[path] = history.version_in(entries, run)
    if not past.has_trained:
        return earlier
    firsts = (entries[0] for entries in by_path.values())
    made = {first.path for first in firsts if first.save == SET_UP and first.kind is Kind.ABSENT}
    around_outputs = {str(folder) for path in past.stamps for folder in Path(path).parents}
    for path in made:
        if history.stamp_of(path) != "folder":
            continue
        if path in around_outputs:
            earlier[path] = None
        elif os.path.dirname(path) in around_outputs or os.path.dirname(path) not in made:
            earlier |= dict.fromkeys(_unless_cache(path, made, past))
    return earlier


def as_of(run: RunDir, mark: history.Mark, workdir: str) -> dict[str, Version | None]:
    """Return the versions that another run's files had at one of its checkpoints, or at its beginning."""
    past = history.read(run, run.last_attempt_number() + 1, workdir)
    if mark == history.BEGINNING:
        return versions(past, run, hides_caches=True)
    earlier: dict[str, Version | None] = {}
    for path, entries in past.by_path().items():
        later = [entry for entry in history.since(entries, mark) if entry.kind is not Kind.DISTURBED]
        if later and later[0].kind is not Kind.WATCHED:
            with contextlib.suppress(LostError):
                earlier[path] = history.version_in(later, run)
    return earlier


def _unless_cache(folder: str, made: set[str], past: History) -> list[str]:
    """Return a folder of the set-up's with all that is in it, or nothing if it may be a cache.

    A set-up looks for a cache's files, or reads them. It may also leave a large one for training to read.
    """
    paths = [folder]
    size = 0
    for path in map(str, Path(folder).rglob("*")):
        size += os.lstat(path).st_size
        if path not in made or path in past.used or size > history.LARGE_BYTES:
            return []
        paths.append(path)
    return paths
