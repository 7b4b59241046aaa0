"""A node's memory as a store, so that a restart on the same nodes reads no disk.

The ranks write the files, and the node's supervisor holds them, so they outlast the ranks. The files have no name, and
nothing is left of them once their last process has gone: the two sides pass descriptors over a socket. `write_out.py`
copies them to the run directory. Nothing here imports torch.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import FileEntry, Folder
from resumer.errors import Superseded
from resumer.ipc.processes import read_number
from resumer.ipc.status_page import MEMORY

_LONGEST_MESSAGE = 4096

_CGROUPS = Path("/sys/fs/cgroup")


class HeldFile:
    """A file in memory. This object owns the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False
        _OPEN.add(self)

    @classmethod
    def new(cls) -> HeldFile:
        with tempfile.TemporaryFile(dir=MEMORY) as file:
            return cls(os.dup(file.fileno()))

    @property
    def path(self) -> Path:
        """A path for the file. Each process that opens it has a position of its own."""
        return Path(f"/proc/self/fd/{self.descriptor}")


_OPEN: weakref.WeakSet[HeldFile] = weakref.WeakSet()
# A loader's worker would otherwise keep the generation alive that was open when it was forked.
os.register_at_fork(after_in_child=lambda: [file.close() for file in list(_OPEN)])


@dataclass
class Generation(Folder):
    """A checkpoint in memory: those of its files that are on this node."""

    name: str
    step: int
    files: dict[str, HeldFile] = field(default_factory=dict)
    entries: dict[str, FileEntry] = field(default_factory=dict)
    """Of all files but the manifest."""

    is_in_memory = True

    @property
    def committed(self) -> bool:
        """Whether it has its manifest, which comes after every node has got all its files."""
        return manifests.NAME in self.files

    def __str__(self) -> str:
        return f"step {self.step} in memory"

    def open(self, name: str) -> BinaryIO:
        if name not in self.files:
            raise FileNotFoundError(name)
        return self.files[name].path.open("rb")

    def close(self) -> None:
        for file in self.files.values():
            file.close()


class Holder:
    """The supervisor's side. It answers on a thread of its own."""

    def __init__(self, folder: str) -> None:
        self._generations: dict[str, Generation] = {}
        self._attempt = 0
        self._lock = threading.Lock()
        with _socket(folder) as (listener, address):
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            threading.Thread(
                target=self._serve, args=[listener.dup()], name="resumer-store", daemon=True
            ).start()

    def newest_first(self) -> list[Generation]:
        with self._lock:
            found = [
                replace(g, files=dict(g.files), entries=dict(g.entries)) for g in self._generations.values()
            ]
        return found[::-1]

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                client.settimeout(10)  # A frozen rank must not keep the next attempt's waiting.
                for request, file in _messages(client):
                    for generation in self.newest_first() if "list" in request else ():
                        for name in generation.files:
                            _send(client, generation, name)
                    client.send(json.dumps({"done": self._obey(request, file)}).encode())

    def _obey(self, request: dict[str, Any], file: HeldFile | None) -> bool:
        with self._lock:
            if request.get("attempt", self._attempt) < self._attempt:
                return False
            self._attempt = request.get("attempt", self._attempt)
            if file:
                _add(self._generations, request, file)
            elif (names := request.get("keep")) is not None:
                self._generations = {
                    name: generation for name, generation in self._generations.items() if name in names
                }
        return True


class MemoryStore:
    """A rank's side. Each call returns once the holder has done it. A superseded attempt can change nothing."""

    def __init__(self, folder: str, attempt: int) -> None:
        self._folder = folder
        self.attempt = attempt

    def begin(self, serial: int, step: int) -> MemoryDraft:
        return MemoryDraft(self, Generation(f"{self.attempt}-{serial}", step))

    def put(self, generation: Generation) -> None:
        with self._connected() as holder:
            for name in generation.files:
                _send(holder, generation, name, attempt=self.attempt)
                self._answer(holder)

    def keep_only(self, names: Sequence[str] | None) -> None:
        """Drop all generations but these. None keeps all."""
        with self._connected() as holder:
            holder.send(json.dumps({"keep": names, "attempt": self.attempt}).encode())
            self._answer(holder)

    def generations(self) -> dict[str, Generation]:
        """Return the generations by name, newest first."""
        with self._connected() as holder:
            holder.send(b'{"list": true}')
            return self._answer(holder)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[socket.socket]:
        with _socket(self._folder) as (holder, address):
            holder.connect(address)
            yield holder

    @staticmethod
    def _answer(holder: socket.socket) -> dict[str, Generation]:
        found: dict[str, Generation] = {}
        for message, file in _messages(holder):
            if not file and not message["done"]:
                raise Superseded
            if not file:
                return found
            _add(found, message, file)
        raise ConnectionResetError("the node's supervisor has gone")


