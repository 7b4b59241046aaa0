"""Where a save goes: to the run directory, or to the nodes' memory."""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.manifest import DiskFolder, FileEntry, Manifest
from resumer.checkpoint.format.trees import State
from resumer.checkpoint.memory_store import HeldFile, MemoryStore, free_bytes
from resumer.checkpoint.retention import Pruner
from resumer.checkpoint.writer import Part, Previous
from resumer.errors import ResumerError
from resumer.ipc.status_page import ENV_FOLDER
from resumer.rundir.records import Saved, Settings
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter

_COPIES_IN_MEMORY = 3
"""Two generations, and the buffer that a background save copies into."""
_MEMORY_MARGIN = 1.25
_VERDICT = "memory/verdict"


class SaveTier(Protocol):
    """One rank's side of a tier. A save makes these calls in this order, with the same `serial` on all ranks."""

    def parts(self, part: Part, own: Mapping[int, State]) -> list[Part]:
        """Return what this rank writes, its own part first, or nothing to call the save off.

        Collective, on the training thread. The calls up to `prune` run on the saving thread.
        """

    def write(self, parts: Sequence[Part], serial: int, step: int, background: bool) -> list[FileEntry]:
        """Write this rank's files."""

    def commit(self, serial: int, manifest: Manifest, began: float) -> DiskFolder | None:
        """Commit on rank 0, once all have written. Return the checkpoint's folder, if that is on disk."""

    def conclude(self, serial: int, step: int, failed: bool) -> None:
        """End the save on every rank. Only rank 0 knows whether it has `failed`."""

    def prune(self, step: int) -> None:
        """Remove old checkpoints on rank 0, after a commit. Training does not wait for it."""

    def committed(self, folder: DiskFolder | None) -> None:
        """Note the commit on the training thread, once all ranks know of it."""


class DiskTier:
    """The `SaveTier` that every run has: its directory. `previous` is the checkpoint there that it goes on from."""

    def __init__(
        self, workspace: DirectoryStore, settings: Settings, reporter: Reporter, previous: Previous | None
    ) -> None:
        self.workspace = workspace
        self.previous = previous
        self._reporter = reporter
        self._pruner = Pruner(workspace, settings, reporter.warn)
        self._entries: list[FileEntry] = []

    def parts(self, part: Part, own: Mapping[int, State]) -> list[Part]:
        return [part]

    def write(self, parts: Sequence[Part], serial: int, step: int, background: bool) -> list[FileEntry]:
        draft = self.workspace.begin(serial, step)
        self._entries = parts[0].write(draft, step, self.previous, background, self._reporter.page.beat)
        return self._entries

    def commit(self, serial: int, manifest: Manifest, began: float) -> DiskFolder:
        step = manifest.step
        folder = self.workspace.draft(serial, step).commit(manifest)
        seconds = time.monotonic() - began
        with contextlib.suppress(OSError):
            self.workspace.run.write_saved(
                Saved(step, time.time(), self.workspace.attempt, seconds, manifest.size)
            )
        text = f"saved step {step} ({manifest.size / 1e6:.1f} MB in {seconds:.2f} s)"
        self._reporter.tell(text, "saved", step=step, seconds=seconds, bytes=manifest.size)
        return folder

    def conclude(self, serial: int, step: int, failed: bool) -> None:
        if failed:
            self.workspace.draft(serial, step).abort()

    def prune(self, step: int) -> None:
        try:
            self._pruner.prune(step)
        except (OSError, ResumerError) as error:
            self._reporter.warn(f"old checkpoints could not be removed: {error}")

    def committed(self, folder: DiskFolder | None) -> None:
        assert folder is not None
        self.previous = Previous(folder, {entry.name: entry for entry in self._entries})


def memory_store(attempt: int) -> MemoryStore:
    return MemoryStore(os.path.dirname(os.environ[ENV_FOLDER]), attempt)


