"""Put the script's files back as they were at a checkpoint. One process does so, while no rank uses them.

A file is given a second name in the attempt's folder before it is touched, and is then replaced in one step. The
history is rewritten last. So after a kill or a full disk every version is whole, and the next attempt goes on.
Other runs may write meanwhile, so a file is touched only while it is still as the plan has found it.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import math
import os
import shutil
import signal
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from resumer.errors import Damaged, Refused
from resumer.files import history
from resumer.files.history import OPEN, SET_UP, Entry, History, Kind, LostError, Mark, Version, stamp_of
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir

_CLOCK_SECONDS = 2.0
_OUTLIVING_SECONDS = 120.0
"""How long ranks may write after the last sign of life. Those come every 30 s, and ranks with no lead get 60 s more."""
_TICK_SECONDS = 0.011
"""File systems take their times from a clock that may move only this often."""
_MOST_ORDERED = 100
_LEASE_TRIES = 20
_LEASE_PAUSE_SECONDS = 0.001


@dataclass
class Outcome:
    folder: str
    """Where the newer versions are now, each under its whole path."""
    displaced: list[str] = field(default_factory=list)
    changed_unseen: list[str] = field(default_factory=list)
    """The databases and mapped files that have changed since the checkpoint."""
    stale: dict[str, str] = field(default_factory=dict)
    """The other files that are not as of the checkpoint, with the stamps that they had then."""
    left_alone: list[str] = field(default_factory=list)
    """Those of them that this rollback has come across."""


class _Change(NamedTuple):
    """What the plan has decided for one path."""

    path: str
    found: str
    """The stamp of the file that the plan has taken for the run's own."""
    version: Version | None

    def is_cut(self) -> bool:
        """Return whether the version is the beginning of the file that is there."""
        return self.version is not None and self.version.is_file and self.version.source == self.path


def roll_back(run: RunDir, attempt: AttemptDir, past: History, mark: Mark) -> Outcome:
    """Take back what training has done since the mark, and merge the journals of the earlier attempts."""
    outcome = Outcome(f"{attempt.path}/files")
    changes = _plan(run, past, mark, outcome)
    try:
        for change in reversed(changes):
            _clear(change, outcome)
        for change in sorted(changes, key=_Change.is_cut):  # Cuts last: they change a log's hard links too.
            _put_back(change, outcome)
        restored = []
        for path, _, version in changes:
            if path in outcome.left_alone:
                past.stale[path] = version.stamp if version else ""
            else:
                restored.append(path)
        folders = set(map(os.path.dirname, restored))
        order_by_age(path for path in past.stamps if os.path.dirname(path) in folders)
        for folder in folders:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                files.sync_directory(Path(folder))
        _merge(run, attempt.number, past, mark, restored)
    except OSError as error:
        raise Refused(
            f"the script's files could not be put back as they were at the checkpoint: {error}\n"
            "No version is lost. Make room, or mend the permissions, and resume the run."
        ) from None
    outcome.stale = past.stale
    outcome.displaced = [path for path in outcome.displaced if path not in outcome.left_alone]
    return outcome


def _plan(run: RunDir, past: History, mark: Mark, outcome: Outcome) -> list[_Change]:
    """Return the version that each path is to get, folders first, and note those that cannot have it."""
    planned = []
    if any((number, save) < mark < (by, 0) for number, save, by in past.cuts):
        past.stale |= dict.fromkeys(past.stamps, "taken back")  # The files have been at an older checkpoint.
    for path, entries in past.by_path().items():
        recent = history.since(entries, (past.merged, 0))
        if any(entry.mark < mark and entry.kind in (Kind.KEPT, Kind.ABSENT) for entry in recent):
            past.stale.pop(path, None)  # The run has written it anew.
        later = history.since(entries, mark)
        changes = [entry for entry in later if entry.kind is not Kind.DISTURBED]
        left_as = past.stamps.get(path, [OPEN])
        if not changes:
            if left_as and stamp_of(path) not in left_as and not any(one.startswith(OPEN) for one in left_as):
                past.stale.setdefault(path, left_as[-1])  # Someone has changed it while the run was away.
            continue
        watched = [entry for entry in changes if entry.kind is Kind.WATCHED and entry.mark == changes[0].mark]
        if watched:
            if history.content_stamp_of(path) != watched[0].stamp:
                outcome.changed_unseen.append(path)
            continue
        try:
            found = stamp_of(path)
            version = history.version_in(later, run)
            change = _Change(path, found, version)
            if change.is_cut() and _is_written_anew(path, changes):
                raise LostError
            if not _is_in_place(path, version) and _is_anothers(run, path, later, past):
                raise LostError
            planned.append(change)
        except LostError:
            if stamp_of(path) != changes[0].stamp:
                past.stale[path] = changes[0].stamp
                outcome.left_alone.append(path)
    return sorted(planned, key=lambda change: change.path)


