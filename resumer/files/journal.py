"""Record what one rank does to the script's files, and keep the versions that a checkpoint may need.

The entry and the old version are on disk before the change is made. `history.py` describes the records.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from resumer.files import history
from resumer.files.history import LARGE_BYTES, OPEN, SET_UP, Entry, Kind, Mark, lstat, stamp_of
from resumer.files.scratch import Use
from resumer.rundir import files
from resumer.rundir.layout import RunDir, token

_STAMP_WIDTH = 44


class Journal:
    """Any thread may call it, and so may a forked child."""

    def __init__(self, run: RunDir, attempt: int, rank: int, workdir: str) -> None:
        self._folder = history.folder_of(run)
        self.path = self._folder / f"{attempt:03}-{rank:05}.jsonl"
        self._attempt = attempt
        self._rank = rank
        self._unwritten: list[object] = [{"run": str(self._folder.parent), "workdir": workdir}]
        self._descriptor: int | None = None
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._save = SET_UP
        self._noted: dict[str, Kind] = {}
        """The kind of each path's last entry since the mark."""
        self._stamps: dict[str, tuple[str, int | None]] = {}
        """How this rank left each file, and where the journal says so."""
        self._versions: list[Entry] = []
        """The entries that decide which of the kept files are needed."""
        self.failures: set[str] = set()
        """The files whose changes could not be recorded."""
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def mark(self, save: int, held: Mapping[str, bool], watched: Iterable[str]) -> None:
        """Note a capture. `held` has the files that are open, each with whether it is only appended to."""
        with self._lock, self._recording(*held):
            for entry in self._versions:
                entry.save -= entry.mark == (self._attempt, save)  # The capture before was dropped.
            self._save = save
            self._noted = {}
            self._unwritten[1:] = [{"save": save}] if self._descriptor is None else []
            if self._descriptor is not None or (save == 0 and self._rank == 0):
                self._write({"save": save})
            for path, only_appends in held.items():
                self._add(path, Use.APPEND, is_held=True, may_seek=not only_appends)
                self._leave(path, OPEN)
            for path in watched:
                self.watch(path)

    def sync(self) -> None:
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    def watch(self, path: str) -> None:
        """Record what tells later whether a database or a mapped file has changed."""
        with self._lock, self._recording(path):
            self._write(vars(self._entry(path, Kind.WATCHED, history.content_stamp_of(path))))

    def used(self, path: str) -> None:
        """Record that the set-up has looked for a file before it made it, or has read it since."""
        with self._lock, self._recording():
            self._write({"used": path})

    def has(self, path: str) -> bool:
        return path in self._stamps

    def changing(
        self, path: str, use: Use, *, site: str = "", is_open: bool = False, may_seek: bool = False
    ) -> None:
        """Record the file as it is, ahead of a change.

        `is_open` says that this process has a descriptor for it, and `may_seek` that this can write over old bytes.
        """
        with self._lock, self._recording(path):
            left = self._stamps.get(path, (OPEN,))[0]
            if left not in (OPEN, stamp_of(path)):
                self._write(vars(self._entry(path, Kind.DISTURBED, "")))
            if use is Use.TOUCH:
                return
            noted = self._noted.get(path)
            if noted is None or (noted is Kind.LENGTH and use is not Use.APPEND):
                self._add(path, use, site=site, may_link=not is_open, may_seek=may_seek)
            self._leave(path, OPEN)
        facts = lstat(path)
        if (
            use is Use.WRITE
            and facts
            and facts.st_nlink > 1
            and _can_be_replaced(path, facts)
            and not is_open
        ):
            with contextlib.suppress(OSError):  # Then it is on another file system, and was kept as a copy.
                self._replace_by_empty(path, facts)

    def _replace_by_empty(self, path: str, facts: os.stat_result) -> None:
        """Give the name a new file, or the write would empty the version that was kept by a link."""
        draft = self._folder / "kept" / f"{self._attempt}-{token()}"
        draft.touch()
        with contextlib.suppress(PermissionError):
            os.chown(draft, -1, facts.st_gid)
        draft.chmod(stat.S_IMODE(facts.st_mode))
        draft.rename(path)

    def changed(self, path: str) -> None:
        """Record how the run has left the file, which tells later whether anyone else has changed it."""
        if path in self._stamps:
            with self._lock, self._recording(path):
                self._leave(path, stamp_of(path))

    def appeared(self, path: str) -> None:
        """Record a new file after the fact."""
        with self._lock, self._recording(path):
            self._write(vars(self._entry(path, Kind.ABSENT, "")))
            self._noted[path] = Kind.ABSENT
            self._leave(path, stamp_of(path))

    def take_over(self, entries: Iterable[Entry]) -> None:
        """Answer for the versions that earlier attempts have kept."""
        self._versions[:0] = entries

    def prune(self, marks: Collection[Mark]) -> None:
        """Remove the versions that none of these marks needs."""
        with self._lock:
            needed = set()
            for mark in (history.BEGINNING, *marks):
                firsts = {entry.path: entry for entry in reversed(history.since(self._versions, mark))}
                needed |= set(map(id, firsts.values()))
            spare = [
                entry for entry in history.since(self._versions, history.BEGINNING) if id(entry) not in needed
            ]
            dropped = set(map(id, spare))
            self._versions = [entry for entry in self._versions if id(entry) not in dropped]
        for entry in spare:
            if entry.kind is Kind.KEPT:
                (self._folder / "kept" / entry.source).unlink(missing_ok=True)

    @property
    def has_versions(self) -> bool:
        return any(entry.kind is Kind.KEPT for entry in self._versions)

    def _add(
        self,
        path: str,
        use: Use,
        *,
        site: str = "",
        may_link: bool = False,
        is_held: bool = False,
        may_seek: bool = False,
    ) -> None:
        facts = lstat(path)
        if may_seek and facts and facts.st_size <= LARGE_BYTES:  # A larger one is taken only to grow.
            use = Use.EDIT
        entry = replace(self._entry(path, Kind.ABSENT, stamp_of(path)), site=site, is_held=is_held)
        if facts and stat.S_ISDIR(facts.st_mode):
            entry.kind = Kind.FOLDER
        elif facts and stat.S_ISLNK(facts.st_mode):
            entry.kind = Kind.LINK
            entry.source = os.readlink(path)
        elif facts and use is Use.APPEND:
            entry.kind = Kind.LENGTH
            entry.size = facts.st_size
            entry.tail = (
                history.tail_of(path, entry.size) if stat.S_ISREG(facts.st_mode) and not may_seek else ""
            )
        elif facts:
            entry.size = facts.st_size
            entry.kind = self._keep(entry, facts, use, may_link)
        entry.time = time.time()  # So the first entry of all ranks cannot have seen another rank's change.
        self._write(vars(entry), sync=entry.kind is Kind.KEPT)
        self._noted[path] = entry.kind
        if entry.kind is not Kind.LENGTH:
            self._versions.append(entry)

    def _keep(self, entry: Entry, facts: os.stat_result, use: Use, may_link: bool) -> Kind:
        is_large = facts.st_size > LARGE_BYTES
        if is_large and self._save == SET_UP:  # A data set that the set-up replaces would be kept for good.
            return Kind.LOST
        may_link = may_link and is_large and use is not Use.EDIT
        may_link = may_link and (use is Use.REMOVE or _can_be_replaced(entry.path, facts))
        entry.source = f"{self._attempt}-{token()}"
        try:
            history.keep(entry.path, f"{self._folder}/kept/{entry.source}", may_link=may_link)
        except OSError:
            return Kind.LOST
        entry.kept_stamp = stamp_of(f"{self._folder}/kept/{entry.source}") if is_large else ""
        return Kind.KEPT

    def _entry(self, path: str, kind: Kind, stamp: str) -> Entry:
        return Entry(path, kind, time.time(), stamp, attempt=self._attempt, save=self._save, rank=self._rank)

    def _leave(self, path: str, stamp: str) -> None:
        """Write the stamp over the file's last one, so that a log that is opened in each step adds no lines."""
        if self._save == SET_UP:
            return
        line = {"left": stamp.ljust(_STAMP_WIDTH), "path": path}
        place = self._stamps.get(path, ("", None))[1]
        if place is None or os.getpid() != self._process:
            place = self._write(line)
        else:
            assert self._descriptor is not None
            os.pwrite(self._descriptor, _encode(line), place)
        self._stamps[path] = stamp, place

    def _write(self, line: object, *, sync: bool = False) -> int:
        """Append a line, and return where it begins. A rank that writes no file has no journal."""
        if self._descriptor is None:
            files.make_folder(self._folder, parents=False)
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
        encoded = _encode(line)
        with open(self.path, "ab", buffering=0) as file:
            text = b"".join(map(_encode, self._unwritten)) + encoded
            if file.write(text) != len(text):
                raise OSError
            self._unwritten = []
            if sync:
                os.fsync(file.fileno())
            return file.tell() - len(encoded)

    @contextlib.contextmanager
    def _recording(self, *paths: str) -> Iterator[None]:
        """Let training go on if the run's disk is full."""
        try:
            yield
        except OSError:
            self.failures.update(paths)


def _encode(line: object) -> bytes:
    """Begin with the line break, so that a line that was cut short spoils no other."""
    return b"\n" + json.dumps(line).encode()


def _can_be_replaced(path: str, facts: os.stat_result) -> bool:
    """Return whether a new file under this name is as good as the large one that is about to be emptied."""
    is_ours = facts.st_uid == os.getuid() and os.access(path, os.W_OK)
    is_large = stat.S_ISREG(facts.st_mode) and facts.st_size > LARGE_BYTES
    return is_large and is_ours and os.access(os.path.dirname(path), os.W_OK)
