"""One process's part of a checkpoint: its ranks' own state, and their share of the replicated state."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash

from resumer.checkpoint.format import lanes, rankfile, tensors
from resumer.checkpoint.format.manifest import FORMAT, FileEntry, Folder, file_name
from resumer.checkpoint.format.rankfile import BLOCK, INDEX, Entry
from resumer.checkpoint.format.trees import State

OWN = "@"
"""Starts the name of each entry that is one rank's own."""

MAX_INFLATION = 64
LEAST_FROZEN_BYTES = 1024**2

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Draft(Protocol):
    """A checkpoint in the making, which the ranks write into."""

    def place_for(self, name: str) -> Path:
        """Return where to write this file."""

    def link(self, source: Any, entry: FileEntry, *, thorough: bool) -> bool:
        """Share a file with an earlier checkpoint of this store, if that is possible."""


class Changed(Exception):
    """A tensor changed between its step and its copy."""


@dataclass(slots=True)
class Piece:
    """The bytes of one tensor that go into one file."""

    entry: str
    tensor: torch.Tensor
    start: int
    stop: int
    fingerprint: list[int] | None
    """Of the whole tensor, taken at the checkpoint's step."""
    optimizer_owned: bool = False
    sums: Sequence[int] | None = None
    """The checksums that its blocks had at the checkpoint's step, if they are known."""


@dataclass
class FilePlan:
    rank: int
    frozen: bool
    pieces: list[Piece] = field(default_factory=list)
    own: State | None = None
    copy: memoryview | None = None
    """The pieces' bytes end to end, from the start of a page, if they have been copied out of live memory."""


@dataclass(frozen=True)
class Previous:
    """The last commit, whose files of frozen tensors can be linked to."""

    folder: Folder
    files: Mapping[str, FileEntry]