def _is_written_anew(path: str, appends: list[Entry]) -> bool:
    """Return whether a file that the run has only appended to begins with other bytes now."""
    if len({entry.rank for entry in appends}) > 1:  # On NFS, ranks that append write over each other's lines.
        return False
    return appends[0].tail not in ("", history.tail_of(path, appends[0].size))


def _is_anothers(run: RunDir, path: str, later: list[Entry], past: History) -> bool:
    """Return whether anyone else has changed the file since the first of these entries."""
    now = stamp_of(path)
    if now in ("", "folder") or any(entry.stamp == now for entry in later[:1]):
        return False
    has_one_writer = len({entry.rank for entry in later}) == 1
    if has_one_writer and any(entry.kind is Kind.DISTURBED for entry in later[1:]):
        return True
    for stamp in past.stamps.get(path, [f"{OPEN} {later[-1].attempt}"]):
        if stamp == now:
            return False
        if stamp.startswith(OPEN) and os.lstat(path).st_mtime <= _end_of(run.attempt(int(stamp.split()[1]))):
            return False
    return True


def _is_in_place(path: str, version: Version | None) -> bool:
    """Return whether the path is this version already. Some file systems give times in whole seconds."""
    now = stamp_of(path)
    if version is None or not version.is_file:
        return now == (version.stamp if version else "")
    if version.source == path:
        return os.path.isfile(path) and os.path.getsize(path) == version.size
    if now != version.stamp:
        return False
    if version.size > history.LARGE_BYTES:
        return os.path.samefile(path, version.source)
    with open(version.source, "rb") as kept:
        return kept.read(version.size) == Path(path).read_bytes()


def _end_of(attempt: AttemptDir) -> float:
    """Return a time by which the attempt was over, on the file system's clock."""
    end = math.inf
    with contextlib.suppress(OSError):  # The end of an attempt that was killed is recorded only by the next.
        end = attempt.sign_of_life.stat().st_mtime + _OUTLIVING_SECONDS
    with contextlib.suppress(OSError, Damaged):
        record = attempt.record()
        if record and record.ended:
            end = min(end, (attempt.path / "attempt.json").stat().st_mtime + _CLOCK_SECONDS)
    return end


def _clear(change: _Change, outcome: Outcome) -> None:
    """Remove what is at the path, unless the version can take its place in one step."""
    path, _, version = change
    now = stamp_of(path)
    is_folder = version is not None and version.kind is Kind.FOLDER
    if now == "folder" and not is_folder:
        with contextlib.suppress(OSError):  # It holds files that are not the run's.
            os.rmdir(path)
    elif now not in ("", "folder") and (version is None or is_folder) and _displace(change, outcome, True):
        os.unlink(path)


def _put_back(change: _Change, outcome: Outcome) -> None:
    path, _, version = change
    if not version or path in outcome.left_alone or stamp_of(path) == "folder" or _is_in_place(path, version):
        return
    if change.is_cut():
        _cut_back(change, version, outcome)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if version.kind is Kind.FOLDER:
        os.mkdir(path)
        return
    with draft_for(path) as draft:
        if version.is_file and stamp_of(version.source) == version.stamp:
            history.keep(version.source, draft, may_link=version.size > history.LARGE_BYTES)
        else:
            version.copy_to(draft)
        if not os.path.lexists(path) or _displace(change, outcome, may_link=True):
            os.rename(draft, path)