@contextlib.contextmanager
def _socket(folder: str) -> Iterator[tuple[socket.socket, str]]:
    """Give a socket and the holder's address. That goes through a descriptor, to stay under 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as made:
            yield made, f"/proc/self/fd/{descriptor}/store"
    finally:
        os.close(descriptor)


def _send(peer: socket.socket, generation: Generation, name: str, **more: int) -> None:
    message = {**more, "of": generation.name, "step": generation.step, "entry": generation.entries.get(name)}
    socket.send_fds(peer, [json.dumps(message, default=vars).encode()], [generation.files[name].descriptor])


def _messages(peer: socket.socket) -> Iterator[tuple[dict[str, Any], HeldFile | None]]:
    while (received := socket.recv_fds(peer, _LONGEST_MESSAGE, 1))[0]:
        for descriptor in received[1]:
            os.set_inheritable(descriptor, False)
        yield json.loads(received[0]), HeldFile(received[1][0]) if received[1] else None


def _add(generations: dict[str, Generation], message: dict[str, Any], file: HeldFile) -> None:
    generation = generations.setdefault(message["of"], Generation(message["of"], message["step"]))
    if entry := message["entry"]:
        generation.entries[entry["name"]] = FileEntry(**entry)
    generation.files[entry["name"] if entry else manifests.NAME] = file


class MemoryDraft:
    """Implements `Draft`. It has the files that this process has written."""

    def __init__(self, store: MemoryStore, generation: Generation) -> None:
        self._store = store
        self.generation = generation
        self.spare: dict[str, HeldFile] = {}
        """Files that the store has let go of. Writing over their pages is faster than getting new ones."""

    def place_for(self, name: str) -> Path:
        file = self.spare.pop(name) if name in self.spare else HeldFile.new()
        self.generation.files[name] = file
        return file.path

    def link(self, source: Generation, entry: FileEntry, *, thorough: bool) -> bool:
        self.generation.files[entry.name] = source.files[entry.name]
        return True

    def hand_in(self, entries: Iterable[FileEntry]) -> None:
        """Pass the files to the node's supervisor, once they are written."""
        self.generation.entries |= {entry.name: entry for entry in entries}
        self._store.put(self.generation)

    def commit_text(self, manifest: bytes) -> None:
        self.place_for(manifests.NAME).write_bytes(manifest)
        only_manifest = {manifests.NAME: self.generation.files[manifests.NAME]}
        self._store.put(Generation(self.generation.name, self.generation.step, only_manifest))


def free_bytes(job_limit: int | None, ranks: int, held: int) -> tuple[int, str]:
    """Return how much more memory the job can take before the kernel or the scheduler ends it, and what limits that.

    `ranks` and `held` are the node's processes, and its bytes in the tier.
    """
    limits = [(read_number("/proc/meminfo", "MemAvailable:") * 1024, "the node's memory"), *_cgroups()]
    with contextlib.suppress(OSError):
        limits.append((shutil.disk_usage(MEMORY).free, MEMORY))
    if job_limit:
        of_ranks = ranks * read_number("/proc/self/status", "RssAnon:") * 1024
        limits.append((job_limit - held - of_ranks, "the job's memory"))
    return min(limits)


def _cgroups() -> Iterator[tuple[int, str]]:
    """Yield the room in each cgroup of either version. The page cache counts as free: the kernel gives it up first."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, *used = (
            ("memory.limit_in_bytes", "total_rss", "total_shmem")
            if controllers
            else ("memory.max", "anon", "shmem")
        )
        own = _CGROUPS / controllers / path.lstrip("/")
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # There is none, or it is "max".
                taken = sum(read_number(folder / "memory.stat", name) for name in used)
                yield int((folder / limit).read_text()) - taken, "the job's memory limit"
