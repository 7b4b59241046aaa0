"""A node's memory as a store. The node's supervisor holds the files, so they outlast the ranks."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import FileEntry
from resumer.checkpoint.memory.held import Generation, HeldFile
from resumer.checkpoint.memory.holder import Client


class MemoryStore(Client):
    """The store in the node's memory."""

    def begin(self, serial: int, step: int) -> MemoryDraft:
        return MemoryDraft(self, Generation(f"{self.attempt}-{serial}", step))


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