def _cut_back(change: _Change, version: Version, outcome: Outcome) -> None:
    """Shorten a log in place, so that `tail -f` and a shell's `>>` still lead to it."""
    if not _displace(change, outcome, may_link=False):
        return
    with open(change.path, "r+b") as file:
        _take_lease(file)
        if _confirm(change, outcome):
            file.truncate(version.size)
            version.set_time(change.path)


def _take_lease(file: IO[bytes]) -> None:
    """Have others who open the file wait until it is closed here, or a line that they add could be cut off unseen.

    There is no lease on a file that another keeps open, nor on most network file systems.
    """
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The default, SIGIO, would end this process.
    for _ in range(_LEASE_TRIES):
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return
        except OSError:
            time.sleep(_LEASE_PAUSE_SECONDS)


def _confirm(change: _Change, outcome: Outcome) -> bool:
    """Return whether the file is still as the plan has found it. If not, note that it is left alone."""
    if stamp_of(change.path) == change.found:
        return True
    outcome.left_alone.append(change.path)
    return False


@contextlib.contextmanager
def draft_for(path: str) -> Iterator[str]:
    """Give a free name beside the path, for a file that is to replace it. A draft that is left over is removed."""
    folder, name = os.path.split(path)
    draft = Path(folder, f".{name[:200]}.resumer")
    draft.unlink(missing_ok=True)
    try:
        yield str(draft)
    finally:
        draft.unlink(missing_ok=True)


def order_by_age(paths: Iterable[str]) -> None:
    """Give each folder's newest files ctimes in the order of their mtimes. Scripts prune checkpoints by either."""
    by_folder: dict[str, list[tuple[float, float, str]]] = {}
    for path in paths:
        with contextlib.suppress(OSError):  # It may be gone, even just now.
            facts = os.stat(path)
            if stat.S_ISREG(facts.st_mode):
                by_folder.setdefault(os.path.dirname(path), []).append((facts.st_mtime, facts.st_ctime, path))
    disordered = []
    for in_folder in by_folder.values():
        newest = sorted(in_folder, key=lambda file: file[0])[-_MOST_ORDERED:]
        ctimes = [ctime for _, ctime, _ in newest]
        if ctimes != sorted(set(ctimes)):
            disordered.append([path for _, _, path in newest])
    for one_of_each in itertools.zip_longest(*disordered):
        time.sleep(_TICK_SECONDS)
        for path in filter(None, one_of_each):
            with contextlib.suppress(PermissionError, FileNotFoundError):
                os.chmod(path, os.stat(path).st_mode)


def _displace(change: _Change, outcome: Outcome, may_link: bool) -> bool:
    """Keep the file in the attempt's folder. Return False if someone has changed it since the plan."""
    if not _confirm(change, outcome):
        return False
    history.keep(change.path, outcome.folder + change.path, may_link=may_link)
    outcome.displaced.append(change.path)
    return _confirm(change, outcome)


def _merge(run: RunDir, attempt: int, past: History, mark: Mark, restored: list[str]) -> None:
    if not past.entries and not past.has_trained:
        return
    for path, entries in past.by_path().items():
        if path in past.stale:  # Later set-ups must still see what it was before the run.
            entries[0].save = SET_UP
    past.entries = [entry for entry in past.entries if entry.mark < mark or entry.save == SET_UP]
    past.stamps |= {path: [stamp_of(path)] for path in restored}
    past.cuts.append((*mark, attempt))
    past.merged = attempt
    history.write(run, past)
    needed = {entry.source for entry in past.entries}
    for number, journal in history.journals(run):
        if number < attempt:
            journal.unlink()
    for kept in history.folder_of(run).glob("kept/*"):
        if kept.name not in needed and int(kept.name.partition("-")[0]) < attempt:
            kept.unlink()
    for scratch in history.folder_of(run).glob("scratch-*"):
        if int(scratch.name.split("-")[1]) < attempt:
            shutil.rmtree(scratch, ignore_errors=True)
