"""The holder of a node's checkpoints in memory. The ranks pass descriptors to it and back, over a socket."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import FileEntry
from resumer.checkpoint.memory.held import Generation, HeldFile
from resumer.checkpoint.stores.base import Superseded

_LONGEST_MESSAGE = 4096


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
                        _send_all(client, generation)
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


class Client:
    """A rank's side. Each call returns once the holder has done it. A superseded attempt can change nothing."""

    def __init__(self, folder: str, attempt: int) -> None:
        self._folder = folder
        self.attempt = attempt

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
