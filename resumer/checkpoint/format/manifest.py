"""A checkpoint's folder, and its manifest.json: the root of its checksums, without which there is no checkpoint."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from resumer.errors import Damaged, Refused
from resumer.rundir import files
from resumer.rundir.findings import Finding
from resumer.rundir.legacy import migrated

FORMAT = 4
NAME = "manifest.json"


def is_our_file(name: str) -> bool:
    """Return whether a file in a checkpoint's folder is one that resumer writes."""
    return name == NAME or bool(re.fullmatch(r"(rank|frozen)-[0-9]{5,}\.safetensors", name))


def file_name(rank: int, frozen: bool = False) -> str:
    return f"{'frozen' if frozen else 'rank'}-{rank:05}.safetensors"


@dataclass(frozen=True)
class FileEntry:
    """One file of a checkpoint."""

    name: str
    rank: int
    size: int
    checksum: str
    """Of the file's header, which leads to the checksums of all its other bytes."""
    content: str | None = None
    """For frozen tensors: tells whether the next checkpoint can link to this file."""


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint consists of, and what is known of the run at that step."""

    format: int
    run_id: str
    step: int
    world_size: int
    """The number of rank files: logical ranks, if the job has them."""
    created: float
    files: list[FileEntry]
    attempt: int = 0
    nodes: int = 1
    processes: int = 1
    started_with: dict[str, Any] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    """The last logged values."""
    findings: list[Finding] = field(default_factory=list)
    audit: dict[str, Any] = field(default_factory=dict)
    """Digests of the script's set-up and inputs."""
    platform: dict[str, list[tuple[str, int]]] = field(default_factory=dict)
    """What the ranks computed on. For each fact: its values in the order of ranks, each with how many had it."""
    keep_best: str | None = None
    """The job's rule for the best checkpoint, such as "min val_loss"."""
    keep: int | None = None
    keep_every: int | None = None
    """The job's other rules for what to keep. They hold for this checkpoint even if the job drops them."""
    logged_here: list[str] | None = None
    """Which of `values` were logged at this very step. None if that was not recorded."""
    not_finite: str | None = None
    """The first weight, or tensor of an optimizer, that holds NaN or infinity."""
    resumes: int = 0
    proved_resumes: int = 0

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)

    @property
    def forked(self) -> bool:
        """Whether it is the first checkpoint of a fork, which another run has saved."""
        return bool(self.started_with.get("forked"))

    @property
    def elastic(self) -> bool:
        return bool(self.started_with.get("logical_ranks"))


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True).encode())


def seal(body: dict[str, Any]) -> str:
    return json.dumps({**body, "checksum": _checksum(body)}) + "\n"


def text_of(manifest: Manifest) -> str:
    return seal(json.loads(files.record_text(manifest)))


def write(folder: Path, manifest: Manifest) -> None:
    files.replace(folder / NAME, text_of(manifest))


def read(folder: Path) -> Manifest:
    if folder.is_symlink():
        raise Damaged(f"{folder.name} is a link, not a folder")
    body = files.read_json(folder / NAME)
    if body is None:
        raise Damaged(f"{NAME} is missing")
    return checked(body, folder)


def checked(body: Any, folder: object) -> Manifest:
    """Check the manifest against itself, and that it has one file for every rank."""
    if not isinstance(body, dict) or body.pop("checksum", None) != _checksum(body):
        raise Damaged(f"{NAME} does not match its own checksum")
    if isinstance(body.get("format"), int) and body["format"] > FORMAT:
        raise Refused(
            f"{folder} has format {body['format']}, and this resumer reads up to {FORMAT}. Upgrade it."
        )
    manifest = files.build_record(Manifest, migrated(body, body.get("attempt")), NAME)
    names = {entry.name for entry in manifest.files}
    for entry in manifest.files:
        known = entry.name in (file_name(entry.rank), file_name(entry.rank, frozen=True))
        if not known or not 0 <= entry.rank < manifest.world_size:
            raise Damaged(f"{NAME} lists {entry.name!r}, which is no file of a rank")
    if len(names) < len(manifest.files) or manifest.world_size < 1:
        raise Damaged(f"{NAME} lists a file twice, or none")
    absent = next((rank for rank in range(manifest.world_size) if file_name(rank) not in names), None)
    if absent is not None:
        raise Damaged(f"{NAME} lists no file for rank {absent} of {manifest.world_size}")
    return manifest


def require_world_size(
    manifest: Manifest, run: Path, *, nodes: int, processes: int, logical: int | None, resize: str
) -> None:
    """Raise unless a job of this shape may continue from the checkpoint."""

    def shape(count: int, hosts: int) -> str:
        return f"({hosts} node{'s' * (hosts != 1)} x {count // max(hosts, 1)})"

    if manifest.elastic or logical:
        if manifest.elastic and logical == manifest.world_size:
            return
        had = f"logical_ranks: {manifest.world_size}" if manifest.elastic else "no logical_ranks"
        raise Refused(
            f"{run} was saved with {had}, but this job has {logical or 'none'}.\n"
            f"Nothing was changed. Use {had} to continue it, or pass --fresh to start a new run."
        )
    if manifest.world_size != processes and resize == "refuse":
        raise Refused(
            f"{run} was saved by {manifest.world_size} ranks {shape(manifest.world_size, manifest.nodes)}, "
            f"but this job has {processes} {shape(processes, nodes)}.\n"
            f"Nothing was changed. Set nodes: {manifest.nodes} and procs_per_node: "
            f"{manifest.world_size // max(manifest.nodes, 1)} to continue it, set `resize: inexact` to go on "
            "inexactly, or pass --fresh to start a new run."
        )


class Folder:
    """The files of one checkpoint, wherever they are, and not yet checked. Each store has a subclass."""

    name: str
    step: int
    is_in_memory = False
    is_local = True
    """Whether it is on this host, whose page cache serves all processes."""

    def open(self, name: str) -> BinaryIO:
        """Open one of its files, with a position of its own. Raises FileNotFoundError."""
        raise NotImplementedError

    def manifest(self) -> Manifest:
        """Read and check the manifest. Raises Damaged."""
        try:
            with self.open(NAME) as file:
                return checked(files.parse_json(file.read(), NAME), self)
        except FileNotFoundError:
            raise Damaged(f"{NAME} is missing") from None

    def close(self) -> None:
        """Let go of what this process holds of it."""


@dataclass(frozen=True)
class DiskFolder(Folder):
    path: Path
    step: int = -1
    """As its name says, if it does."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.path.name

    @property
    def is_local(self) -> bool:  # type: ignore[override]
        return files.is_local(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def open(self, name: str) -> BinaryIO:
        return files.open_plain(self.path / name)

    def manifest(self) -> Manifest:
        manifest = read(self.path)
        if self.step not in (-1, manifest.step):
            raise Damaged(f"{NAME} is misplaced: it is of step {manifest.step}")
        return manifest