class MemoryTier:
    """The `SaveTier` in the nodes' memory.

    Each rank also writes the files of the rank in its place on the node before. It has the replicated bytes of
    those itself, so only that rank's own state crosses the network.
    """

    def __init__(self, group: Group, settings: Settings, reporter: Reporter, restored: str | None) -> None:
        """Drop every generation but `restored`, the one that this attempt goes on from. Collective.

        The steps that the newer ones came from will be made anew.
        """
        self._group = group
        self._limit = settings.memory_limit
        self._reporter = reporter
        self._ranks_per_node = group.size // group.nodes
        self._whole_generations = [restored] if restored else []
        self._copies_made = len(self._whole_generations)
        self._store = memory_store(reporter.attempt.number)
        group.together(lambda: self._store.keep_only(self._whole_generations))
        self._draft = self._store.begin(0, 0)
        self._has_written = False
        self._own_files: dict[str, dict[str, HeldFile]] = {}
        """This rank's files by generation, but for the frozen ones, which generations share."""
        self._previous: Previous | None = None
        self.is_on = True

    def turn_off(self, why: str) -> None:
        """Save no more to memory in this attempt. Every rank has to call it."""
        self.is_on = False
        self._previous = None
        self._own_files = {}
        self._draft = self._store.begin(0, 0)
        if self._reporter.first:
            self._reporter.warn(f"checkpoint.memory is off for this attempt: {why}")
        with contextlib.suppress(OSError):
            self._store.keep_only(self._whole_generations)

    def parts(self, part: Part, own: Mapping[int, State]) -> list[Part]:
        shortages = self._group.gather_any(self._lack_of_room(part))
        if shortages:
            self.turn_off(shortages[0])
            return []
        new_copies = 1 if self._has_written else 2
        self._copies_made = min(_COPIES_IN_MEMORY, self._copies_made + new_copies)
        return [part, part.of_other_ranks(self._exchange(own))] if self._group.nodes > 1 else [part]

    def _lack_of_room(self, part: Part) -> str | None:
        size = part.size * self._ranks_per_node * min(self._group.nodes, 2)
        needed = (_COPIES_IN_MEMORY - self._copies_made) * size * _MEMORY_MARGIN
        if not needed:
            return None
        free, limit = free_bytes(self._limit, self._ranks_per_node, self._copies_made * size)
        if free >= needed:
            return None
        return (
            f"it needs {needed / 1e6:.0f} MB more on {self._group.host}, and {limit} has "
            f"{max(free, 0) / 1e6:.0f} MB to spare. Raise memory, or remove the key."
        )

    def _exchange(self, own: Mapping[int, State]) -> dict[int, State]:
        """Send this rank's own state to the next node, and return that from the node before."""
        layout = {}
        for rank, state in own.items():
            forms = {
                name: (tensor.dtype, tensor.shape, tensor.is_cpu) for name, tensor in state.tensors.items()
            }
            layout[rank] = (state.trees, forms)
        received = {}
        for rank, (trees, forms) in self._group.pass_on(layout, self._ranks_per_node).items():
            empty = {
                name: torch.empty(shape, dtype=dtype, device="cpu")
                for name, (dtype, shape, _) in forms.items()
            }
            from_device = {name for name, (_, _, on_cpu) in forms.items() if not on_cpu}
            received[rank] = State(trees, empty, from_device=from_device)
        self._group.pass_on_tensors(_host_bytes(own), _host_bytes(received), self._ranks_per_node)
        return received

    def write(self, parts: Sequence[Part], serial: int, step: int, background: bool) -> list[FileEntry]:
        self._has_written = True
        self._draft = self._store.begin(serial, step)
        generation = self._draft.generation
        self._store.keep_only([*self._whole_generations, generation.name])
        for name in self._own_files.keys() - set(self._whole_generations):
            self._draft.spare = self._own_files.pop(name)
        entries = []
        for part in parts:
            entries += part.write(self._draft, step, self._previous, background, self._reporter.page.beat)
        self._draft.hand_in(entries)
        self._own_files[generation.name] = {
            entry.name: generation.files.pop(entry.name) for entry in entries if not entry.content
        }
        return entries

    def commit(self, serial: int, manifest: Manifest, began: float) -> None:
        self._publish_verdict(serial, zlib.compress(manifests.text_of(manifest).encode(), 1))

    def conclude(self, serial: int, step: int, failed: bool) -> None:
        """Have the first rank of each node hand the manifest to its store. An empty one stands for a failure."""
        if failed:
            self._publish_verdict(serial, zlib.compress(b""))
        if self._group.rank % self._ranks_per_node:
            return
        pause = 0.001
        while self._last_verdict() < serial:
            pause = min(1.5 * pause, 0.02)
            time.sleep(pause)
        text = zlib.decompress(self._group.store.get(_VERDICT))
        if text:
            self._draft.commit_text(text)

    def _publish_verdict(self, serial: int, compressed_manifest: bytes) -> None:
        self._group.store.set(_VERDICT, compressed_manifest)
        self._group.store.add(f"{_VERDICT}/serial", serial - self._last_verdict())

    def _last_verdict(self) -> int:
        return int(self._group.store.add(f"{_VERDICT}/serial", 0))

    def prune(self, step: int) -> None:
        """Do nothing: the next save drops the old generation as it begins."""

    def committed(self, folder: DiskFolder | None) -> None:
        generation = self._draft.generation
        self._whole_generations = [generation.name]
        self._previous = Previous(generation, generation.entries)


def _host_bytes(states: Mapping[int, State]) -> list[torch.Tensor]:
    """Return the bytes of each tensor that has any. Those of a tensor in host memory are a view of it."""
    views = []
    for state in states.values():
        views += [
            tensors.as_bytes(tensor.detach()).cpu() for tensor in state.tensors.values() if tensor.numel()
        ]
    return views
