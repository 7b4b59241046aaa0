"""What is in a mirror: its owners, its commits, and the chunks that hold their files."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

import xxhash

from resumer.checkpoint import check
from resumer.checkpoint.format.manifest import FileEntry, Folder, Manifest
from resumer.checkpoint.format.rankfile import RankFile
from resumer.checkpoint.threads import in_parallel
from resumer.errors import Damaged, Refused
from resumer.mirror.bucket import Bucket
from resumer.rundir import files

FORMAT = 1

CHUNK_BYTES = 16 * 1024**2
THREADS = 8

Digests = dict[str, list[str]]
"""By a file's name: those of its chunks."""

_digest = xxhash.xxh3_128_hexdigest


@dataclass(frozen=True)
class Owner:
    run_id: str
    token: str
    where: str
    """The host and the run directory."""
    origin: tuple[int, int] | None = None
    """The term and the step of the commit from which it goes on."""


@dataclass(frozen=True)
class Commit:
    format: int
    manifest: Manifest
    """Less its large parts, and with the results of evaluations. Retention goes by this."""
    files: dict[str, list[str]]
    """By its path in the run directory: the digests of a file's chunks."""
    links: dict[str, str]
    """Those in the code snapshot."""
    executable: list[str]
    """The first release recorded no other part of a mode."""
    modes: dict[str, int] = field(default_factory=dict)
    """Of the code, the records and their folders. "." is the run directory."""
    withheld: list[str] = field(default_factory=list)
    """The files of the code snapshot that hold secrets, and were not sent."""


class Place(NamedTuple):
    """A later term's checkpoints are newer than all of an earlier one's."""

    term: int
    step: int
    serial: int
    """A step may be saved twice."""

    @property
    def key(self) -> str:
        return f"commits/{self.term:06}-{self.step:09}-{self.serial}.json"


def owner_key(term: int) -> str:
    return f"owners/{term:06}.json"


def last_term(bucket: Bucket) -> int:
    return max(
        (int(name[:6]) for name in bucket.names("owners") if re.fullmatch(r"[0-9]{6}\.json", name)), default=0
    )


def owner(bucket: Bucket, term: int) -> Owner:
    return files.build_record(
        Owner, files.parse_json(bytes(bucket.get(owner_key(term))), bucket.url), bucket.url
    )


def places(bucket: Bucket) -> list[Place]:
    """List the commits in a bucket, oldest first."""
    names = (
        re.fullmatch(r"([0-9]{6})-([0-9]{9,18})-([0-9]+)\.json", name) for name in bucket.names("commits")
    )
    return sorted(Place(*map(int, name.groups())) for name in names if name)


def left_behind(bucket: Bucket, present: Sequence[Place]) -> set[Place]:
    """Return the commits that lie beyond the one from which a later owner went on."""
    left: set[Place] = set()
    newest_term = max((place.term for place in present), default=0)
    for term in range(2, newest_term + 1):
        origin = owner(bucket, term).origin
        if origin:
            from_term, from_step = origin
            earlier = [place for place in present if place.term < term]
            left.update(place for place in earlier if place.term > from_term or place.step > from_step)
    return left


def current(found: Sequence[Place]) -> dict[int, Place]:
    """Return the commits that count, by step. What an earlier owner trained beyond a takeover does not."""
    by_step: dict[int, Place] = {}
    for place in found:
        by_step = {
            step: earlier
            for step, earlier in by_step.items()
            if step < place.step or earlier.term == place.term
        }
        by_step[place.step] = place
    return by_step


def read_commit(bucket: Bucket, place: Place) -> Commit:
    what = f"{bucket.url}/{place.key}"
    commit = files.build_record(Commit, files.parse_json(bytes(bucket.get(place.key)), what), what)
    if commit.format > FORMAT:
        raise Refused(
            f"{what} has format {commit.format}, and this resumer reads up to {FORMAT}. Upgrade it."
        )
    links = {*commit.links, *commit.withheld}
    for path in map(PurePosixPath, [*commit.files, *links, *commit.executable, *commit.modes]):
        if path.is_absolute() or ".." in path.parts or any(str(parent) in links for parent in path.parents):
            raise Damaged(f"{what} names {path}, which is outside a run directory")
    return commit


class Chunks:
    """The chunks that a bucket had when this was made, and those that were sent through it since."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.known = {name for name in bucket.names("chunks") if re.fullmatch(r"[0-9a-f]{32}", name)}

    def send_checked(self, folder: Folder, entries: Sequence[FileEntry]) -> Digests:
        """Upload a checkpoint's files, and check them meanwhile. Raises Damaged."""
        for entry in entries:
            RankFile(folder, entry)
        with ThreadPoolExecutor(1) as pool:
            checking = pool.submit(check.check_bytes, folder, entries)
            sent = self.send({entry.name: functools.partial(folder.open, entry.name) for entry in entries})
            checking.result()
        return sent

    def send(self, files: Mapping[str, Callable[[], BinaryIO]]) -> Digests:
        """Upload files, each given by a function that opens it, and return their chunks' digests."""

        def send_one(chunk: tuple[str, int]) -> str:
            name, offset = chunk
            with files[name]() as file:
                return self.put(os.pread(file.fileno(), CHUNK_BYTES, offset))

        work = []
        for name, opened in files.items():
            with opened() as file:
                size = os.fstat(file.fileno()).st_size
            work += [(name, offset) for offset in range(0, size, CHUNK_BYTES)]
        sent: Digests = {name: [] for name in files}
        for (name, _), digest in zip(work, in_parallel(send_one, work, THREADS), strict=True):
            sent[name].append(digest)
        return sent

    def put(self, data: bytes) -> str:
        digest = _digest(data)
        if digest not in self.known:
            self._bucket.put(f"chunks/{digest}", data)
            self.known.add(digest)
        return digest

    def keep_only(self, used: set[str]) -> None:
        in_parallel(self._bucket.delete, [f"chunks/{name}" for name in self.known - used], THREADS)
        self.known &= used


def fetch(bucket: Bucket, wanted: Digests, folder: Path) -> None:
    """Download the chunks into new files, and sync those."""

    def fetch_one(chunk: tuple[str, int]) -> None:
        name, number = chunk
        digest = wanted[name][number]
        data = bucket.get(f"chunks/{digest}")
        if _digest(data) != digest:
            raise Damaged(f"{name} is damaged in {bucket.url}. Try an earlier checkpoint, with --step.")
        with (folder / name).open("r+b") as file:
            file.seek(number * CHUNK_BYTES)
            file.write(data)
            file.flush()
            os.fdatasync(file.fileno())

    for name in wanted:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    in_parallel(
        fetch_one, [(name, number) for name in wanted for number in range(len(wanted[name]))], THREADS
    )
