"""Read a checkpoint's indexes, and its tensors' bytes straight into memory that the caller provides."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from resumer import device as devices
from resumer.checkpoint import check, threads
from resumer.checkpoint.format import lanes, tensors
from resumer.checkpoint.format.manifest import Folder, Manifest, file_name
from resumer.checkpoint.format.rankfile import BLOCK, INDEX, Block, RankFile, adjacent, over
from resumer.checkpoint.format.trees import dtype_named
from resumer.checkpoint.writer import MAX_INFLATION, OWN
from resumer.device.base import HOST
from resumer.errors import Damaged
from resumer.rundir import files


@dataclass(slots=True)
class StoredTensor:
    entry: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    on_cpu: bool
    frozen: bool
    parts: list[tuple[int, int]]
    """The rank whose file holds each run of bytes, and its length."""

    @property
    def shared(self) -> bool:
        return not self.entry.startswith(OWN)


@dataclass(frozen=True)
class StateIndex:
    trees: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def under(self, own: StateIndex) -> StateIndex:
        """Return one rank's whole state: what it stored as its own, and the replicated rest."""
        return StateIndex({**self.trees, **own.trees}, {**self.tensors, **own.tensors})


Target = tuple[StoredTensor, torch.Tensor]
_Read = tuple[Block, torch.Tensor, int]


class Checkpoint:
    """A checkpoint that is open for reading. Each file and index is read when it is first needed."""

    def __init__(self, folder: Folder, manifest: Manifest, beat: Callable[[], None] = lambda: None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.beat = beat
        self._entries = {entry.name: entry for entry in manifest.files}
        self._files: dict[str, RankFile] = {}
        self._indexes: dict[int, tuple[StateIndex, StateIndex | None]] = {}

    def file(self, rank: int, frozen: bool = False) -> RankFile:
        name = file_name(rank, frozen)
        if name not in self._files:
            if name not in self._entries:
                raise Damaged(f"the index refers to {name}, which the manifest does not list")
            self._files[name] = RankFile(self.folder, self._entries[name])
        return self._files[name]

    def own(self, rank: int) -> StateIndex:
        return self._index(rank)[0]

    def shared(self) -> StateIndex:
        shared = self._index(0)[1]
        if shared is None:
            raise Damaged(f"{file_name(0)} has no index of the replicated state")
        return shared

    def _index(self, rank: int) -> tuple[StateIndex, StateIndex | None]:
        if rank not in self._indexes:
            file = self.file(rank)
            packed = file.read_bytes(INDEX)
            try:
                text = zlib.decompressobj().decompress(packed, MAX_INFLATION * len(packed) + 1)
                data = files.parse_json(text, f"the index in {file.name}")
                own = self._parse(data["own"], rank)
                self._indexes[rank] = own, self._parse(data["shared"], None) if rank == 0 else None
            except (zlib.error, KeyError, TypeError, ValueError, AttributeError):
                raise Damaged(f"{file.name} has an index that resumer did not write") from None
        return self._indexes[rank]

    def _parse(self, data: dict[str, Any], rank: int | None) -> StateIndex:
        table = {}
        total = 0
        for name, (dtype_name, shape, on_cpu, *place) in data["tensors"].items():
            dtype = dtype_named(dtype_name)
            if not all(type(length) is int and 0 <= length < 2**48 for length in shape):
                raise ValueError
            size = math.prod(shape) * dtype.itemsize
            frozen, parts = place if rank is None else (False, [((place or [rank])[0], size)])
            if sum(length for _, length in parts) != size or any(
                type(r) is not int or n < 0 for r, n in parts
            ):
                raise ValueError
            table[name] = StoredTensor(
                name if rank is None else OWN + name, dtype, tuple(shape), on_cpu, frozen, parts
            )
            total += size
        # Nothing is allocated for an index that promises more bytes than the files can hold.
        if total > self.manifest.size:
            raise ValueError
        return StateIndex(dict(data["trees"]), table)

    def blocks(self, stored: StoredTensor, rank: int, length: int) -> tuple[RankFile, Iterator[Block]]:
        file = self.file(rank, stored.frozen)
        if file.size_of(stored.entry) != length:
            raise Damaged(f"{file.name} and the index disagree on the size of {stored.entry}")
        return file, file.blocks(stored.entry)

    def fill(self, targets: list[Target]) -> None:
        """Read the stored bytes into the targets. Each target is contiguous and has the stored size."""
        reads: dict[RankFile, list[_Read]] = {}
        for stored, tensor in targets:
            offset = 0
            for rank, length in stored.parts:
                file, blocks = self.blocks(stored, rank, length)
                for block in blocks:
                    reads.setdefault(file, []).append((block, tensor, offset))
                    offset += block.size
        batches = []
        for file, of_file in reads.items():
            of_file.sort(key=lambda read: read[0].offset)
            batches += [(file, batch) for batch in check.batched(of_file, lambda read: read[0].size)]
        for device in {tensor.device for _, tensor in targets}:
            devices.of(device).synchronize()
        threads.in_parallel(self._read, batches)

    def _read(self, work: tuple[RankFile, list[_Read]]) -> None:
        file, reads = work
        on_host = adjacent((read for read in reads if read[1].is_cpu), lambda read: read[0])
        file.read(
            [(block, tensors.memory(tensor)[at : at + block.size]) for block, tensor, at in group]
            for group in on_host
        )
        groups = list(adjacent((read for read in reads if not read[1].is_cpu), lambda read: read[0]))
        if groups:
            with lanes.borrowed(groups[0][0][1].device) as lane:
                places = lane.slab.split(BLOCK)
                for first in range(0, len(groups), len(places)):
                    with lane.working():
                        file.read(_through(lane, zip(groups[first:], places, strict=False)))
        self.beat()

    def on_demand(self, index: StateIndex, device: torch.device = HOST) -> Mapping[str, torch.Tensor]:
        """Return the index's tensors, each read when first asked for. Those that were on a device go to this one."""
        checkpoint = self

        class Tensors(dict[str, torch.Tensor]):
            def __missing__(self, name: str) -> torch.Tensor:
                stored = index.tensors[name]
                self[name] = tensor = tensors.allocate(
                    stored.shape, stored.dtype, HOST if stored.on_cpu else device
                )
                checkpoint.fill([(stored, tensor)])
                return tensor

        return Tensors()


def _through(
    lane: lanes.Lane, groups: Iterable[tuple[list[_Read], torch.Tensor]]
) -> Iterator[list[tuple[Block, memoryview]]]:
    """Yield each group's place in the slab. Once it is read and checked, copy it to the device beside the next read."""
    for reads, place in groups:
        yield over(tensors.memory(place), [block for block, _, _ in reads])
        for block, tensor, at in reads:
            start = block.offset - reads[0][0].offset
            lane.copy(
                place[start : start + block.size], tensors.as_bytes(tensor.detach())[at : at + block.size]
            )
