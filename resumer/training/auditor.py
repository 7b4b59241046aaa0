"""The audit on one rank: describe the script's state at each save, compare after a restore, and warn early."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from resumer.checkpoint.format.manifest import Manifest
from resumer.device import cuda
from resumer.exactness import audit, describe, frames
from resumer.exactness.audit import Finding
from resumer.exactness.describe import Description, Known
from resumer.exactness.digests import Digests
from resumer.exactness.inputs import Inputs
from resumer.exactness.scope import Scope
from resumer.patches import opened_files
from resumer.rundir.records import Identity
from resumer.training.checkpointer.capture import TrainingState
from resumer.training.data import base
from resumer.training.position import LoopPosition
from resumer.training.state import adapters, optimizers, untracked

SECOND_LOOK_SECONDS = 30.0
STRAY_STEPS = 3
"""So many optimizer steps in a row outside any iteration are training that resumer does not see."""


class Auditor:
    """Called on the training thread. A fault of its own is reported, and never stops training."""

    def __init__(self, state: TrainingState, inputs: Inputs, identity: Identity, run_dir: str) -> None:
        self.state, self.reporter, self.inputs = state, state.reporter, inputs
        self.ignored: set[str] = set()
        self.more: dict[str, object] = {}
        """From a framework's adapter: objects to describe even if no variable leads to them."""
        self.restored_too: Callable[[], list[Any]] = list
        """From a framework's adapter: objects that it restores."""
        self.advice: str | None = None
        """From a framework's adapter: how to have an attribute restored."""
        self._salt, self._run_dir, self._names = identity.id, run_dir, (identity.id, identity.name)
        if self.reporter.first:
            inputs.note_modules()
        self._first: dict[int, int] | None = None
        self._baseline: tuple[dict[int, int], int, float] | None = None
        self._places: set[object] = set()
        self._warned: set[str] = set()
        self._looks_left = 2
        self._stray_steps: Counter[int] = Counter()

    def ignore(self, names: tuple[str, ...]) -> None:
        """What an earlier attempt found under these names is taken back too."""
        self.ignored.update(names)
        progress = self.reporter.progress
        progress.unrestored = [
            each for each in progress.unrestored if not audit.is_ignored(each.partition(" ")[0], names)
        ]

    # Saving and restoring

    def describe(
        self, loader: object, *, at_end: bool, only: Mapping[int, int] | None = None
    ) -> Description | None:
        """None if it could not look."""
        with self._looking():
            found = describe.describe(
                self._known(loader), Digests(self._salt, self._run_dir, self._names), at_end=at_end, only=only
            )
            if not found.complete:
                self.reporter.warn(
                    f"the script's variables lead to more than {describe.MAX_NAMES} values. A resume checks only "
                    "those nearest to the variables."
                )
            return found
        return None

    def record(self, description: Description | None) -> dict[str, Any]:
        """Collective. This rank's part of the manifest's `audit`."""
        group, mine = self.state.group, audit.digests_of(description) if description else {}
        first = group.broadcast(mine)
        if description is None:
            return {"failed": True}
        if group.rank:
            differing = {key: digest for key, digest in mine.items() if first.get(key) != digest}
            return {str(group.rank): audit.pack(differing)} if differing else {}
        moved = {key: 0 for key, digest in mine.items() if (self._first or {}).get(key) != digest}
        packed = {"0": audit.pack(mine), "moved": audit.pack(moved)}
        return {**packed, "version": audit.VERSION, "salt": self._salt, "inputs": self.inputs.get()}

    def compare(self, manifest: Manifest, loader: object, *, at_end: bool) -> None:
        """After a restore, at the boundary of the save. A checkpoint of format 1 has nothing to compare with."""
        record, group, step = manifest.audit, self.state.group, manifest.step
        if record.get("failed"):
            self.reporter.unrestored(
                f"the script's variables could not be looked at when step {step} was saved."
            )
        resized = manifest.processes != group.size
        if record.get("version") != audit.VERSION or (resized and group.rank):
            return
        with self._looking(resuming=True):
            then = audit.unpack(record["0"]) | audit.unpack(record.get(str(group.rank), ""))
            moved = audit.unpack(record["moved"])
            now = describe.describe(
                self._known(loader),
                Digests(record["salt"], self._run_dir, self._names),
                at_end=at_end,
                only=then,
            )
            # After a resize, what the set-up derives from the world size differs with good reason.
            entries = {
                key: each for key, each in audit.differing(then, now).items() if key in moved or not resized
            }
            fixed = {key for key, each in entries.items() if key not in moved and each.kind == "value"}
            if self.reporter.progress.changes != manifest.changes:  # Other inputs give another set-up.
                entries = {key: each for key, each in entries.items() if key not in fixed}
            found = audit.findings(entries, self.ignored, fixed, self.advice)
            for each in found + self._untracked(but=found):
                if not any(known.startswith(f"{each.name} (") for known in self.reporter.progress.unrestored):
                    self.reporter.unrestored(each.sentence(f"was not restored at step {step}"))

    def compare_inputs(self, manifest: Manifest) -> None:
        """Collective."""
        for change in self.state.group.on_first(
            lambda: self.inputs.changes(manifest.audit.get("inputs", {}))
        ):
            self.reporter.changed(f"{change} at step {manifest.step}.")

    # Early warnings

    def loop_entered(self) -> None:
        opened_files.watching = False
        if not self.state.tracked.all:
            self.reporter.warn(
                "nothing is tracked, so a resume would lose the model. Call run.track before the loop."
            )
        if cuda.in_use() and not torch.are_deterministic_algorithms_enabled() and self.reporter.first:
            self.reporter.warn(
                "some GPU kernels are not deterministic. For exact resumes, pass deterministic=True."
            )
        with self._looking():
            for name, kind in untracked.stateful(self.state.tracked).items():
                if not audit.is_ignored(name, self.ignored):
                    self._warned.add(name)
                    self.reporter.warn(
                        f"{name} ({kind}) is not tracked, so a resume would reset it. Add run.track({name}={name})."
                    )

    def at_boundary(self, position: LoopPosition, loader: object) -> None:
        """On rank 0, in the first iterations: warn of what a resume would name."""
        self._stray_steps.clear()
        if not self.reporter.first:
            return
        if not position.iteration or self._first is None:
            self._look_at_loop(loader)
        elif (
            position.iteration == 1
            and self._looks_left
            and not (self._baseline and self._baseline[1] == position.passes)
        ):
            self._looks_left -= self._baseline is not None  # A pass was too short for a second look.
            if found := self.describe(loader, at_end=False):
                self._baseline = audit.digests_of(found), position.passes, time.monotonic()
        elif self._looks_left and self._baseline and self._baseline[1] == position.passes:
            then, _, since = self._baseline
            if (
                position.iteration == 3 and self._looks_left == 2
            ) or time.monotonic() - since > SECOND_LOOK_SECONDS:
                self._looks_left -= 1
                self._look_for_changes(then, loader)

    def stray_step(self, optimizer: Any) -> None:
        """An optimizer has stepped outside any iteration."""
        self._stray_steps[id(optimizer)] += 1
        tracked = (
            self.state.tracked.targets(adapters.Optimizer)
            if self._stray_steps[id(optimizer)] == STRAY_STEPS
            else {}
        )
        if any(optimizer is each for each in tracked.values()):
            place = next(
                (frames.where(each.f_code.co_filename, each.f_lineno) for each in frames.script_frames()), ""
            )
            self.reporter.warn(
                f"an optimizer steps again and again at {place}, in a loop that is not resumer's, so the run can "
                "neither save nor stop there. Iterate the loader as `for batch in run.batches(loader)`."
            )

    def _look_at_loop(self, loader: object) -> None:
        place = tuple((frame.f_code, frame.f_lasti) for frame in frames.script_frames())
        if place in self._places:
            return
        self._places.add(place)
        now = self.describe(loader, at_end=False)
        self._first = audit.digests_of(now) if self._first is None and now else self._first or {}
        with self._looking():
            entries = now.entries.items() if now else ()
            iterators = {key: each for key, each in entries if each.kind == "iterator" and not each.covered}
            for found in audit.findings(iterators, self.ignored):
                self._warn(found, "is an iterator, whose position a resume would lose")
            known = self._known(loader)
            for scope in map(Scope, frames.script_frames()):
                for name, line in scope.carried().items():
                    value, code = scope.value(name), scope.code if name in scope.own else None
                    if (code, name) in known.variables or (
                        id(value) in known.covered and not isinstance(value, _PLAIN)
                    ):
                        continue
                    kind = (
                        "iterator"
                        if hasattr(type(value), "__next__")
                        else "stateful"
                        if hasattr(type(value), "state_dict")
                        else "value"
                    )
                    fix = audit.fix_for(name, kind, code and code.co_name)
                    where = frames.where(scope.code.co_filename, line or scope.line)
                    self._warn(
                        Finding(name, where, fix),
                        "is carried from one iteration to the next, and is not tracked",
                    )
            self._look_at_schedulers()

    def _look_at_schedulers(self) -> None:
        for part in self.state.tracked.parts():
            if (
                isinstance(part, adapters.Scheduler)
                and self.state.lineage.changes(part)
                and optimizers.holds_code(part.get())
            ):
                self.reporter.warn(
                    f"{part.name} was replaced by one that a resume cannot rebuild. {optimizers.REBUILD}"
                )

    def _look_for_changes(self, then: dict[int, int], loader: object) -> None:
        if now := self.describe(loader, at_end=False):
            with self._looking():
                changed = {key: each for key, each in audit.differing(then, now).items() if not each.covered}
                for found in audit.findings(changed, self.ignored, advice=self.advice):
                    self._warn(found, "changes during training, and is not tracked")

    def _warn(self, found: Finding, what: str) -> None:
        if not audit.is_ignored(found.name, self.ignored | self._warned):
            self._warned.add(found.name)
            self.reporter.warn(found.sentence(what))

    def _untracked(self, but: list[Finding]) -> list[Finding]:
        """Optimizers, schedulers and scalers keep their state in private attributes, which are not described."""
        known = self.ignored | {each.name.partition(".")[0] for each in but}
        live = {name for scope in map(Scope, frames.script_frames()) for name in scope.live(at_end=False)}
        return [
            Finding(name, kind, audit.fix_for(name, "stateful", None))
            for name, kind in untracked.stateful(self.state.tracked).items()
            if name in live and not audit.is_ignored(name, known)
        ]

    def _known(self, loader: object) -> Known:
        tracked = self.state.tracked
        loaders = {"loader": getattr(loader, "base_dataloader", loader)} if loader is not None else {}
        loaders |= {f"stream {n + 1}": stream.loader for n, stream in enumerate(self.state.streams.living())}
        modules = [module for model in tracked.targets(adapters.Model).values() for module in model.modules()]
        weights = (
            each
            for module in modules
            for group in (module._parameters, module._buffers)
            for each in group.values()
        )
        whole = [
            part.target
            for part in tracked.parts()
            if not isinstance(part, adapters.Model) and part is not tracked.variables
        ]
        whole += [module for module in modules if "get_extra_state" in vars(type(module))]
        data = [
            each
            for one in loaders.values()
            for each in (one, getattr(one, "dataset", None), *base.samplers_of(one))
        ]
        covered = untracked.reachable([*whole, *self.restored_too()]) | set(map(id, [*weights, *data]))
        variables, attributes = set(tracked.variables.tracked()), set(tracked.variables.attributes())
        return Known(covered, set(map(id, modules)), variables, attributes, loaders | self.more)

    @contextlib.contextmanager
    def _looking(self, *, resuming: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # It looks at arbitrary objects, which other threads may be changing.
            text = f"the script's variables could not be checked ({type(error).__name__}: {error}). Training goes on."
            (self.reporter.unrestored if resuming else self.reporter.warn)(text)


_PLAIN = (type(None), bool, int, float, str, bytes, tuple)
