"""Make one save, from captured state to commit. The writing and the commit run on a thread of their own."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from resumer import device as devices
from resumer.checkpoint import check, threads, writer
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.manifest import DiskFolder, FileEntry, Manifest
from resumer.checkpoint.format.trees import State
from resumer.checkpoint.staging import Staging
from resumer.checkpoint.writer import Changed, Part
from resumer.errors import Superseded
from resumer.ipc.status_page import Slot
from resumer.training.base import replicas
from resumer.training.base.component import Capture
from resumer.training.coordination.barrier import Barrier
from resumer.training.coordination.group import Group
from resumer.training.divergence.watch import DivergenceWatch
from resumer.training.records.reporter import Reporter
from resumer.training.save.best import Best
from resumer.training.save.tiers import DiskTier, SaveTier

WRITE_SECONDS = 3600.0


@dataclass(frozen=True)
class Result:
    """How a save ended. One that went to memory has no folder."""

    step: int
    folder: DiskFolder | None = None
    error: str | None = None
    changed: bool = False
    """The state changed while it was being saved, so the save has to be made again."""
    incomplete: bool = False
    """What changed is a large object that the save had left out."""
    superseded: bool = False
    seconds: float = 0.0
    in_memory: bool = False
    thread_seconds: float = 0.0
    """The processor time of rank 0's saving thread."""


