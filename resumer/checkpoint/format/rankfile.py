"""One rank's file: valid safetensors, in which every byte is under a checksum.

The manifest holds the checksum of the header. The header holds the checksum of the last entry,
`.checksums`, which holds one checksum for each block of each other entry. So any block can be read and
checked alone, and in parallel. The file is streamed from live memory, which the safetensors library
cannot do.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import xxhash

from resumer.checkpoint.format.direct_io import PAGE, DirectWriter
from resumer.checkpoint.format.manifest import FileEntry, Folder
from resumer.errors import Damaged
from resumer.rundir import files

BLOCK = 4 * 1024**2
INDEX = ".index"
_SUMS = ".checksums"
_MOST_VIEWS = 1024  # IOV_MAX

T = TypeVar("T")

checksum = xxhash.xxh3_64_intdigest

ByteRange = tuple[int, int, int]
"""A rank, and the start and stop of the tensor's bytes that its file holds."""


@dataclass(slots=True)
class Entry:
    name: str
    dtype: str
    shape: Sequence[int]
    size: int
    blocks: Iterable[memoryview]
    """The bytes, in pieces of BLOCK."""
    sums: Sequence[int] | None = None
    """The blocks' checksums, if they are known already."""


def blocks_of(view: memoryview) -> Sequence[memoryview]:
    if len(view) <= BLOCK:
        return (view,) if view else ()
    return [view[start : start + BLOCK] for start in range(0, len(view), BLOCK)]


