"""Put a checkpoint's state back into the script's objects, and check that it fits them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from resumer.checkpoint import plan
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.encode import State
from resumer.errors import Refused
from resumer.rundir import findings
from resumer.rundir.findings import Found
from resumer.rundir.layout import RunDir
from resumer.training.checkpointer import garbage, replicas, select
from resumer.training.checkpointer.capture import (
    BUILT,
    DATA,
    GRADIENTS,
    IGNORED,
    LOOP,
    LOOPS,
    METRICS,
    NEXT_BATCH,
    RANDOM,
    SPIKES,
    STREAMS,
    WORKERS,
    TrainingState,
)
from resumer.training.checkpointer.loader import Loader
from resumer.training.checkpointer.objects import Objects
from resumer.training.position import LoopPosition
from resumer.training.state import adapters, variables
from resumer.training.state.changes import contents, scopes
from resumer.training.state.changes.baseline import name_of_slot
from resumer.training.state.changes.component import NUMBERS, SETUP
from resumer.training.state.changes.index import is_atom


class Restore:
    """The restore of one checkpoint on one rank. Its methods are collective."""

    def __init__(self, loader: Loader, state: TrainingState, run: RunDir, allow_changes: list[str]) -> None:
        self.loader, self.state, self.manifest = loader, state, loader.checkpoint.manifest
        self._run, self._allow_changes = run, allow_changes
        self._group, self._reporter, self._tracked = state.group, state.reporter, state.tracked
        self._imported = bool(self.manifest.started_with.get("imported"))

    def position(self) -> LoopPosition | None:
        """None for an import, which was saved in no loop."""
        first = self.own(LOOP)
        return LoopPosition.from_trees(self.manifest.step, first, self.own(LOOPS)) if first else None

    def own(self, name: str) -> Any:
        """One of resumer's own records, or None."""
        return self.loader.small(name) if name in self.loader.index.trees else None

    @functools.cached_property
    def objects(self) -> Objects:
        """Do not use it before the loop is entered."""
        return Objects(
            self.loader, self.state, at_end=self.own(DATA) is None, is_set_up_anew=self._is_set_up_anew()
        )

    def put_numbers(self) -> bool:
        """Undo what loading a checkpoint of the script's own did to its set-up. Returns whether it did anything."""
        if self._is_set_up_anew() or not (names := self.state.changes.put_numbers(self.own(NUMBERS) or ())):
            return False
        self._reporter.tell(f"{', '.join(names)}: set back to what the run began with, ahead of the restore")
        return True

    def _is_set_up_anew(self) -> bool:
        """Whether the script has a reason to build other things than before."""
        return (
            self._has_new_inputs() or self.manifest.processes != self._group.size or not self.manifest.attempt
        )

    def _has_new_inputs(self) -> bool:
        return self._reporter.progress.changes != findings.texts(self.manifest.findings, Found.CHANGED)

    def complete(
        self, position_data: Callable[[], None] = lambda: None
    ) -> tuple[State, replicas.Fingerprints | None]:
        """Returns the live state of the named objects, and its fingerprints if they are known."""
        stages = self.state.changes.stages
        before = {id(stage): dict(contents.attributes(stage)) for stage, _ in stages()}
        self._group.together(position_data)  # A stop during any rank's replay ends it for all.
        self._group.together(self.load_streams)
        # An iterator that is under way may hold these too, so they must stay the objects that they are.
        in_use = [
            (stage, name, value)
            for stage, saves_itself in stages()
            for name, value in contents.attributes(stage).items()
            if value is not before.get(id(stage), {}).get(name, value if id(stage) not in before else None)
            and (saves_itself or not is_atom(value))
        ]
        live, fingerprints = self.objects.put(None)
        for each in in_use:
            contents.set_attribute(*each)
        self._group.together(self.require_same_names)
        self.load_ours(live)
        self._compare()
        return live, fingerprints

    def load_streams(self) -> None:
        saved, streams = self.own(STREAMS) or [], self.state.streams.living()
        if len(saved) != len(streams):
            self._reporter.unrestored(
                f"the script had {len(saved)} streams at step {self.manifest.step}, and has {len(streams)} now. "
                "Make every run.stream before the loop."
            )
        for stream, position in zip(streams, saved, strict=False):
            stream.restore(position, self.require_same_data)

    @garbage.paused()
    def load_ours(self, live: State) -> None:
        """Gradients, random generators and logical ranks."""
        loader, state = self.loader, self.state
        if GRADIENTS in loader.index.trees:
            state.gradients.set(loader.load(GRADIENTS, live))
        if RANDOM not in loader.index.trees or (loader.resized and self._group.rank != loader.home):
            state.give_own_stream(self.manifest.step)
        else:
            for name in self._tracked.of_process.set(loader.small(RANDOM)):
                self._reporter.unrestored(
                    f"the checkpoint of step {self.manifest.step} lacks the random generator of {name}, which the "
                    "script uses. Set gpus_per_node in the job, and use run.device."
                )
        if workers := self.own(WORKERS):
            state.workers.lost = set(workers["history"]) - state.workers.with_history
            state.workers.with_history.update(workers["history"])
            state.worker_draws.set(workers["drawn"])
        if state.logical:
            state.logical.restore(loader, strict="tracked" not in self._allow_changes)

    def settle_hyperparameters(self) -> None:
        """Call last. A checkpoint of format 1 does not say how things were built, so it takes changed inputs too."""
        saved, reporter, step = self.own(BUILT), self._reporter, self.manifest.step
        allowed = "hyperparameters" in self._allow_changes
        origin = self._group.on_first(self._run.identity).forked_from
        # A fork takes the values that are new in it, and not those that its parent has ignored.
        ignored = {} if allowed else self.own(IGNORED) or {}
        apply = allowed or (origin is not None and origin.changed)
        if saved is None and (self._imported or not self._has_new_inputs()):
            return
        for change, applied in self.state.hyperparameters.settle(saved, ignored, apply=apply).items():
            if applied:
                reporter.changed(f"{change}. The script's value holds from step {step} on.")
            elif reporter.first:
                reporter.warn(
                    f"{change}. The checkpoint's value wins, unless allow_changes has hyperparameters."
                )

    def load_metrics(self) -> None:
        if self._group.rank == 0 and (metrics := self.own(METRICS)):
            self._reporter.metrics.set(metrics)
            self.state.spikes.set(self.own(SPIKES))
        self._reporter.live = True

    # Checks

    def _compare(self) -> None:
        """What the loop has not changed is not restored, so the set-up has to have built it as before."""
        step, found = self.manifest.step, self._reporter.found
        if OBJECTS not in self.loader.index.trees and not self._imported:
            found(
                Found.UNCHECKED,
                f"the checkpoint of step {step} holds only the objects that the script tracked.",
            )
        elif self.manifest.elastic and self.manifest.processes != self._group.size:
            for name in self._differing_by_process():
                text = f"{name} differed between the processes at step {step}, and their number has changed. "
                found(
                    Found.UNRESTORED,
                    text + "Use run.track_per_rank, or run.ignore if it is only logged.",
                    name,
                )
        elif not self._is_set_up_anew() and (then := self.own(SETUP)) is not None:
            now = self.state.changes.setup.digests(self.objects.overwritten)
            differing = (name for name in then.keys() & now.keys() if then[name] != now[name])
            for name in sorted(
                name for name in differing if not scopes.covers(self._tracked.variables.names, name)
            ):
                text = f"{name} is set up otherwise than before step {step}. "
                found(
                    Found.UNRESTORED,
                    text + "Make it the same in every attempt, for example with a seed.",
                    name,
                )

    def _differing_by_process(self) -> list[str]:
        checkpoint, group = self.loader.checkpoint, self._group
        with self.loader.reading():
            ranks = (0, *plan.hosted(group.rank, group.size, self.manifest.world_size))
            tables = [checkpoint.own(rank).trees.get(OBJECTS, {"entries": []}) for rank in ranks]
        first, *mine = (
            {(name_of_slot(e["path"], e["slot"]), e["digest"]) for e in t["entries"]} for t in tables
        )
        return sorted({name for each in mine for name, _ in each ^ first})

    def require_same_names(self) -> None:
        """A name that resumer gave may be new: the checkpoint has that object in its table, or not at all."""
        saved = {name for name in self.loader.index.trees if not name.startswith(".")}
        now = set(self.state.changes.named())
        optional = {variables.NAME} if OBJECTS in self.loader.index.trees else set()
        unused, fresh = saved - now - optional, now - saved - self._tracked.automatic - {variables.NAME}
        if not unused and not fresh and (saved or not self._imported):
            return
        # An import brings what it can, but one that matches nothing would be a silent start from zero.
        models = self._tracked.targets(adapters.Model).keys()
        if "tracked" not in self._allow_changes and not (self._imported and saved & models):
            raise Refused(
                f"the checkpoint holds {', '.join(sorted(saved))}, but the script tracks "
                f"{', '.join(sorted(now)) or 'nothing'}.\n"
                "Give the same names with run.track, accept it with `allow_changes: [tracked]`, or pass --fresh."
            )
        lacking, left = (", ".join(sorted(names)) or "nothing" for names in (now - saved, unused))
        self._reporter.warn(f"tracked, but not in the checkpoint: {lacking}. In it, but not tracked: {left}.")

    def require_same_data(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        for what in sorted(then.keys() & now.keys()):
            if then[what] != now[what]:
                if what not in self._allow_changes:
                    raise select.refuse_change(what, then[what], now[what], self._run)
                self._reporter.inexact(
                    f"its {select.changed(what, then[what], now[what])} at step {self.manifest.step}."
                )

    def next_batch(self, signature: Mapping[str, Any]) -> int | None:
        """The fingerprint of the batch that was in hand at the save, if this rank must get that batch again."""
        data = self.own(DATA)
        comparable = data and data["signature"] == signature and self.manifest.processes == self._group.size
        expected: int | None = self.own(NEXT_BATCH) if comparable else None
        return expected
