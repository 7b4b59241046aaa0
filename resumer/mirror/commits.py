"""What is in a mirror: its owner and its commits."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from resumer.checkpoint.format.manifest import Manifest
from resumer.errors import Damaged, Refused
from resumer.mirror.bucket import Bucket
from resumer.rundir import files, typed

FORMAT = 1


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
    return typed.build(Owner, files.parse_json(bytes(bucket.get(owner_key(term))), bucket.url), bucket.url)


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


def read(bucket: Bucket, place: Place) -> Commit:
    what = f"{bucket.url}/{place.key}"
    commit = typed.build(Commit, files.parse_json(bytes(bucket.get(place.key)), what), what)
    if commit.format > FORMAT:
        raise Refused(
            f"{what} has format {commit.format}, and this resumer reads up to {FORMAT}. Upgrade it."
        )
    links = {*commit.links, *commit.withheld}
    for path in map(PurePosixPath, [*commit.files, *links, *commit.executable, *commit.modes]):
        if path.is_absolute() or ".." in path.parts or any(str(parent) in links for parent in path.parents):
            raise Damaged(f"{what} names {path}, which is outside a run directory")
    return commit
