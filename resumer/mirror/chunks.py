"""Files to a bucket and back, in chunks that are named by their content."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from resumer.checkpoint import check
from resumer.checkpoint.format.folder import Folder
from resumer.checkpoint.format.manifest import FileEntry
from resumer.checkpoint.format.rankfile import RankFile
from resumer.errors import Damaged
from resumer.mirror.bucket import Bucket

CHUNK_BYTES = 16 * 1024**2
THREADS = 8

Digests = dict[str, list[str]]
"""By a file's name: those of its chunks."""

_digest = xxhash.xxh3_128_hexdigest


class Chunks:
    """Those that a bucket had when this was made, and those that were sent through it since."""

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

        def send_one(name: str, offset: int) -> str:
            with files[name]() as file:
                return self.put(os.pread(file.fileno(), CHUNK_BYTES, offset))

        work = []
        for name, opened in files.items():
            with opened() as file:
                size = os.fstat(file.fileno()).st_size
            work += [(name, offset) for offset in range(0, size, CHUNK_BYTES)]
        sent: Digests = {name: [] for name in files}
        for (name, _), digest in zip(work, _in_parallel(send_one, work), strict=True):
            sent[name].append(digest)
        return sent

    def put(self, data: bytes) -> str:
        digest = _digest(data)
        if digest not in self.known:
            self._bucket.put(f"chunks/{digest}", data)
            self.known.add(digest)
        return digest

    def keep_only(self, used: set[str]) -> None:
        _in_parallel(self._bucket.delete, [(f"chunks/{name}",) for name in self.known - used])
        self.known &= used


def fetch(bucket: Bucket, wanted: Digests, folder: Path) -> None:
    """Download the chunks into new files, and sync those."""

    def fetch_one(name: str, number: int, digest: str) -> None:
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
    _in_parallel(
        fetch_one, [(name, *chunk) for name, digests in wanted.items() for chunk in enumerate(digests)]
    )


def _in_parallel(function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Map the function in threads. After the first error, nothing more is begun."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda given: function(*given), arguments))
