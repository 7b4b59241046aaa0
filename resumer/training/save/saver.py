"""One save, from captured state to commit. The writing and the commit run on a thread of their own."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from resumer import device as devices
from resumer.checkpoint import check, finite, threads
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.encode import State
from resumer.checkpoint.format.folder import DiskFolder
from resumer.checkpoint.format.manifest import FileEntry, Manifest
from resumer.checkpoint.staging import Staging
from resumer.checkpoint.stores.base import Superseded
from resumer.checkpoint.stores.directory import DirectoryStore
from resumer.checkpoint.writer import Changed, Part
from resumer.ipc.status_page import Slot
from resumer.rundir.records import Settings
from resumer.training.base import replicas
from resumer.training.base.component import Capture
from resumer.training.coordination.barrier import Barrier
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter
from resumer.training.save.tiers import DiskTier, Tier

WRITE_SECONDS = 3600.0


@dataclass(frozen=True)
class Result:
    """How a save ended. One that went to memory has no folder."""

    step: int
    folder: DiskFolder | None = None
    error: str | None = None
    changed: bool = False
    """It has to be made again."""
    incomplete: bool = False
    """That is because it lacks a large object, which was only then seen to change."""
    superseded: bool = False
    seconds: float = 0.0
    in_memory: bool = False
    thread_seconds: float = 0.0
    """The processor time of rank 0's saving thread."""


