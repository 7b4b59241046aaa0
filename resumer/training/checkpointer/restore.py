"""Put a checkpoint's state back into the script's objects, and check that it fits them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.encode import State
from resumer.errors import Refused
from resumer.rundir.layout import RunDir
from resumer.training.checkpointer import garbage, replicas, select
from resumer.training.checkpointer.capture import (
    BUILT,
    DATA,
    GRADIENTS,
    IGNORED,
    LINEAGE,
    LOOP,
    LOOPS,
    METRICS,
    NEXT_BATCH,
    RANDOM,
    STREAMS,
    WORKERS,
    TrainingState,
)
from resumer.training.checkpointer.loader import Loader
from resumer.training.extensions import is_a
from resumer.training.position import LoopPosition
from resumer.training.state import adapters
from resumer.training.state.base import Guide


class Restore:
    """The restore of one checkpoint on one rank. Its methods are collective.

    `load_tracked` is called on entering the loop, and again before and after the data is brought to the saved
    iteration. In between, the code at the start of the epoch runs for a second time, and so may a sampler's. The
    later calls undo whatever that did to tracked state, and read only the objects that it changed.
    """

    def __init__(self, loader: Loader, state: TrainingState, run: RunDir, allow_changes: list[str]) -> None:
        self.loader, self.state, self.manifest = loader, state, loader.checkpoint.manifest
        self._run, self._allow_changes = run, allow_changes
        self._group, self._reporter, self._tracked = state.group, state.reporter, state.tracked
        self._loaded: dict[str, int] | None = None
        self._incomplete: set[str] = set()
        self._imported = bool(self.manifest.started_with.get("imported"))

    def position(self) -> LoopPosition | None:
        """None for an import, which was saved in no loop."""
        first = self.own(LOOP)
        return LoopPosition.from_trees(self.manifest.step, first, self.own(LOOPS)) if first else None

    def own(self, name: str) -> Any:
        """One of resumer's own records, or None."""
        return self.loader.small(name) if name in self.loader.index.trees else None

    @garbage.paused()
    def load_tracked(self, moment: str, *, last: bool) -> tuple[State, replicas.Fingerprints | None]:
        """`moment` is "loop" or "pass". Returns the live state, and its fingerprints if they are known."""
        tracked, group, chosen = self._tracked, self._group, self._chosen()
        guide = self.state.lineage.guide(self.own(LINEAGE), moment, last=last)
        for part in tracked.parts() if guide.changed is not None else ():
            part.restructure(guide)
        live = tracked.capture(chosen.values())
        fingerprints, names = None, set(chosen)
        if self._loaded is not None:
            now = replicas.digests(live, fingerprints := tensors.fingerprint_all(live.tensors))
            keys = {key for key, _ in now.items() ^ self._loaded.items()} | self._incomplete
            changed = {key.removeprefix("tree ").partition("/")[0] for key in keys}
            names = set().union(*group.gather_any(changed or None))
        if group.maximum([bool(names)])[0]:
            again = self._loaded is not None
            held = (path for each in chosen.values() for path, _ in each.holdings())
            live.writable -= {path for path in held if guide.was_replaced(path)}
            values = group.together(lambda: self.loader.load(live, names.__contains__, only=again))
            group.together(lambda: self._set(values, chosen, guide))
            live = tracked.capture(chosen.values())
            fingerprints = None if last else self.loader.fingerprints(live)
        self._loaded = None if last else replicas.digests(live, fingerprints or {})
        self._incomplete = guide.incomplete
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
        """Gradients, random generators and logical ranks. Call after the last `load_tracked`."""
        loader, state = self.loader, self.state
        if GRADIENTS in loader.index.trees:
            state.gradients.set(loader.load(live, GRADIENTS.__eq__, only=True)[GRADIENTS])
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
        if saved is None and (self._imported or reporter.progress.changes == self.manifest.changes):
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
        self._reporter.live = True

    def _chosen(self) -> dict[str, adapters.Adapter]:
        return self._tracked.common if self.state.logical else self._tracked.all

    def _set(self, values: Mapping[str, Any], chosen: Mapping[str, adapters.Adapter], guide: Guide) -> None:
        first = (adapters.Model, adapters.Optimizer)
        for name in sorted(
            values.keys() & chosen.keys(), key=lambda n: (not isinstance(chosen[n], first), n)
        ):
            adapter, value = chosen[name], values[name]
            if self._imported and isinstance(adapter, adapters.Optimizer):
                value = adapters.by_number(name, value, self._tracked.layout()["optimizers"][name])
            if self.loader.resized and is_a(adapter.target, "ZeroRedundancyOptimizer"):
                raise Refused(
                    f"{name} is split by rank, and cannot be resized. Go back to the old world size."
                )
            adapter.restore(value, guide)

    # Checks

    def require_same_names(self) -> None:
        saved, now = (
            {name for name in self.loader.index.trees if not name.startswith(".")},
            set(self._chosen()),
        )
        if saved == now:
            return
        # An import brings what it can, but one that matches nothing would be a silent start from zero.
        models = self._tracked.targets(adapters.Model).keys()
        if "tracked" not in self._allow_changes and not (self._imported and saved & models):
            raise Refused(
                f"the checkpoint holds {', '.join(sorted(saved))}, but the script tracks "
                f"{', '.join(sorted(now)) or 'nothing'}.\n"
                "Track the same names before the loop, accept it with `allow_changes: [tracked]`, or pass --fresh."
            )
        unused, fresh = (", ".join(sorted(names)) or "nothing" for names in (saved - now, now - saved))
        self._reporter.warn(f"tracked, but not in the checkpoint: {fresh}. In it, but not tracked: {unused}.")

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