class Saver:
    """Writes this rank's part of one checkpoint at a time. Rank 0 also commits and prunes.

    `template` has those fields of the manifest that are the same in all checkpoints of this attempt.
    """

    def __init__(
        self,
        group: Group,
        disk: DiskTier,
        reporter: Reporter,
        template: Manifest,
        watch: DivergenceWatch,
        best: Best,
    ) -> None:
        self.group = group
        self.workspace = disk.workspace
        self.reporter = reporter
        self.template = template
        self.late_copies = True
        """Allows a background save to copy the weights beside the next forward pass."""
        self.result: Result | None = None
        """How the save ended that was begun last, once that is known. Only rank 0 knows before `settle`."""
        self.serial = 0
        """The number of that save, from 1."""
        self.differing: list[str] = []
        """The names of what differed between the ranks in that save."""
        self._disk = disk
        self._tier: SaveTier = disk
        self._watch = watch
        self._best = best
        self._staging = Staging()
        self._barrier = Barrier(group, "written")
        self._frozen: dict[str, list[int]] = {}
        self._unsettled = False
        self._done = threading.Event()
        self._copied = threading.Event()
        self._copied.set()
        self._changing_folders = threading.Lock()  # A commit waits for the pruning after the last.

    def wait_for_copy(self, *_: object) -> None:
        """Hold back an optimizer's step, which would change what a background save is still copying."""
        if not self._copied.is_set():
            began = time.monotonic()
            self._copied.wait()
            self.reporter.progress.blocked_seconds += time.monotonic() - began

    @property
    def busy(self) -> bool:
        return self._unsettled and not self._done.is_set()

    def note_frozen(self, state: State, fingerprints: Mapping[str, list[int]] | None = None) -> None:
        """Remember the weights with no gradient. Each counts as frozen until it changes, as an average's do."""
        frozen = {name: tensor for name, tensor in state.tensors.items() if name in state.frozen}
        if fingerprints is None:
            self._frozen = tensors.fingerprint_all(frozen)
        else:
            self._frozen = {name: fingerprints[name] for name in frozen}

    def begin(self, capture: Capture, *, background: bool, tier: SaveTier | None = None) -> None:
        """Start a save, by default to the run directory. Collective. Call `settle` before the next one."""
        assert not self._unsettled
        began = time.monotonic() - capture.seconds
        self.reporter.page[Slot.SAVING] = 1
        parts = self._divide(capture, tier or self._disk)
        if not parts:
            self.reporter.page[Slot.SAVING] = 0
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
        manifest = replace(
            self.template,
            step=capture.step,
            values=dict(self.reporter.metrics.latest),
            logged_here=self.reporter.metrics.names_at(capture.step),
            **capture.notes,
        )
        self.serial += 1
        self.result = None
        self._done.clear()
        self._unsettled = True
        threads.start(
            lambda: self._write_and_commit(parts, manifest, capture.changed_late, background, began),
            "resumer-save",
        )

    def _divide(self, capture: Capture, tier: SaveTier) -> list[Part]:
        """Compare the ranks' states, and return the parts that this rank writes to the tier. Collective."""
        fingerprints = tensors.fingerprint_all(capture.common.tensors)
        shared, differing = replicas.separate(capture.common, fingerprints, self.group)
        self.differing = [*differing.trees, *differing.tensors]
        self._watch.compare_replicas(capture.step, self.differing, capture.common.tensors)
        self._frozen = {name: old for name, old in self._frozen.items() if fingerprints.get(name) == old}
        shared.frozen = shared.frozen & self._frozen.keys()
        # In memory a node can read only its own files, and a logical rank's file must stand alone.
        can_refer = tier is self._disk and not capture.has_logical_ranks
        written_by = replicas.writers_of(differing, fingerprints, self.group) if can_refer else {}
        own = {
            rank: State(
                differing.trees | state.trees,
                differing.tensors | state.tensors,
                differing.optimizer_owned | state.optimizer_owned,
                written_by=written_by,
            )
            for rank, state in capture.own.items()
        }
        self._tier = tier
        return tier.parts(Part(shared, fingerprints, own, self.template.world_size), own)

    def wait(self) -> None:
        """Wait until this rank's part of the save in flight is done."""
        if self._unsettled:
            self._done.wait()

    def keep(self, name: str) -> None:
        """Keep the last commit under this name too, out of the reach of pruning. Only rank 0 calls it."""
        previous = self._disk.previous
        if previous:
            with self._changing_folders:
                self.workspace.keep(
                    self.workspace.run.checkpoints / check.folder_name(previous.folder.step), name
                )

    def settle(self) -> Result | None:
        """Wait for the save in flight, if there is one, and give every rank its result. Collective."""
        if not self._unsettled:
            return None
        self.reporter.page[Slot.SAVING] = 1
        self._done.wait()
        result = self.result = self.group.broadcast(self.result)
        assert result is not None
        self._unsettled = False  # It may still be pruning. The interpreter waits for it at exit.
        self.reporter.page[Slot.SAVING] = 0
        if result.superseded:
            raise Superseded
        if result.error is None:
            self._tier.committed(result.folder)
            self._watch.committed(result.step)
        self.late_copies &= result.incomplete or not result.changed
        return result

    # On the saving thread

    def _write_and_commit(
        self,
        parts: list[Part],
        manifest: Manifest,
        changed_late: Callable[[], bool],
        background: bool,
        began: float,
    ) -> None:
        tier = self._tier  # The next save may begin while this one prunes.
        # Outside the lock: the optimizer's step waits for the copy, and must not wait for pruning too.
        receipt = self._write(parts, manifest.step, changed_late, background)
        with self._changing_folders:
            try:
                self._barrier.arrive(self.serial, receipt)
                result = self._commit(manifest, began) if self.group.rank == 0 else None
            except Exception as error:
                result = Result(manifest.step, error=str(error), superseded=isinstance(error, Superseded))
            if result:
                result = replace(result, in_memory=tier is not self._disk)
            failed = self.group.rank == 0 and result is not None and result.error is not None
            try:
                with contextlib.suppress(OSError, RuntimeError):  # The attempt is coming apart.
                    tier.conclude(self.serial, manifest.step, failed)
                if result and failed:
                    self._report_failure(result)
            finally:
                self.result = result
                self.reporter.page[Slot.SAVING] = 0 if background else 1
                self._done.set()
            if result and result.error is None:
                tier.prune(manifest.step)

    def _write(
        self, parts: list[Part], step: int, changed_late: Callable[[], bool], background: bool
    ) -> dict[str, Any]:
        """Write this rank's files. Return its receipt for rank 0, which lists them or gives the error."""
        try:
            try:
                devices.of(self.group.device).bind_thread()
                if background:
                    self._staging.finish(self._copied.set)
            finally:
                self._copied.set()
            if changed_late():
                return {"error": "a large object has begun to change", "changed": True, "incomplete": True}
            not_finite = writer.first_not_finite(parts[0].files)
            self.reporter.page[Slot.WRITING] = 1
            entries = self._tier.write(parts, self.serial, step, background)
        except Changed as tensor:
            return {"error": f"{tensor} was changed before the optimizer's next step", "changed": True}
        except Exception as error:
            return {"error": f"rank {self.group.rank} on {self.group.host}: {error}"}
        finally:
            self.reporter.page[Slot.WRITING] = 0
        return {"files": entries, "not_finite": not_finite}

    def _commit(self, manifest: Manifest, began: float) -> Result:
        """Wait on rank 0 for every rank's receipt, and commit the checkpoint if they are all good and agree."""
        self._barrier.wait(self.serial, WRITE_SECONDS, "finish writing")
        receipts = self._barrier.receipts(self.serial)
        failures = [receipt for receipt in receipts if "error" in receipt]
        if failures:
            self.workspace.require_current()
            return Result(
                manifest.step,
                error=failures[0]["error"],
                changed=all("changed" in failure for failure in failures),
                incomplete=all("incomplete" in failure for failure in failures),
            )
        # In memory there are two copies of each file, which must be the same.
        written = [FileEntry(**entry) for receipt in receipts for entry in receipt["files"]]
        entries = list(dict.fromkeys(written))
        if len({entry.name for entry in entries}) < len(entries):
            error = "weights were changed before the optimizer's next step"
            return Result(manifest.step, error=error, changed=self.late_copies)
        self.reporter.collect()  # Each rank sent its notes before its receipt.
        progress = self.reporter.progress
        manifest = replace(
            manifest,
            files=entries,
            not_finite=next((receipt["not_finite"] for receipt in receipts if receipt["not_finite"]), None),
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
            self._best.save_failed(result.step)
        what = f"step {result.step} was not saved: {result.error}"
        if result.incomplete:
            self.reporter.tell(f"{what}. The next step is.")
        elif result.changed:
            self.reporter.tell(f"{what}. From now on it is copied at once.")
        elif not result.superseded and not result.in_memory:
            self.reporter.warn(what)
            self.reporter.event("save_failed", step=result.step)
