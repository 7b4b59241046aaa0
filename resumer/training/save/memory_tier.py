"""Saves to the nodes' memory. Each rank also writes the files of the rank in its place on the node before.

It has the replicated bytes of those itself, so only that rank's own state crosses the network.
"""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from collections.abc import Mapping, Sequence

import torch

from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.encode import State
from resumer.checkpoint.format.folder import DiskFolder
from resumer.checkpoint.format.manifest import FileEntry, Manifest
from resumer.checkpoint.memory import room
from resumer.checkpoint.memory.held import HeldFile
from resumer.checkpoint.stores.memory import MemoryStore
from resumer.checkpoint.writer import Part, Previous
from resumer.ipc.status_page import ENV_FOLDER
from resumer.rundir.records import Settings
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter

_COPIES = 3
"""Two generations, and the buffer that a background save copies into."""
_MARGIN = 1.25
_VERDICT = "memory/verdict"


def store(attempt: int) -> MemoryStore:
    return MemoryStore(os.path.dirname(os.environ[ENV_FOLDER]), attempt)


class MemoryTier:
    """Implements `tiers.Tier`."""

    def __init__(self, group: Group, settings: Settings, reporter: Reporter, restored: str | None) -> None:
        """`restored` names the generation that this attempt goes on from."""
        self._group, self._limit, self._reporter = group, settings.memory_limit, reporter
        self._per_node = group.size // group.nodes
        self._whole = [restored] if restored else []
        self._copies_made = len(self._whole)
        self._store = store(reporter.attempt.number)
        self._draft = self._store.begin(0, 0)
        self._has_written = False
        self._own_files: dict[str, dict[str, HeldFile]] = {}
        """By generation: this rank's, but for the frozen ones, which generations share."""
        self._previous: Previous | None = None
        self.on = True

    def turn_off(self, why: str) -> None:
        """On all ranks."""
        self.on = False
        self._previous = None
        self._own_files = {}
        self._draft = self._store.begin(0, 0)
        if self._reporter.first:
            self._reporter.warn(f"checkpoint.memory is off for this attempt: {why}")
        with contextlib.suppress(OSError):
            self._store.keep_only(self._whole)

    def parts(self, part: Part, own: Mapping[int, State]) -> list[Part]:
        if lacking := self._group.gather_any(self._lack_of_room(part)):
            self.turn_off(lacking[0])
            return []
        self._copies_made = min(_COPIES, self._copies_made + 1 + (not self._has_written))
        return [part, part.of_other_ranks(self._exchange(own))] if self._group.nodes > 1 else [part]

    def _lack_of_room(self, part: Part) -> str | None:
        size = part.size * self._per_node * min(self._group.nodes, 2)
        if not (needed := (_COPIES - self._copies_made) * size * _MARGIN):
            return None
        free, limit = room.least(self._limit, self._per_node, self._copies_made * size)
        if free >= needed:
            return None
        return (
            f"it needs {needed / 1e6:.0f} MB more on {self._group.host}, and {limit} has "
            f"{max(free, 0) / 1e6:.0f} MB to spare. Raise memory, or remove the key."
        )

    def _exchange(self, own: Mapping[int, State]) -> dict[int, State]:
        """Send this rank's own state to the next node, and get that from the node before."""
        layout = {
            rank: (state.trees, {name: (t.dtype, t.shape, t.is_cpu) for name, t in state.tensors.items()})
            for rank, state in own.items()
        }
        theirs = {
            rank: State(
                trees,
                {
                    name: torch.empty(shape, dtype=kind, device="cpu")
                    for name, (kind, shape, _) in table.items()
                },
                from_device={name for name, (_, _, on_cpu) in table.items() if not on_cpu},
            )
            for rank, (trees, table) in self._group.pass_on(layout, self._per_node).items()
        }
        sent, received = (
            [
                tensors.as_bytes(t.detach()).cpu()
                for state in states.values()
                for t in state.tensors.values()
                if t.numel()
            ]
            for states in (own, theirs)
        )
        self._group.pass_on_tensors(sent, received, self._per_node)
        return theirs

    def write(self, parts: Sequence[Part], serial: int, step: int, background: bool) -> list[FileEntry]:
        self._has_written = True
        self._draft = draft = self._store.begin(serial, step)
        generation = draft.generation
        self._store.keep_only([*self._whole, generation.name])
        for name in self._own_files.keys() - set(self._whole):
            draft.spare = self._own_files.pop(name)
        beat = self._reporter.page.beat
        entries = [
            entry for part in parts for entry in part.write(draft, step, self._previous, background, beat)
        ]
        draft.hand_in(entries)
        self._own_files[generation.name] = {
            entry.name: generation.files.pop(entry.name) for entry in entries if not entry.content
        }
        return entries

    def commit(self, serial: int, manifest: Manifest, began: float) -> None:
        self._group.store.set(_VERDICT, zlib.compress(manifests.text_of(manifest).encode(), 1))
        self._group.store.add(f"{_VERDICT}/serial", serial - self._last_verdict())

    def conclude(self, serial: int, step: int, failed: bool) -> None:
        """The first rank of each node hands the manifest to its store."""
        if failed:
            self._group.store.set(_VERDICT, zlib.compress(b""))
            self._group.store.add(f"{_VERDICT}/serial", serial - self._last_verdict())
        if self._group.rank % self._per_node:
            return
        pause = 0.001
        while self._last_verdict() < serial:
            time.sleep(pause := min(1.5 * pause, 0.02))
        if text := zlib.decompress(self._group.store.get(_VERDICT)):
            self._draft.commit_text(text)

    def _last_verdict(self) -> int:
        return int(self._group.store.add(f"{_VERDICT}/serial", 0))

    def prune(self, step: int) -> None:
        """The next save does that, as it begins."""

    def committed(self, folder: DiskFolder | None) -> None:
        generation = self._draft.generation
        self._whole = [generation.name]
        self._previous = Previous(generation, generation.entries)
