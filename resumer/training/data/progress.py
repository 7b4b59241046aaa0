"""A rank's place in its data: the pass that is under way, the streams, and the loaders' workers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from resumer.checkpoint.format.encode import State
from resumer.patches.worker_seeds import Draws
from resumer.snapshot import contents
from resumer.snapshot.graph import is_atom
from resumer.training.base.component import Capture
from resumer.training.base.position import LoopPosition
from resumer.training.base.saved import DATA, SavedState, changed, refuse_change
from resumer.training.coordination.group import Group
from resumer.training.data import base, reach, stages
from resumer.training.data.base import END, Context, Source, Workers
from resumer.training.data.choose import fingerprint, source_for
from resumer.training.data.logical_ranks import LogicalRanks
from resumer.training.data.stream import Streams
from resumer.training.records.reporter import Reporter
from resumer.training.state.process_random import ProcessRandom

STREAMS = ".streams"
WORKERS = ".workers"
NEXT_BATCH = ".next_batch"


class Data:
    """Begins each pass, and saves and restores the place in it. Implements `Component`."""

    def __init__(
        self,
        group: Group,
        reporter: Reporter,
        random: ProcessRandom,
        logical: LogicalRanks | None,
        started_with: Mapping[str, Any],
    ) -> None:
        self._group = group
        self._reporter = reporter
        self._random = random
        self._logical = logical
        self._lends_devices = started_with["lend_devices"]
        self.streams = Streams(self.source_for, self._context)
        self.worker_draws = Draws(always=random.reseed)
        self._workers = Workers(started_with["keep_streaming"])
        self._pass: tuple[Source, LoopPosition] | None = None
        self._expected_batch: list[int | None] = []
        """Has one item from a restore until the next batch: that batch's fingerprint, or None if any will do."""
        self._in_use: list[tuple[Any, str, Any]] = []
        """Each stage, name and value that beginning the restored pass has set."""

    def source_for(self, loader: Any) -> Source:
        if self._logical:
            return self._logical.source_for(loader)
        return source_for(loader, reseed=self._random.reseed)

    def _context(self, epoch: int, number: int, workers: Workers) -> Context:
        tracked = self._random.tracked
        lent = tracked.process_generators if self._lends_devices else {}
        rank, seed_source = self._random.stream()
        return Context(
            rank=rank,
            world_size=self._group.size,
            epoch=epoch,
            number=number,
            tracked_generators=tracked.generators(),
            reporter=self._reporter,
            workers=workers,
            device_generators={name: lent[name] for name in lent if name.startswith("cuda")},
            seed_source=seed_source,
        )

    def stages(self) -> list[tuple[Any, bool]]:
        """Return the parts of the pipelines in use, and for each whether it saves its own position."""
        sources = [self._pass and self._pass[0], *(stream.source for stream in self.streams.living())]
        parts = []
        for source in sources:
            if not source or source.loader is None:
                continue
            loader = source.loader
            inside = [getattr(loader, "dataset", None), *base.samplers_of(loader)]
            inside += stages.find(loader).values()
            parts.append((loader, source.saves_itself))
            parts += [(part, False) for part in inside if part is not None]
        return parts

    def inputs(self) -> list[Any]:
        """Return the objects whose state at the start of the open pass decides its batches."""
        source = self._pass[0] if self._pass else None
        if source is None or source.loader is None or source.saves_itself:
            return []
        return reach.inputs_of(source.loader)

    # One pass

    def open(self, source: Source, position: LoopPosition) -> None:
        """Make this the current pass. Follow it with `begin`, or with `restore`."""
        self._pass = source, position
        if self._logical:
            self._logical.check()

    def begin(self, saved: Mapping[str, Any] | None = None) -> None:
        """Get the open pass ready for its next batch, as a new pass or from a `saved` position."""
        if self._pass:
            source, position = self._pass
            epoch = position.passes - 1 if position.epoch is None else position.epoch
            context = self._context(epoch, position.passes, self._workers)
            source.begin(context, position.iteration or 0, saved)
            if saved is None:  # Asking for its state would spoil one that it applies late, as litdata does.
                State().add("the loader's state", source.position())  # What cannot be stored is refused now.

    def close(self) -> None:
        self._pass = None

    # Saving

    def collect(self, capture: Capture) -> None:
        source = capture.source
        capture.of_process.add(DATA, source and {"signature": source.signature, **source.position()})
        capture.of_process.add(STREAMS, [stream.position() for stream in self.streams.living()])
        workers = {"history": sorted(self._workers.with_history), "drawn": self.worker_draws.get()}
        capture.common.add(WORKERS, workers)

    def note_next_batch(self, capture: Capture, batch: Any) -> None:
        """Add the fingerprint of the batch in hand, for `check_next_batch` after the restore."""
        next(iter(capture.own.values())).add(NEXT_BATCH, fingerprint(batch))

    # Restoring

    def restore(self, saved: SavedState) -> None:
        before = {id(stage): dict(contents.attributes(stage)) for stage, _ in self.stages()}
        data = saved.get(DATA) if self._pass else None
        # A stop during any rank's replay ends it for all.
        self._group.together(functools.partial(self.begin, data))
        self._group.together(functools.partial(self._restore_streams, saved))
        self._in_use = []
        for stage, saves_itself in self.stages():
            for name, value in contents.attributes(stage).items():
                is_new = id(stage) in before and value is not before[id(stage)].get(name)
                if is_new and (saves_itself or not is_atom(value)):
                    self._in_use.append((stage, name, value))
        workers = saved.get(WORKERS)
        if workers:
            self._workers.lost = set(workers["history"]) - self._workers.with_history
            self._workers.with_history.update(workers["history"])
            self.worker_draws.set(workers["drawn"])
        if self._pass:
            is_same = data and data["signature"] == self._pass[0].signature and saved.has_same_processes
            self._expected_batch = [saved.get(NEXT_BATCH) if is_same else None]

    def keep_iterators(self) -> None:
        """Put back the attributes that beginning the pass has set, since an iterator under way may hold them.

        Call this after the objects are restored.
        """
        for stage, name, value in self._in_use:
            contents.set_attribute(stage, name, value)
        self._in_use = []

    def require_same(self, saved: SavedState) -> None:
        """Refuse another size of the batches or of the dataset, unless the job allows it. Collective."""
        data = saved.get(DATA)
        if data and self._pass:
            now = self._pass[0].signature
            self._group.together(lambda: self._require_same(saved, data["signature"], now))

    def _restore_streams(self, saved: SavedState) -> None:
        positions = saved.get(STREAMS) or []
        streams = self.streams.living()
        if len(positions) != len(streams):
            self._reporter.unrestored(
                f"the script had {len(positions)} streams at step {saved.manifest.step}, and has {len(streams)} "
                "now. Make every run.stream before the loop."
            )
        for stream, position in zip(streams, positions, strict=False):
            stream.restore(position, functools.partial(self._require_same, saved))

    def _require_same(self, saved: SavedState, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        for what in sorted(then.keys() & now.keys()):
            if then[what] == now[what]:
                continue
            if what not in saved.allow_changes:
                raise refuse_change(what, then[what], now[what], saved.run)
            change = changed(what, then[what], now[what])
            self._reporter.inexact(f"its {change} at step {saved.manifest.step}.")

    def check_next_batch(self, batch: Any, step: int) -> None:
        """Check that the first batch after a restore is the one that was in hand at the save. Collective."""
        if not self._expected_batch:
            return
        expected = self._expected_batch.pop()
        differs = expected is not None and (batch is END or fingerprint(batch) != expected)
        ranks = self._group.gather_any(self._group.rank if differs else None)
        if ranks:
            self._reporter.inexact(
                f"after step {step}, rank {ranks[0]} got another batch than it had before the stop. "
                "Its data depends on something that is not restored. `resumer verify` shows more."
            )
