"""A node's store of checkpoints in memory. The ranks pass descriptors to it and back, over a socket in its folder."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.held import HeldFile, HeldFolder
from resumer.checkpoint.format.manifest import FileEntry

_LONGEST_MESSAGE = 4096


@dataclass
class Generation(HeldFolder):
    """It is committed once it has the manifest, which comes after every node has got all its files."""

    entries: dict[str, FileEntry] = field(default_factory=dict)
    """Of all files but the manifest."""

    @property
    def committed(self) -> bool:
        return manifests.NAME in self.files


class Store:
    """The supervisor's side. It answers on a thread of its own."""

    def __init__(self, folder: str) -> None:
        self._generations: dict[str, Generation] = {}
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
                    with self._lock:
                        if file:
                            _add(self._generations, request, file)
                        elif (names := request.get("keep")) is not None:
                            self._generations = {k: v for k, v in self._generations.items() if k in names}
                    for generation in self.newest_first() if "list" in request else ():
                        _send_all(client, generation)
                    client.send(b"{}")


class Client:
    """A rank's side. Each call returns once the store has done it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def put(self, generation: Generation) -> None:
        with self._connected() as store:
            for name in generation.files:
                _send(store, generation, name)
                self._answer(store)

    def keep_only(self, names: Sequence[str]) -> None:
        with self._connected() as store:
            store.send(json.dumps({"keep": names}).encode())
            self._answer(store)

    def generations(self) -> dict[str, Generation]:
        """Newest first."""
        with self._connected() as store:
            store.send(b'{"list": true}')
            return self._answer(store)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[socket.socket]:
        with _socket(self._folder) as (store, address):
            store.connect(address)
            yield store

    @staticmethod
    def _answer(store: socket.socket) -> dict[str, Generation]:
        found: dict[str, Generation] = {}
        for message, file in _messages(store):
            if not file:
                return found
            _add(found, message, file)
        raise ConnectionResetError("the node's supervisor has gone")


@contextlib.contextmanager
def _socket(folder: str) -> Iterator[tuple[socket.socket, str]]:
    """The address goes through a descriptor, since it may be no longer than 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as made:
            yield made, f"/proc/self/fd/{descriptor}/store"
    finally:
        os.close(descriptor)


def _send(peer: socket.socket, generation: Generation, name: str) -> None:
    message = {"of": generation.name, "step": generation.step, "entry": generation.entries.get(name)}
    socket.send_fds(peer, [json.dumps(message, default=vars).encode()], [generation.files[name].descriptor])


def _send_all(peer: socket.socket, generation: Generation) -> None:
    for name in generation.files:
        _send(peer, generation, name)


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