def _count(size: int) -> int:
    return -(-size // BLOCK)


def write(
    path: Path,
    metadata: dict[str, str],
    entries: Sequence[Entry],
    beat: Callable[[], None],
    pages: memoryview | None = None,
) -> tuple[int, str]:
    """Write and sync the file. Returns its size and checksum.

    `pages` has the bytes of the first entries, in place of their `blocks`. It goes to disk with no copy.
    """
    table: dict[str, object] = {"__metadata__": {"checksums": "0" * 16, **metadata}}
    end = 0
    for entry in entries:
        table[entry.name] = {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "data_offsets": (end, end + entry.size),
        }
        end += entry.size
    sums_size = 8 * sum(_count(entry.size) for entry in entries)
    table[_SUMS] = {"dtype": "U8", "shape": [sums_size], "data_offsets": (end, end + sums_size)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)

    sums: list[int] = []
    # The header needs the checksums, so it comes last.
    with contextlib.closing(DirectWriter(path, 8 + len(text), beat)) as sink:
        if pages:
            sink.begin_with(pages)
        for entry in entries:
            for block in entry.blocks:
                sink.write(block)
                if entry.sums is None:
                    sums.append(checksum(block))
            sums.extend(entry.sums or ())
        packed = struct.pack(f"<{len(sums)}Q", *sums)
        sink.write(packed)
        header = struct.pack("<Q", len(text)) + text.replace(b"0" * 16, b"%016x" % checksum(packed), 1)
        sink.finish(header)
    return len(header) + end + sums_size, f"{checksum(header):016x}"


@dataclass(slots=True)
class Block:
    entry: str
    offset: int
    size: int
    checksum: int


def adjacent(items: Iterable[T], block_of: Callable[[T], Block]) -> Iterator[list[T]]:
    """Yield groups that one system call can read: end to end in the file, and together no larger than a block."""
    group: list[T] = []
    start = end = 0
    for item in items:
        block = block_of(item)
        if group and (block.offset != end or end + block.size - start > BLOCK or len(group) == _MOST_VIEWS):
            yield group
            group = []
        start = start if group else block.offset
        end = block.offset + block.size
        group.append(item)
    if group:
        yield group


def over(buffer: memoryview, blocks: Sequence[Block]) -> list[tuple[Block, memoryview]]:
    """Pair each of a group's blocks with its place in the buffer."""
    base = blocks[0].offset
    return [(block, buffer[block.offset - base : block.offset - base + block.size]) for block in blocks]


class RankFile:
    """A file whose header has been checked. It holds no descriptor, so there can be thousands."""

    def __init__(self, folder: Folder, entry: FileEntry) -> None:
        self.folder = folder
        self.name = entry.name
        try:
            file = self.folder.open(self.name)
        except FileNotFoundError:
            raise Damaged(f"{entry.name} is missing") from None
        with file:
            size = os.fstat(file.fileno()).st_size
            head = file.read(8)
            length = int.from_bytes(head, "little")
            header = head + file.read(length) if 8 + length <= size else b""
            if f"{checksum(header):016x}" != entry.checksum or size != entry.size:
                raise Damaged(f"{entry.name} {_what_is_wrong(header, size, entry)}")
            try:
                table = files.parse_json(header[8:], entry.name)
                expected = table.pop("__metadata__")["checksums"]
                spans = {name: item["data_offsets"] for name, item in table.items()}
                self._lay_out(spans, len(header), size)
                file.seek(self._entries[_SUMS][0])
                packed = file.read(self._entries.pop(_SUMS)[1])
                if f"{checksum(packed):016x}" != expected:
                    raise Damaged(f"{entry.name} is damaged in its table of checksums")
                count = sum(_count(size) for _, size, _ in self._entries.values())
                self._sums = struct.unpack(f"<{count}Q", packed)
            except (KeyError, TypeError, ValueError, AttributeError, struct.error):
                raise Damaged(f"{entry.name} has a header that resumer did not write") from None

    def _lay_out(self, spans: dict[str, list[int]], base: int, size: int) -> None:
        self._entries: dict[str, tuple[int, int, int]] = {}
        end = blocks = 0
        for name, (start, stop) in spans.items():
            if start != end or type(stop) is not int or stop < start:
                raise ValueError
            self._entries[name] = (base + end, stop - end, blocks)
            blocks += _count(stop - end)
            end = stop
        if base + end != size:
            raise ValueError

    def size_of(self, name: str) -> int:
        if name not in self._entries:
            raise Damaged(f"{self.name} lacks {name}")
        return self._entries[name][1]

    def blocks(self, name: str) -> Iterator[Block]:
        size = self.size_of(name)
        offset, _, first = self._entries[name]
        for number, start in enumerate(range(0, size, BLOCK), first):
            yield Block(name, offset + start, min(BLOCK, size - start), self._sums[number])

    def all_blocks(self) -> Iterator[Block]:
        for name in self._entries:
            yield from self.blocks(name)

    def read(self, groups: Iterable[Sequence[tuple[Block, memoryview]]]) -> None:
        """Fill each view with its block. Each group is `adjacent`, and is checked before the next is taken."""
        try:
            file = self.folder.open(self.name)
        except FileNotFoundError:
            raise Damaged(f"{self.name} was removed while it was being read") from None
        with file:
            for group in groups:
                start = group[0][0].offset
                end = start + os.preadv(file.fileno(), [view for _, view in group], start)
                for block, view in group:
                    done = max(0, end - block.offset)
                    while done < block.size and (
                        count := os.preadv(file.fileno(), [view[done:]], block.offset + done)
                    ):
                        done += count
                    if done < block.size or checksum(view) != block.checksum:
                        raise Damaged(f"{self.name} is damaged in {block.entry}: the checksum does not match")

    def read_bytes(self, name: str) -> bytearray:
        data = bytearray(self.size_of(name))
        self.read([pair] for pair in zip(self.blocks(name), blocks_of(memoryview(data)), strict=True))
        return data


def _what_is_wrong(header: bytes, size: int, entry: FileEntry) -> str:
    try:
        found = json.loads(header[8:])["__metadata__"]
        if int(found["rank"]) != entry.rank:
            return f"is misplaced: it is the file of rank {int(found['rank'])}"
        if f"{checksum(header):016x}" != entry.checksum:
            return f"is damaged in its header, or misplaced: it says it is of step {int(found['step'])}"
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return f"has {size} bytes in place of {entry.size}" if size != entry.size else "is damaged in its header"


def split(sizes: Mapping[str, int], ranks: int) -> dict[str, list[ByteRange]]:
    """Split the replicated tensors evenly over the ranks, by bytes. Every rank computes the same split.

    The tensors lie end to end, and each block goes to the rank in whose share its middle lies.
    """
    total = max(1, sum(sizes.values()))
    offset = 0
    plan: dict[str, list[ByteRange]] = {}
    for name, size in sizes.items():
        parts = plan[name] = []
        for start in range(0, size, BLOCK):
            stop = min(start + BLOCK, size)
            rank = (offset + (start + stop) // 2) * ranks // total
            joined = parts.pop()[1] if parts and parts[-1][0] == rank else start
            parts.append((rank, joined, stop))
        offset += size
    return plan


def hosted(process: int, processes: int, ranks: int) -> range:
    """Return the ranks whose files a process writes and reads. With logical ranks there may be several."""
    return range(-(-process * ranks // processes), -(-(process + 1) * ranks // processes))


def host_of(rank: int, processes: int, ranks: int) -> int:
    return rank * processes // ranks
