"""Read what the run has done to its files, and find the version that a file had at any checkpoint.

`RUN/.files` holds a journal for each attempt and rank that has written, and the old versions in `kept/`. A rollback
merges the journals of earlier attempts into `history.json`.

An entry says what a path was like just before the run changed it. A *mark* is an attempt with the number of one of its
saves, where 0 is the start of its training. So a file's version at a mark is in the first entry after that mark.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from resumer.rundir import files
from resumer.rundir.enums import Text
from resumer.rundir.layout import RunDir, read_lines

Mark = tuple[int, int]
BEGINNING: Mark = (0, 0)
MARK = "files"
"""The key in a manifest's `audit` that has the number of its save."""
SET_UP = -1
"""In place of the number of a save."""
OPEN = "open"
"""The stamp of a file that the run has not finished writing."""
LARGE_BYTES = 4 * 1024**2
"""Up to this size a file is copied. A larger one is linked."""
_TAIL_BYTES = 256


class Kind(Text):
    ABSENT = "absent"
    FOLDER = "folder"
    LINK = "link"
    KEPT = "kept"
    LENGTH = "length"
    """The file was only appended to. Its bytes begin the next version that was kept, or else the file itself."""
    LOST = "lost"
    """The version could not be kept."""
    WATCHED = "watched"
    """A database or a mapped file, which can only be compared."""
    DISTURBED = "disturbed"
    """The file was not as this rank had left it."""


@dataclass
class Entry:
    path: str
    kind: Kind
    time: float
    stamp: str = ""
    size: int = 0
    source: str = ""
    """The name under `kept/`, or the target of a link."""
    kept_stamp: str = ""
    """The stamp of a large file under `kept/`, which may be a link to one that is changed later."""
    tail: str = ""
    """For `LENGTH`: a hash of the last bytes, which tells a file that has grown from one that was written anew."""
    site: str = ""
    """Stands for the place in the set-up that has made it."""
    is_held: bool = False
    """The file was open at the mark."""
    attempt: int = 0
    save: int = SET_UP
    rank: int = 0

    @property
    def mark(self) -> Mark:
        return self.attempt, self.save


@dataclass(frozen=True)
class Version:
    """A folder, a link to `source`, or a file of the first `size` bytes of `source`."""

    kind: Kind
    source: str
    size: int
    stamp: str

    @property
    def is_file(self) -> bool:
        return self.kind is Kind.KEPT

    def copy_to(self, path: str) -> str:
        if self.kind is Kind.FOLDER:
            os.mkdir(path)
        elif self.kind is Kind.LINK:
            os.symlink(self.source, path)
        else:
            shutil.copy2(self.source, path)
            if os.path.getsize(path) > self.size:
                os.truncate(path, self.size)
            self.set_time(path)
        return path

    def set_time(self, path: str) -> None:
        """Give a file the time at which this version was written."""
        if stamp_of(path) != self.stamp:
            modified = int(self.stamp.split()[1])
            with contextlib.suppress(PermissionError):  # It is another user's.
                os.utime(path, ns=(modified, modified))


class LostError(Exception):
    """The version that is asked for was not kept."""


