"""Where a save goes. The interface, and the tier that every run has: its directory."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from resumer.checkpoint.format.encode import State
from resumer.checkpoint.format.folder import DiskFolder
from resumer.checkpoint.format.manifest import FileEntry, Manifest
from resumer.checkpoint.retention import Pruner
from resumer.checkpoint.stores.directory import DirectoryStore
from resumer.checkpoint.writer import Part, Previous
from resumer.errors import ResumerError
from resumer.rundir.records import Saved, Settings
from resumer.training.records.reporter import Reporter


class Tier(Protocol):
    """One rank's side. A save makes these calls in this order. Its serial number is the same on all ranks."""

    def parts(self, part: Part, own: Mapping[int, State]) -> list[Part]:
        """Collective, on the training thread: what this rank writes, its own part first. Nothing calls the save off."""

    def write(self, parts: Sequence[Part], serial: int, step: int, background: bool) -> list[FileEntry]:
        """This and the next two run on the saving thread."""

    def commit(self, serial: int, manifest: Manifest, began: float) -> DiskFolder | None:
        """On rank 0, once all have written. Returns the checkpoint's folder, if that is on disk."""

    def conclude(self, serial: int, step: int, failed: bool) -> None:
        """Only rank 0 knows whether it has `failed`."""

    def prune(self, step: int) -> None:
        """On rank 0, after a commit. Training does not wait for it."""

    def committed(self, folder: DiskFolder | None) -> None:
        """On the training thread, once all ranks know."""


class DiskTier:
    """Implements `Tier`."""

    def __init__(self, workspace: DirectoryStore, settings: Settings, reporter: Reporter) -> None:
        self._workspace, self._reporter = workspace, reporter
        self._pruner = Pruner(workspace, settings, reporter.warn)
        self._entries: list[FileEntry] = []
        self.previous: Previous | None = None

    def parts(self, part: Part, own: Mapping[int, State]) -> list[Part]:
        return [part]

    def write(self, parts: Sequence[Part], serial: int, step: int, background: bool) -> list[FileEntry]:
        draft = self._workspace.begin(serial, step)
        self._entries = parts[0].write(draft, step, self.previous, background, self._reporter.page.beat)
        return self._entries

    def commit(self, serial: int, manifest: Manifest, began: float) -> DiskFolder:
        workspace, step = self._workspace, manifest.step
        folder = workspace.draft(serial, step).commit(manifest)
        seconds = time.monotonic() - began
        with contextlib.suppress(OSError):
            workspace.run.write_saved(Saved(step, time.time(), workspace.attempt, seconds, manifest.size))
        text = f"saved step {step} ({manifest.size / 1e6:.1f} MB in {seconds:.2f} s)"
        self._reporter.tell(text, "saved", step=step, seconds=seconds, bytes=manifest.size)
        return folder

    def conclude(self, serial: int, step: int, failed: bool) -> None:
        if failed:
            self._workspace.draft(serial, step).abort()

    def prune(self, step: int) -> None:
        try:
            self._pruner.prune(step)
        except (OSError, ResumerError) as error:
            self._reporter.warn(f"old checkpoints could not be removed: {error}")

    def committed(self, folder: DiskFolder | None) -> None:
        assert folder is not None
        self.previous = Previous(folder, {entry.name: entry for entry in self._entries})
