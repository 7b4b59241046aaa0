"""One rank's part in an attempt: what it restores, what it saves, and what it does at each boundary."""

from __future__ import annotations

import atexit
import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.encode import State
from resumer.checkpoint.interop.load import LAYOUT
from resumer.errors import Refused, ResumerError
from resumer.ipc.status_page import STOPPED_STATUS, RankStatus, Slot
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings
from resumer.training.bare import BareAttempt
from resumer.training.checkpointer import garbage, policy, replicas
from resumer.training.checkpointer.policy import SavePolicy
from resumer.training.checkpointer.restore import Restorer
from resumer.training.checkpointer.save import Capture, Result, Saver
from resumer.training.coordination.group import Group
from resumer.training.coordination.vote import SaveRequest, Vote
from resumer.training.extensions import is_a
from resumer.training.patches.ddp import Wrappers
from resumer.training.patches.stop_signals import StopFlag
from resumer.training.reporter import Reporter
from resumer.training.state import adapters, randomness
from resumer.training.state.gradients import Gradients
from resumer.training.state.registry import Registry

if TYPE_CHECKING:
    from resumer.training.reduction.logical_ranks import LogicalRanks

MAX_FAILED_SAVES = 5
STOP_PATIENCE, SAVE_PATIENCE = 5.0, 120.0
"""How long to wait for the end of a gradient accumulation. After that the gradients are stored too."""

# resumer's own state in a checkpoint. No tracked name starts with a dot.
LOOP, DATA, RANDOM, GRADIENTS, METRICS = ".loop", ".data", ".random", ".gradients", ".metrics"


@dataclass(frozen=True)
class Parts:
    run: RunDir
    group: Group
    settings: Settings
    page: RankStatus
    reporter: Reporter
    saver: Saver
    wrappers: Wrappers
    bare: BareAttempt | None


