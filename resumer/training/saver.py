"""One save, from captured state to commit. The writing and the commit run on a thread of their own."""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from resumer.checkpoint import tensors
from resumer.checkpoint.commit import Desk, Superseded
from resumer.checkpoint.encode import State
from resumer.checkpoint.manifest import FileEntry, Manifest
from resumer.checkpoint.prune import Pruner
from resumer.checkpoint.staging import Staging
from resumer.checkpoint.write import Changed, Part, Previous
from resumer.errors import ResumerError
from resumer.runs.board import Board, Slot
from resumer.runs.records import Saved, Settings
from resumer.training import replicas
from resumer.training.journal import Journal
from resumer.training.receipts import Barrier
from resumer.training.world import World

WRITE_SECONDS = 3600.0


@dataclass(frozen=True)
class Snapshot:
    step: int
    common: State
    """Expected to be the same on all ranks. What is not gets stored for each."""
    own: Mapping[int, State]
    """By the rank, or logical rank, that it belongs to."""


@dataclass(frozen=True)
class Result:
    step: int
    folder: Path | None = None
    error: str | None = None
    changed: bool = False
    superseded: bool = False
    seconds: float = 0.0


class Saver:
    def __init__(
        self, world: World, desk: Desk, settings: Settings, journal: Journal, board: Board, template: Manifest
    ) -> None:
        self.world, self.desk, self.journal, self.board, self.template = world, desk, journal, board, template
        self.previous: Previous | None = None
        self.late_copies = True
        self.result: Result | None = None
        """Of the save that was begun last, once it is known. Only rank 0 knows before `settle`."""
        self.differing: list[str] = []
        self._pruner, self._staging, self._barrier = (
            Pruner(desk, settings),
            Staging(),
            Barrier(world, "written"),
        )
        self._frozen: dict[str, list[int]] = {}
        self._alike: set[str] = set()
        self._presumed: set[str] = set()
        self._entries: list[FileEntry] = []
        self._serial = 0
        self._thread: threading.Thread | None = None
        self._copied, self._done = threading.Event(), threading.Event()
        self._copied.set()
        self._changing_folders = threading.Lock()  # A commit waits for the pruning after the last.
        register_optimizer_step_pre_hook(self._before_step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(self, *_: object) -> None:
        if not self._copied.is_set():
            began = time.monotonic()
            self._copied.wait()
            self.journal.progress.blocked_seconds += time.monotonic() - began

    @property
    def busy(self) -> bool:
        return self._thread is not None and not self._done.is_set()

    def note_frozen(self, state: State, marks: Mapping[str, list[int]] | None = None) -> None:
        """A weight with no gradient counts as frozen until it is seen to change, as an average's do."""
        frozen = {name: tensor for name, tensor in state.tensors.items() if name in state.frozen}
        self._frozen = (
            tensors.fingerprints(frozen) if marks is None else {name: marks[name] for name in frozen}
        )

    def begin(self, snapshot: Snapshot, *, background: bool) -> None:
        """Collective. Call `settle` before the next one."""
        assert self._thread is None
        began = time.monotonic()
        self.board[Slot.SAVING] = 1
        presumed = self._presumed = self._alike if background and self.late_copies else set()
        marks = tensors.fingerprints({n: t for n, t in snapshot.common.tensors.items() if n not in presumed})
        shared, differing = replicas.separate(snapshot.common, marks, self.world)
        self.differing = [*differing.trees, *differing.tensors]
        self._frozen = {name: old for name, old in self._frozen.items() if marks.get(name) == old}
        shared.frozen = shared.frozen & self._frozen.keys()
        self._alike = replicas.presumable(shared, self._frozen)
        own = {
            rank: State(differing.trees | s.trees, differing.tensors | s.tensors, differing.steady | s.steady)
            for rank, s in snapshot.own.items()
        }
        part = Part(shared, marks, own, self.template.world_size)
        if background:
            self._staging.begin([file for file in part.files if not file.frozen], late=self.late_copies)
            self._copied.clear()
        elif self.world.device.type == "cuda":
            torch.cuda.synchronize()
        manifest = replace(
            self.template,
            step=snapshot.step,
            values=dict(self.journal.metrics.latest),
            inexact=list(self.journal.progress.inexact),
        )
        self._serial += 1
        self.result = None
        self._done.clear()
        self._thread = threading.Thread(
            target=self._run, args=(part, manifest, background, began), name="resumer-save"
        )
        self._thread.start()

    def settle(self) -> Result | None:
        """Collective. Wait for the save in flight, if there is one, and give every rank its result."""
        if self._thread is None:
            return None
        self.board[Slot.SAVING] = 1
        self._done.wait()
        result = self.result = self.world.broadcast(self.result)
        assert result is not None
        self._thread = None  # It may still be pruning. The interpreter waits for it at exit.
        self.board[Slot.SAVING] = 0
        if result.superseded:
            raise Superseded
        if result.folder:
            self.previous = Previous(result.folder, {entry.name: entry for entry in self._entries})
        self.late_copies &= not result.changed
        return result

    def _run(self, part: Part, manifest: Manifest, background: bool, began: float) -> None:
        # Outside the lock: the optimizer's step waits for the copy, and must not wait for pruning too.
        receipt = self._write(part, manifest.step, background)
        with self._changing_folders:
            try:
                self._barrier.arrive(self._serial, receipt)
                result = self._commit(manifest, began) if self.world.rank == 0 else None
            except Exception as error:
                result = Result(manifest.step, error=str(error), superseded=isinstance(error, Superseded))
            try:
                if self.world.rank == 0 and result and not result.folder:
                    shutil.rmtree(self.desk.draft(self._serial, manifest.step), ignore_errors=True)
                    self._report_failure(result)
            finally:
                self.result = result
                self.board[Slot.SAVING] = 0 if background else 1
                self._done.set()
            if result and result.folder:
                try:
                    self._pruner.prune(manifest.step)
                except (OSError, ResumerError) as error:
                    self.journal.warn(f"old checkpoints could not be removed: {error}")

    def _write(self, part: Part, step: int, background: bool) -> dict[str, Any]:
        try:
            try:
                if background:
                    self._staging.finish()
                digest = replicas.late_digest(part, self._presumed) if self._presumed else None
            finally:
                self._copied.set()
            self.board[Slot.WRITING] = 1
            draft = self.desk.open_draft(self._serial, step)
            self._entries = part.write(draft, step, self.previous, background, self.board.beat)
        except Changed as tensor:
            return {"error": f"{tensor} was changed before the optimizer's next step", "changed": True}
        except Exception as error:
            return {"error": f"rank {self.world.rank} on {self.world.host}: {error}"}
        finally:
            self.board[Slot.WRITING] = 0
        return {"files": self._entries, "presumed": digest}

    def _commit(self, manifest: Manifest, began: float) -> Result:
        self._barrier.wait(self._serial, WRITE_SECONDS, "finish writing")
        receipts = self._barrier.receipts(self._serial)
        if failed := [receipt for receipt in receipts if "error" in receipt]:
            self.desk.require_current()
            return Result(
                manifest.step, error=failed[0]["error"], changed=all("changed" in each for each in failed)
            )
        if len({receipt["presumed"] for receipt in receipts}) > 1:
            error = "weights differ between ranks, or were changed before the optimizer's next step"
            return Result(manifest.step, error=error, changed=True)
        entries = [FileEntry(**entry) for receipt in receipts for entry in receipt["files"]]
        manifest = replace(manifest, files=entries, created=time.time())
        self.journal.metrics.sync()
        folder = self.desk.commit(self.desk.draft(self._serial, manifest.step), manifest)
        seconds = time.monotonic() - began
        with contextlib.suppress(OSError):
            self.desk.run.write_saved(
                Saved(manifest.step, time.time(), self.desk.attempt, seconds, manifest.size)
            )
        text = f"saved step {manifest.step} ({manifest.size / 1e6:.1f} MB in {seconds:.2f} s)"
        self.journal.tell(text, "saved", step=manifest.step, seconds=seconds, bytes=manifest.size)
        return Result(manifest.step, folder, seconds=seconds)

    def _report_failure(self, result: Result) -> None:
        if result.changed:
            self.journal.tell(
                f"step {result.step} was not saved: {result.error}. From now on it is copied at once."
            )
        elif not result.superseded:
            self.journal.warn(f"step {result.step} was not saved: {result.error}")
            self.journal.event("save_failed", step=result.step)