class Part:
    """The files that one process writes for one checkpoint."""

    def __init__(
        self, shared: State, fingerprints: Mapping[str, list[int]], own: Mapping[int, State], world_size: int
    ) -> None:
        """Plan the files. `fingerprints` has those of the frozen tensors, and of any others that are known."""
        self.shared = shared
        self.world_size = world_size
        self._fingerprints = fingerprints
        sizes = {name: tensor.nbytes for name, tensor in shared.tensors.items()}
        frozen = {name: size for name, size in sizes.items() if name in shared.frozen}
        self.frozen = frozen if sum(frozen.values()) >= LEAST_FROZEN_BYTES else {}
        moving = {name: size for name, size in sizes.items() if name not in self.frozen}
        self.parts = rankfile.split(moving, world_size) | rankfile.split(self.frozen, world_size)

        files = {(rank, False): FilePlan(rank, False, own=state) for rank, state in own.items()}
        for name, parts in self.parts.items():
            for rank, start, stop in parts:
                if rank in own:
                    key = (rank, name in self.frozen)
                    if key not in files:
                        files[key] = FilePlan(*key)
                    files[key].pieces.append(_piece(name, name, shared, start, stop, fingerprints))
        for rank, state in own.items():
            files[rank, False].pieces += [
                _piece(OWN + name, name, state, 0, tensor.nbytes, fingerprints)
                for name, tensor in state.tensors.items()
                if name not in state.written_by
            ]
        self.files = list(files.values())
        for file in self.files:
            # Widest elements first: that aligns every entry, which other readers need.
            file.pieces.sort(key=lambda piece: -piece.tensor.itemsize)

    @property
    def size(self) -> int:
        return sum(piece.stop - piece.start for file in self.files for piece in file.pieces)

    def of_other_ranks(self, own: Mapping[int, State]) -> Part:
        """Plan the very files that those ranks write, from their own state and this process's replicas."""
        known = {name: marks for name, marks in self._fingerprints.items() if name in self.shared.tensors}
        return Part(self.shared, known, own, self.world_size)

    def write(
        self,
        draft: Draft,
        step: int,
        previous: Previous | None,
        background: bool,
        beat: Callable[[], None],
    ) -> list[FileEntry]:
        return [self._write(file, draft, step, previous, background, beat) for file in self.files]

    def _write(
        self, file: FilePlan, draft: Draft, step: int, previous: Previous | None, background: bool,
        beat: Callable[[], None],
    ) -> FileEntry:  # fmt: skip
        name = file_name(file.rank, file.frozen)
        content = _content_of(file) if file.frozen else None
        if content and previous:
            old = previous.files.get(name)
            if old and old.content == content and draft.link(previous.folder, old, thorough=background):
                return old
        on_devices = [piece for piece in file.pieces if file.copy is None and not piece.tensor.is_cpu]
        with contextlib.closing(lanes.to_host(_device_blocks(on_devices))) as fetched:
            entries = []
            for piece in file.pieces:
                blocks = () if file.copy is not None else _live(piece, fetched)
                # Frozen tensors are written from live memory even in the background, so they are checked as they go.
                entries.append(
                    _entry(piece, _watched(piece, blocks) if background and file.copy is None else blocks)
                )
            if file.own is not None:
                index = self._index(file.rank, file.own)
                entries.append(
                    Entry(INDEX, "U8", [len(index)], len(index), rankfile.blocks_of(memoryview(index)))
                )
            metadata = {"resumer": str(FORMAT), "step": str(step), "rank": str(file.rank)}
            size, checksum = rankfile.write(draft.place_for(name), metadata, entries, beat, file.copy)
        return FileEntry(name, file.rank, size, checksum, content)

    def _index(self, rank: int, own: State) -> bytes:
        index: dict[str, Any] = {"own": {"trees": own.trees, "tensors": _table(own)}}
        for name, writer in own.written_by.items():
            index["own"]["tensors"][name].append(writer)
        if rank == 0:
            table = _table(self.shared)
            for name, row in table.items():
                row += (name in self.frozen, [(rank, stop - start) for rank, start, stop in self.parts[name]])
            index["shared"] = {"trees": self.shared.trees, "tensors": table}
        text = json.dumps(index, separators=(",", ":")).encode()
        packed = zlib.compress(text, 1)
        # Readers refuse an index that inflates without bound. zlib ignores the padding.
        return packed.ljust(-(-len(text) // MAX_INFLATION), b"\0")


def _content_of(file: FilePlan) -> str:
    """Return a digest that two files of frozen tensors share if they have the same bytes."""
    facts = [
        (piece.entry, str(piece.tensor.dtype), piece.tensor.shape, piece.start, piece.stop, piece.fingerprint)
        for piece in file.pieces
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def _table(state: State) -> dict[str, list[Any]]:
    return {
        name: [
            str(tensor.dtype).removeprefix("torch."),
            tensor.shape,
            tensor.is_cpu and name not in state.from_device,
        ]
        for name, tensor in state.tensors.items()
    }


def _piece(
    entry: str, name: str, state: State, start: int, stop: int, fingerprints: Mapping[str, list[int]]
) -> Piece:
    tensor = state.tensors[name]
    mark = fingerprints.get(name)
    sums = mark[start // BLOCK : -(-stop // BLOCK)] if mark is not None and tensor.is_cpu else None
    return Piece(entry, tensor, start, stop, mark, name in state.optimizer_owned, sums)


def _entry(piece: Piece, blocks: Iterable[memoryview]) -> Entry:
    tensor = piece.tensor
    size = piece.stop - piece.start
    dtype = tensors.SAFETENSORS_DTYPES.get(tensor.dtype)
    if dtype is None:
        return Entry(piece.entry, "U8", [size], size, blocks, piece.sums)
    shape = tensor.shape if size == tensor.nbytes else [size // tensor.itemsize]
    return Entry(piece.entry, dtype, shape, size, blocks, piece.sums)


def _device_blocks(pieces: Iterable[Piece]) -> Iterator[torch.Tensor]:
    for piece in pieces:
        if piece.stop > piece.start:
            yield from tensors.as_bytes(piece.tensor)[piece.start : piece.stop].split(BLOCK)


def _live(piece: Piece, fetched: Iterator[lanes.Checked]) -> Iterable[memoryview]:
    """Return a piece's blocks. Those of a device come from `fetched`, in the pieces' order, with their checksums."""
    if piece.tensor.is_cpu:
        return tensors.blocks(piece.tensor, piece.start, piece.stop)
    sums: list[int] = []
    piece.sums = sums

    def blocks() -> Iterator[memoryview]:
        for block, checksum in itertools.islice(fetched, len(range(piece.start, piece.stop, BLOCK))):
            sums.append(checksum)
            yield block

    return blocks()


def _watched(piece: Piece, blocks: Iterable[memoryview]) -> Iterator[memoryview]:
    has_sums = piece.tensor.is_cpu and piece.sums is not None
    for number, live in enumerate(blocks):
        block = memoryview(bytes(live)) if piece.tensor.is_cpu else live
        if has_sums and piece.sums and rankfile.checksum(block) != piece.sums[number]:
            raise Changed(piece.entry)
        yield block
    if not has_sums and tensors.fingerprint_all({"": piece.tensor})[""] != piece.fingerprint:
        raise Changed(piece.entry)


def first_not_finite(files: Iterable[FilePlan]) -> str | None:
    """Name the first tensor with NaN or plus infinity. Minus infinity may be a mask: the watch judges that.

    Pruning spares the last checkpoint that has none. Buffers are left out, and so are weights that never change.
    """
    for file in files:
        offset = 0
        for piece in file.pieces if not file.frozen else ():
            size = piece.stop - piece.start
            if piece.optimizer_owned and size and piece.tensor.dtype in _FLOATS:
                if file.copy is None:
                    data = tensors.as_bytes(piece.tensor)[piece.start : piece.stop]
                else:
                    data = torch.frombuffer(file.copy[offset : offset + size], dtype=torch.uint8)
                if not data.view(piece.tensor.dtype).max().item() < math.inf:
                    return piece.entry
            offset += size
    return None