class Session:
    def __init__(self, parts: Parts, restorer: Restorer | None) -> None:
        self.run, self.group, self.settings, self.page = parts.run, parts.group, parts.settings, parts.page
        self.reporter, self.saver, self.wrappers, self.bare = (
            parts.reporter,
            parts.saver,
            parts.wrappers,
            parts.bare,
        )
        self.restorer = restorer
        """None once there is nothing more to restore."""
        self.step = self.page[Slot.STEP] = restorer.checkpoint.manifest.step if restorer else 0
        self.tracked = Registry(self.group.device)
        self.gradients = Gradients(self.tracked, self.wrappers)
        self.agreement = Vote(self.group)
        self.cadence = SavePolicy(self.settings, self.step, time.monotonic())
        self.logical: LogicalRanks | None = None
        self.asked = SaveRequest.NONE
        self.unsaved = False
        """Whether anything has happened since the last save or the restore."""
        self.stop = StopFlag(self.page, self.reporter.warn)
        self._restored: dict[str, int] | None = None
        self._wished_at: float | None = None
        self._failures = 0
        self._blocked = 0.0
        self._measured: Result | None = None
        self._grace_checked = False
        self._pid = os.getpid()
        self.reporter.live = restorer is None
        atexit.register(self._at_exit)

    # Restoring

    @garbage.paused()
    def restore(self, *, last: bool) -> None:
        """Collective. Called on entering the loop, and again at the saved turn.

        In between, the code at the start of the epoch runs for a second time. The second call undoes
        whatever it did to tracked state, and reads only the objects that it changed.
        """
        restorer, tracked = self.restorer, self.tracked
        assert restorer is not None
        chosen = tracked.common if self.logical else tracked.all
        live = tracked.capture(chosen.values())
        fingerprints, names = None, set(chosen)
        if self._restored is not None:
            now = replicas.digests(live, fingerprints := tensors.fingerprint_all(live.tensors))
            keys = {key for key, _ in now.items() ^ self._restored.items()}
            changed = {key.removeprefix("tree ").partition("/")[0] for key in keys}
            names = set().union(*self.group.gather_any(changed or None))
        if self.group.maximum([bool(names)])[0]:
            unchanged = self._restored is not None
            values = self.group.together(lambda: restorer.load(live, names.__contains__, only=unchanged))
            self.group.together(lambda: self._load(values, chosen))
            live = tracked.capture(chosen.values())
            fingerprints = None if last else tensors.fingerprint_all(live.tensors)
        self._restored = None if last else replicas.digests(live, fingerprints or {})
        if last:
            self.group.together(self._require_same_names)
            self.saver.note_frozen(live, fingerprints)
            self._restore_ours(restorer, live)
            self.restorer = self._restored = None
            self.reporter.live = True

    def _load(self, values: Mapping[str, Any], chosen: Mapping[str, adapters.Adapter]) -> None:
        first = (adapters.Model, adapters.Optimizer)
        for name in sorted(
            values.keys() & chosen.keys(), key=lambda n: (not isinstance(chosen[n], first), n)
        ):
            adapter, value = chosen[name], values[name]
            if self._imported and isinstance(adapter, adapters.Optimizer):
                value = adapters.by_number(name, value, self.tracked.layout()["optimizers"][name])
            if self.restorer and self.restorer.resized and is_a(adapter.target, "ZeroRedundancyOptimizer"):
                raise Refused(
                    f"{name} is split by rank, and cannot be resized. Go back to the old world size."
                )
            adapter.set(value)

    @property
    def _imported(self) -> bool:
        return bool(self.restorer and self.restorer.checkpoint.manifest.started_with.get("imported"))

    def _require_same_names(self) -> None:
        assert self.restorer is not None
        saved = {name for name in self.restorer.index.trees if not name.startswith(".")}
        now = set(self.tracked.common if self.logical else self.tracked.all)
        if saved == now:
            return
        # An import brings what it can, but one that matches nothing would be a silent start from zero.
        models = self.tracked.targets(adapters.Model).keys()
        if "tracked" in self.settings.allow_changes or (self._imported and saved & models):
            unused, fresh = (", ".join(sorted(names)) or "nothing" for names in (saved - now, now - saved))
            self.reporter.warn(
                f"tracked, but not in the checkpoint: {fresh}. In it, but not tracked: {unused}."
            )
        else:
            raise Refused(
                f"the checkpoint holds {', '.join(sorted(saved))}, but the script tracks "
                f"{', '.join(sorted(now)) or 'nothing'}.\n"
                "Track the same names before the loop, accept it with `allow_changes: [tracked]`, or pass --fresh."
            )

    def _restore_ours(self, restorer: Restorer, live: State) -> None:
        trees = restorer.index.trees
        if GRADIENTS in trees:
            self.gradients.set(restorer.load(live, GRADIENTS.__eq__, only=True)[GRADIENTS])
        if self.group.rank == 0 and METRICS in trees:
            self.reporter.metrics.set(restorer.small(METRICS))
        if RANDOM not in trees or (restorer.resized and self.group.rank != restorer.home):
            self.give_own_stream()
        else:
            randomness.set_states(self.tracked.process_generators, restorer.small(RANDOM))
        if self.logical:
            self.logical.restore(restorer)

    def give_own_stream(self) -> None:
        """With logical ranks, the stream outside the shares is the same in every process."""
        seed = randomness.derive(torch.initial_seed(), None if self.logical else self.group.rank, self.step)
        randomness.seed_each(self.tracked.process_generators, seed)

    # Saving

    @garbage.paused()
    def capture(self, place: object, data: object) -> Capture:
        began, tracked = time.monotonic(), self.tracked
        self.reporter.flush(self.step, wait=True)
        common = tracked.capture(tracked.common.values())
        common.forget_ties()
        common.add(LOOP, place)
        common.add(LAYOUT, tracked.layout())
        common.add(GRADIENTS, self.gradients.get())
        own = (
            self.logical.capture()
            if self.logical
            else {self.group.rank: tracked.capture(tracked.per_rank.values())}
        )
        everyones = common if self.logical else own[self.group.rank]
        everyones.add(RANDOM, randomness.states(tracked.process_generators))
        everyones.add(DATA, data)
        if 0 in own:
            own[0].add(METRICS, self.reporter.metrics.get())
        self.reporter.progress.blocked_seconds += time.monotonic() - began
        return Capture(self.step, common, own)

    @garbage.paused()
    def save(self, snapshot: Capture, *, background: bool) -> Result | None:
        """Collective. The result, unless the save goes on in the background."""
        began = time.monotonic()
        self.settle()
        self.saver.late_copies &= bool(self.tracked.targets(adapters.Optimizer))
        self.saver.begin(snapshot, background=background)
        if self.logical:
            self.logical.check_replicated(self.saver.differing)
        result = None if background else self.saver.settle()
        now = time.monotonic()
        self._blocked, self.unsaved = now - began, False
        self.reporter.progress.blocked_seconds += self._blocked
        self.reporter.event("blocked", step=self.step, seconds=self._blocked)
        self.cadence.saving(self.step, now)
        return result

    def settle(self) -> None:
        self._count(self.saver.settle())

    def _count(self, result: Result | None) -> None:
        if result and not result.changed:
            self._failures = 0 if result.folder else self._failures + 1
            if self._failures >= MAX_FAILED_SAVES:
                raise ResumerError(
                    f"{self._failures} saves in a row have failed, the last with: {result.error}"
                )

    def save_for_sure(self, snapshot: Capture) -> None:
        result = self.save(snapshot, background=False)
        if result and not result.folder:
            raise ResumerError(f"step {result.step} could not be saved: {result.error}")
        self._failures = 0

    # Boundaries

    def wishes(self) -> tuple[SaveRequest, bool]:
        """What this rank wants, and whether a save could happen at this very boundary."""
        self.stop.rearm()
        self.agreement.collect()
        wish = self.asked | (SaveRequest.STOP if self.stop.raised else SaveRequest.NONE)
        if self.cadence.due_by_step(self.step):
            wish |= SaveRequest.SAVE | (
                SaveRequest.NOW if self.cadence.must_hit(self.step) else SaveRequest.NONE
            )
        ready = bool(wish or self.agreement.pending) and not self.agreement.uneven
        if self.group.rank == 0 and not self.saver.busy:
            last = self.saver.result
            if self.cadence.due_by_clock(time.monotonic()) or (last and last.changed):
                wish |= SaveRequest.SAVE
        if self.reporter.due():
            self._now_and_then()
        return wish, ready

    def bad_moment(self, wish: SaveRequest) -> bool:
        now = time.monotonic()
        self._wished_at = self._wished_at or now
        patience = STOP_PATIENCE if (wish | self.agreement.pending) & SaveRequest.STOP else SAVE_PATIENCE
        return now - self._wished_at < patience and self.gradients.accumulating()

    def act(self, agreed: SaveRequest, snapshot: Capture) -> None:
        self.asked, self._wished_at = SaveRequest.NONE, None
        if agreed & SaveRequest.STOP:
            if self.unsaved or agreed & SaveRequest.NOW:
                self.save(snapshot, background=False)  # If it fails, the checkpoint before it serves.
            self.reporter.tell(f"stopped at step {self.step}", "stopped", step=self.step)
            if self.bare:
                self.bare.stopped = True
            raise SystemExit(STOPPED_STATUS)
        if agreed & SaveRequest.WAIT:
            self.save_for_sure(snapshot)
        else:
            self._count(self.save(snapshot, background=self.settings.background))

    def _now_and_then(self) -> None:
        """On rank 0, about once a second."""
        self.reporter.flush(self.step)
        with contextlib.suppress(OSError):
            if self.bare and self.bare.requested():
                self.page[Slot.STOP] = 1
        result, pace = self.saver.result, self.reporter.progress.step_seconds
        fresh = result is not None and result.folder is not None and result is not self._measured
        if result and fresh:
            self._measured = result
            self.cadence.measured(self._blocked, result.seconds, time.monotonic())
        settled_in = pace and self.step - self.reporter.progress.start_step >= 3
        if pace and settled_in and self.settings.grace and (fresh or not self._grace_checked):
            self._grace_checked = True
            seconds = self._measured.seconds if self._measured else self._guess_save_seconds()
            warning = policy.grace_warning(self.settings, pace, seconds, self._measured is not None)
            if warning and not any("to stop. It would" in each for each in self.reporter.progress.warnings):
                self.reporter.warn(warning)

    def _guess_save_seconds(self) -> float:
        if saved := self.run.saved():
            return saved.seconds
        weights = sum(parameter.nbytes for parameter in self.tracked.parameters().values())
        return 3 * weights / self.group.nodes / policy.ASSUMED_BYTES_PER_SECOND  # with two moments

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and self.run.path.exists():
            self.reporter.flush(self.step, wait=True)
            if self.group.rank == 0:
                self.saver.workspace.leave()