class Saver:
    """Writes this rank's part of one checkpoint at a time. Rank 0 also commits and prunes."""

    def __init__(
        self,
        group: Group,
        workspace: DirectoryStore,
        settings: Settings,
        reporter: Reporter,
        template: Manifest,
    ) -> None:
        self.group, self.workspace, self.reporter = group, workspace, reporter
        self.page, self.template = reporter.page, template
        self.disk = DiskTier(workspace, settings, reporter)
        self._tier: Tier = self.disk
        self.late_copies = True
        self.on_failure: Callable[[int], None] = lambda step: None
        """Called on rank 0's saving thread."""
        self.on_committed: Callable[[int], None] = lambda step: None
        self.on_compared: Callable[[int, list[str], Any], None] = lambda *_: None
        """Gets the step, the names of what differs between the ranks, and the tensors. It may raise."""
        self.result: Result | None = None
        """Of the save that was begun last, once it is known. Only rank 0 knows before `settle`."""
        self.serial = 0
        """Of that save, from 1."""
        self.differing: list[str] = []
        self._staging = Staging()
        self._barrier = Barrier(group, "written")
        self._frozen: dict[str, list[int]] = {}
        self._alike: set[str] = set()
        self._assumed_replicated: set[str] = set()
        self._unsettled = False
        self._copied, self._done = threading.Event(), threading.Event()
        self._copied.set()
        self._changing_folders = threading.Lock()  # A commit waits for the pruning after the last.

    def wait_for_copy(self, *_: object) -> None:
        """Before an optimizer's step, which would change what a background save is still copying."""
        if not self._copied.is_set():
            began = time.monotonic()
            self._copied.wait()
            self.reporter.progress.blocked_seconds += time.monotonic() - began

    @property
    def busy(self) -> bool:
        return self._unsettled and not self._done.is_set()

    def note_frozen(self, state: State, fingerprints: Mapping[str, list[int]] | None = None) -> None:
        """A weight with no gradient counts as frozen until it is seen to change, as an average's do."""
        frozen = {name: tensor for name, tensor in state.tensors.items() if name in state.frozen}
        self._frozen = (
            tensors.fingerprint_all(frozen)
            if fingerprints is None
            else {name: fingerprints[name] for name in frozen}
        )

    def begin(self, capture: Capture, *, background: bool, tier: Tier | None = None) -> None:
        """Collective. Call `settle` before the next one. By default it goes to the run directory."""
        assert not self._unsettled
        began = time.monotonic()
        self.page[Slot.SAVING] = 1
        assumed_replicated = self._assumed_replicated = (
            self._alike if background and self.late_copies else set()
        )
        fingerprints = tensors.fingerprint_all(
            {n: t for n, t in capture.common.tensors.items() if n not in assumed_replicated}
        )
        shared, differing = replicas.separate(capture.common, fingerprints, self.group)
        self.differing = [*differing.trees, *differing.tensors]
        self.on_compared(capture.step, self.differing, capture.common.tensors)
        self._frozen = {name: old for name, old in self._frozen.items() if fingerprints.get(name) == old}
        shared.frozen = shared.frozen & self._frozen.keys()
        self._alike = replicas.assumable(shared, self._frozen)
        # In memory a node can read only its own files, and a logical rank's file must stand alone.
        can_refer = tier is None and not capture.has_logical_ranks
        written_by = replicas.writers_of(differing, fingerprints, self.group) if can_refer else {}
        own = {
            rank: State(
                differing.trees | s.trees,
                differing.tensors | s.tensors,
                differing.optimizer_owned | s.optimizer_owned,
                written_by=written_by,
            )
            for rank, s in capture.own.items()
        }
        self._tier = tier or self.disk
        if not (parts := self._tier.parts(Part(shared, fingerprints, own, self.template.world_size), own)):
            self.page[Slot.SAVING] = 0
            return
        files = [file for part in parts for file in part.files]
        if background:
            self._staging.begin(
                [file for file in files if not file.frozen], late=self.late_copies and capture.has_stepped
            )
            self._copied.clear()
        else:
            for device in {piece.tensor.device for file in files for piece in file.pieces}:
                devices.of(device).synchronize()
        metrics = self.reporter.metrics
        manifest = replace(
            self.template,
            step=capture.step,
            values=dict(metrics.latest),
            logged_here=metrics.names_at(capture.step),
            **capture.notes,
        )
        self.serial += 1
        self.result = None
        self._done.clear()
        self._unsettled = True
        threads.start(
            lambda: self._run(parts, manifest, capture.changed_late, background, began),
            "resumer-save",
        )

    def wait(self) -> None:
        """Until this rank's part of the save in flight is done."""
        if self._unsettled:
            self._done.wait()

    def keep(self, name: str) -> None:
        """On rank 0: keep the last commit under this name too, out of the reach of pruning."""
        if previous := self.disk.previous:
            with self._changing_folders:
                self.workspace.keep(
                    self.workspace.run.checkpoints / check.folder_name(previous.folder.step), name
                )

    def settle(self) -> Result | None:
        """Collective. Wait for the save in flight, if there is one, and give every rank its result."""
        if not self._unsettled:
            return None
        self.page[Slot.SAVING] = 1
        self._done.wait()
        result = self.result = self.group.broadcast(self.result)
        assert result is not None
        self._unsettled = False  # It may still be pruning. The interpreter waits for it at exit.
        self.page[Slot.SAVING] = 0
        if result.superseded:
            raise Superseded
        if result.error is None:
            self._tier.committed(result.folder)
            self.on_committed(result.step)
        self.late_copies &= result.incomplete or not result.changed
        return result

    def _run(
        self,
        parts: list[Part],
        manifest: Manifest,
        changed_late: Callable[[], bool],
        background: bool,
        began: float,
    ) -> None:
        tier, serial = self._tier, self.serial
        # Outside the lock: the optimizer's step waits for the copy, and must not wait for pruning too.
        receipt = self._write(parts, manifest.step, changed_late, background)
        with self._changing_folders:
            try:
                self._barrier.arrive(serial, receipt)
                result = self._commit(manifest, began) if self.group.rank == 0 else None
            except Exception as error:
                result = Result(manifest.step, error=str(error), superseded=isinstance(error, Superseded))
            result = result and replace(result, in_memory=tier is not self.disk)
            failed = self.group.rank == 0 and result is not None and result.error is not None
            try:
                with contextlib.suppress(OSError, RuntimeError):  # The attempt is coming apart.
                    tier.conclude(serial, manifest.step, failed)
                if result and failed:
                    self._report_failure(result)
            finally:
                self.result = result
                self.page[Slot.SAVING] = 0 if background else 1
                self._done.set()
            if result and result.error is None:
                tier.prune(manifest.step)

    def _write(
        self, parts: list[Part], step: int, changed_late: Callable[[], bool], background: bool
    ) -> dict[str, Any]:
        try:
            try:
                devices.of(self.group.device).bind_thread()
                if background:
                    self._staging.finish(bool if self._assumed_replicated else self._copied.set)
                digest = (
                    replicas.late_digest(parts, self._assumed_replicated)
                    if self._assumed_replicated
                    else None
                )
            finally:
                self._copied.set()
            if changed_late():
                return {"error": "a large object has begun to change", "changed": True, "incomplete": True}
            not_finite = finite.first_not_finite(parts[0].files)
            self.page[Slot.WRITING] = 1
            entries = self._tier.write(parts, self.serial, step, background)
        except Changed as tensor:
            return {"error": f"{tensor} was changed before the optimizer's next step", "changed": True}
        except Exception as error:
            return {"error": f"rank {self.group.rank} on {self.group.host}: {error}"}
        finally:
            self.page[Slot.WRITING] = 0
        return {"files": entries, "late_digest": digest, "not_finite": not_finite}

    def _commit(self, manifest: Manifest, began: float) -> Result:
        self._barrier.wait(self.serial, WRITE_SECONDS, "finish writing")
        receipts = self._barrier.receipts(self.serial)
        if failed := [receipt for receipt in receipts if "error" in receipt]:
            self.workspace.require_current()
            changed, incomplete = (all(key in each for each in failed) for key in ("changed", "incomplete"))
            return Result(manifest.step, error=failed[0]["error"], changed=changed, incomplete=incomplete)
        # In memory there are two copies of each file, which must be the same.
        entries = list(
            dict.fromkeys(FileEntry(**entry) for receipt in receipts for entry in receipt["files"])
        )
        if len({each["late_digest"] for each in receipts}) > 1 or len({e.name for e in entries}) < len(
            entries
        ):
            error = "weights differ between ranks, or were changed before the optimizer's next step"
            return Result(manifest.step, error=error, changed=self.late_copies)
        self.reporter.collect()  # Each rank sent its notes before its receipt.
        progress = self.reporter.progress
        manifest = replace(
            manifest,
            files=entries,
            not_finite=next(filter(None, (each["not_finite"] for each in receipts)), None),
            created=time.time(),
            findings=progress.findings,
            resumes=progress.resumes,
            proved_resumes=progress.proved_resumes,
        )
        self.reporter.metrics.sync()
        folder = self._tier.commit(self.serial, manifest, began)
        return Result(
            manifest.step, folder, seconds=time.monotonic() - began, thread_seconds=time.thread_time()
        )

    def _report_failure(self, result: Result) -> None:
        if not result.in_memory:
            self.on_failure(result.step)
        if result.incomplete:
            self.reporter.tell(f"step {result.step} was not saved: {result.error}. The next step is.")
        elif result.changed:
            self.reporter.tell(
                f"step {result.step} was not saved: {result.error}. From now on it is copied at once."
            )
        elif not result.superseded and not result.in_memory:
            self.reporter.warn(f"step {result.step} was not saved: {result.error}")
            self.reporter.event("save_failed", step=result.step)