@dataclass
class History:
    """history.json, and in memory also the journals that have not been merged into it."""

    run: str = ""
    workdir: str = ""
    merged: int = 0
    """The journals of all attempts before this one are in it."""
    entries: list[Entry] = field(default_factory=list)
    stamps: dict[str, list[str]] = field(default_factory=dict)
    """How the run left each file that training has changed, as each rank saw it."""
    stale: dict[str, str] = field(default_factory=dict)
    """The stamps that files should have, but could not be given."""
    cuts: list[tuple[int, int, int]] = field(default_factory=list)
    """For each rollback: the mark that it went back to, and the attempt that made it."""
    has_trained: bool = False
    used: list[str] = field(default_factory=list)
    """The files that a set-up has made, and has also looked for or read."""

    def forget(self, is_ignored: Callable[[str], bool]) -> None:
        """Leave out the files that have been put under `ignore` since."""
        ignored = set(filter(is_ignored, {entry.path for entry in self.entries} | self.stamps.keys()))
        self.entries = [entry for entry in self.entries if entry.path not in ignored]
        self.stamps = {path: stamps for path, stamps in self.stamps.items() if path not in ignored}

    def by_path(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in sorted(self.entries, key=lambda entry: (entry.mark, entry.time)):
            found.setdefault(entry.path, []).append(entry)
        return found


def folder_of(run: RunDir) -> Path:
    return Path(os.path.realpath(run.path), ".files")


def mark_of(attempt: int, audit: Mapping[str, Any]) -> Mark:
    """Return a checkpoint's mark, from these fields of its manifest. A fork and an import begin at attempt 0."""
    return (attempt, audit.get(MARK, sys.maxsize)) if attempt else BEGINNING


def lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def stamp_of(path: str) -> str:
    """Return what tells one version of a file from another. It is empty if there is no such file."""
    facts = lstat(path)
    if facts is None:
        return ""
    if stat.S_ISLNK(facts.st_mode):
        return f"link {xxhash.xxh3_64_hexdigest(os.fsencode(os.readlink(path)))}"
    return "folder" if stat.S_ISDIR(facts.st_mode) else f"{facts.st_size} {facts.st_mtime_ns}"


def content_stamp_of(path: str) -> str:
    """Return the stamp of a watched file. A write through a mapping need not change a file's time."""
    if not os.path.isfile(path) or os.path.getsize(path) > LARGE_BYTES:
        return stamp_of(path)
    return xxhash.xxh3_64_hexdigest(Path(path).read_bytes())


def tail_of(path: str, size: int) -> str:
    """Return a hash of the last bytes before this offset. It is empty if the file cannot be read."""
    start = max(size - _TAIL_BYTES, 0)
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return xxhash.xxh3_64_hexdigest(os.pread(file.fileno(), size - start, start))
    return ""


def since(entries: Iterable[Entry], mark: Mark) -> list[Entry]:
    """Return what training has done after the mark."""
    return [entry for entry in entries if entry.mark >= mark and entry.save != SET_UP]


def version_in(entries: Sequence[Entry], run: RunDir) -> Version | None:
    """Return what a path was before the first of its entries, or None if it was absent."""
    entries = [entry for entry in entries if entry.kind is not Kind.DISTURBED]
    first = entries[0]
    if first.is_held:  # The rank that flushed last has seen what all had written.
        first = [entry for entry in entries if entry.is_held and entry.mark == first.mark][-1]
    if first.kind is Kind.ABSENT:
        return None
    if first.kind in (Kind.FOLDER, Kind.LINK):
        return Version(first.kind, first.source, 0, first.stamp)
    whole = next((entry for entry in entries[entries.index(first) :] if entry.kind is not Kind.LENGTH), None)
    if whole and whole.kind is not Kind.KEPT:
        raise LostError
    source = f"{folder_of(run)}/kept/{whole.source}" if whole else first.path
    facts = lstat(source)
    if facts is None or facts.st_size < first.size:
        raise LostError
    if whole and facts.st_size == whole.size and whole.kept_stamp not in ("", stamp_of(source)):
        raise LostError
    return Version(Kind.KEPT, source, first.size, first.stamp)


def read(run: RunDir, attempt: int, workdir: str) -> History:
    """Return what the attempts before this one have done. If the run was moved, so are the paths."""
    folder = folder_of(run)
    history = files.read_record(folder / "history.json", History) or History()
    _move(history, str(folder.parent), workdir)
    for number in sorted(set(range(history.merged, attempt)) & {number for number, _ in journals(run)}):
        stamps: dict[str, list[str]] = {}
        for path in folder.glob(f"{number:03}-*.jsonl"):
            part = _parse(read_lines(path), number, run)
            _move(part, history.run, workdir)
            history.entries += part.entries
            history.used += part.used
            history.has_trained |= part.has_trained
            for name, found in part.stamps.items():
                stamps.setdefault(name, []).extend(found)
        history.stamps |= stamps
    return history


def write(run: RunDir, history: History) -> None:
    files.make_folder(folder_of(run))
    files.write_record(folder_of(run) / "history.json", history)


def journals(run: RunDir) -> Iterator[tuple[int, Path]]:
    files.exists_now(folder_of(run))
    for path in folder_of(run).glob("[0-9]*-*.jsonl"):
        yield int(path.name.partition("-")[0]), path


def _parse(lines: Iterable[dict[str, Any]], attempt: int, run: RunDir) -> History:
    """Read one journal. Of several marks with one number the last holds: the others' captures were dropped."""
    part = History()
    save = SET_UP
    for line in lines:
        if "run" in line:
            part.run = line["run"]
            part.workdir = line["workdir"]
        elif "save" in line and "path" not in line:
            save = line["save"]
            part.has_trained = True
            for entry in reversed(part.entries):
                if entry.save != save:
                    break
                entry.save -= 1
                entry.is_held = False
        elif "used" in line:
            part.used.append(line["used"])
        elif "left" in line:
            left = line["left"].strip()
            part.stamps[line["path"]] = [f"{OPEN} {attempt}" if left == OPEN else left]
        else:
            part.entries.append(
                replace(files.build_record(Entry, line, run.path), attempt=attempt, save=save)
            )
    return part


def mover(old_run: str, old_workdir: str, run: str, workdir: str) -> Callable[[str], str]:
    """Return a function that gives a recorded path's place now, since the run may have been moved with its project."""
    folders = [(old_run, run), (old_workdir, workdir)] if old_run not in ("", run) else []

    def moved(path: str) -> str:
        for old, new in folders:
            if path.startswith(f"{old}/"):
                return new + path.removeprefix(old)
        return path

    return moved


def _move(history: History, run: str, workdir: str) -> None:
    moved = mover(history.run, history.workdir, run, workdir)
    for entry in history.entries:
        entry.path = moved(entry.path)
    history.stamps = {moved(path): stamps for path, stamps in history.stamps.items()}
    history.stale = {moved(path): stamp for path, stamp in history.stale.items()}
    history.used = list(map(moved, history.used))
    history.run = run
    history.workdir = workdir


def hand_down(parent: RunDir, fork: RunDir, mark: Mark) -> None:
    """Give a fork what it needs to hide its parent's outputs from its set-up, and to tell which have changed since.

    The entries count as those of a set-up, so the fork never rolls them back.
    """
    launch = parent.last_launch()
    old = read(parent, parent.last_attempt_number() + 1, launch.workdir if launch else os.getcwd())
    new = History()
    for path, entries in old.by_path().items():
        if path not in old.stamps or path.startswith(f"{old.run}/") or os.path.isdir(path):
            continue
        later = since(entries, mark)
        new.stale[path] = later[0].stamp if later else stamp_of(path)
        new.stamps[path] = []
        with contextlib.suppress(LostError):
            version = version_in(entries, parent)
            first = replace(entries[0], attempt=0, save=SET_UP, site="", is_held=False)
            if version and version.is_file:
                first = replace(first, kind=Kind.KEPT, source=f"0-{len(new.entries)}", kept_stamp="")
                keep(
                    version.source, f"{folder_of(fork)}/kept/{first.source}", may_link=version.source != path
                )
            new.entries.append(first)
    if new.stamps:
        write(fork, new)


def keep(path: str, target: str, *, may_link: bool) -> None:
    """Give a file a second name, or else a whole copy under that name."""
    files.make_folder(os.path.dirname(target))
    if may_link:
        with contextlib.suppress(OSError):
            os.link(path, target, follow_symlinks=False)
            return
    draft = f"{target}.part"
    try:
        shutil.copy2(path, draft, follow_symlinks=False)
        if not os.path.islink(draft):
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
        os.rename(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)
    files.sync_directory(Path(target).parent)
