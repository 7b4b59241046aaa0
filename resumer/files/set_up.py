"""Work out what the script's set-up is to see in place of the real files, and note what it does with them.

A later set-up sees the files that the first one found. Only caches are an exception, since they may take long to build.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from resumer.files import calls, configs, history
from resumer.files.history import SET_UP, History, Kind, LostError, Version
from resumer.files.journal import Journal
from resumer.files.new_names import NewNames
from resumer.files.scope import Scope
from resumer.files.scratch import Use
from resumer.rundir.layout import RunDir


class SetUp:
    """One rank's set-up, compared with those of the earlier attempts in `past`."""

    def __init__(
        self,
        run: RunDir,
        rank: int,
        scope: Scope,
        past: History,
        journal: Journal | None,
        *,
        hides_caches: bool,
    ) -> None:
        self._scope = scope
        self._past = past
        self._journal = journal
        self.earlier = _versions_before_run(past, run, hides_caches=hides_caches)
        self.written: set[str] = set()
        self.emptied: set[str] = set()
        """The files that it has last opened to empty them. If it maps one, the checkpoint has its content."""
        self._unused: set[str] = set()
        """The files that it has made, and has neither looked for nor read."""
        self._known = {entry.path for entry in past.entries} | past.stamps.keys()
        self._around_outputs = _folders_around_outputs(past)
        self._appended = {entry.path for entry in past.entries if entry.site.startswith(Use.APPEND.name)}
        made = (entry for entry in past.entries if entry.save == SET_UP and entry.kind is Kind.ABSENT)
        self._own_folders = {entry.path for entry in made if entry.site.startswith(Use.FOLDER.name)}
        """The folders that an earlier set-up has made, and this one has not yet."""
        sites = {
            entry.site: entry.path
            for entry in past.entries
            if entry.site and entry.rank == rank and self._is_hidden_or_own_folder(entry.path)
        }
        self.new_names = NewNames(history.folder_of(run) / "links", scope, sites, self._known, self.earlier)

    def _is_hidden_or_own_folder(self, path: str) -> bool:
        if path in self.earlier:
            return self.earlier[path] is None
        return self._past.has_trained and path in self._own_folders

    def paths_to_watch(self) -> list[str]:
        """Return the paths whose reads have to go through the view."""
        return [*self._known, *self._around_outputs, *self._unused]

    def is_output(self, path: str, use: Use) -> bool:
        """Return whether a write would change one of the run's outputs, or repeat an earlier set-up's log lines."""
        if path in self.earlier or path in self._past.stamps or path in self._around_outputs:
            return True
        is_logged_again = use is Use.APPEND and path in self._appended and path not in self.written
        return is_logged_again and os.path.exists(path)

    def makes_again(self, folder: str) -> bool:
        """Note that it makes a folder. Return True the first time, if an earlier set-up has made that too."""
        is_own = folder in self._own_folders
        self._own_folders.discard(folder)
        return is_own

    def note_read(self, path: str, real_path: str) -> None:
        if path not in self._known:
            configs.note_read(real_path)
            self._note_use(path)

    def note_change(self, path: str, use: Use) -> None:
        """Record a real change, with the place in the script that makes it."""
        assert self._journal is not None
        self.written.add(path)
        if use is Use.WRITE:
            self.emptied.add(path)
        elif use is Use.EDIT:
            self.emptied.discard(path)
        site = self._scope.site(path, use)
        if not site or path in self._known:
            return
        self._journal.changing(path, use, site=site)
        if use is not Use.FOLDER:
            self._unused.add(path)
            calls.names.add(os.path.basename(path))
        if path in self.new_names.missed:
            self._note_use(path)

    def _note_use(self, path: str) -> None:
        if self._journal and path in self._unused:
            self._unused.remove(path)
            self._journal.used(path)

    def remove_links(self) -> None:
        """Remove the links that lead from this attempt's new names to the first ones."""
        self.new_names.remove_links(self._is_the_runs)

    def _is_the_runs(self, path: str) -> bool:
        return path in self._known or path in self.written or bool(self._journal and self._journal.has(path))


def _folders_around_outputs(past: History) -> set[str]:
    return {str(folder) for path in past.stamps for folder in Path(path).parents}


def _versions_before_run(past: History, run: RunDir, *, hides_caches: bool) -> dict[str, Version | None]:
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
    around_outputs = _folders_around_outputs(past)
    for path in made:
        if history.stamp_of(path) != "folder":
            continue
        if path in around_outputs:
            earlier[path] = None
        elif os.path.dirname(path) in around_outputs or os.path.dirname(path) not in made:
            earlier |= dict.fromkeys(_unless_cache(path, made, past))
    return earlier


def versions_at(run: RunDir, mark: history.Mark, workdir: str) -> dict[str, Version | None]:
    """Return the versions that another run's files had at one of its checkpoints, or at its beginning."""
    past = history.read(run, run.last_attempt_number() + 1, workdir)
    if mark == history.BEGINNING:
        return _versions_before_run(past, run, hides_caches=True)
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
