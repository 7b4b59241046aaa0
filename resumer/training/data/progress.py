"""A rank's place in its data: the passes that are under way, the streams, and the loaders' workers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from resumer.checkpoint.format.trees import State
from resumer.errors import InputError
from resumer.patches.loader_workers import SeedDraws, label_of
from resumer.snapshot import contents
from resumer.snapshot.graph import is_atom
from resumer.training import extensions
from resumer.training.base.component import DATA, Capture, SavedState, changed, refuse_change
from resumer.training.base.position import LoopPosition
from resumer.training.coordination.group import Group
from resumer.training.data import reach, seeking
from resumer.training.data.base import END, Context, Source, Workers, saved_position
from resumer.training.data.batches import fingerprint
from resumer.training.data.in_use import DataInUse, Stream
from resumer.training.data.indexed import Indexed, is_indexed
from resumer.training.data.iterated import Replayed, Stateful, state_is_exact
from resumer.training.data.logical_ranks import LogicalRanks
from resumer.training.data.native import Native
from resumer.training.records.reporter import Reporter
from resumer.training.state.base import has_state
from resumer.training.state.changes import Changes
from resumer.training.state.process_random import ProcessRandom

T = TypeVar("T")

OUTER_PASSES = ".outer passes"
STREAMS = ".streams"
WORKERS = ".workers"
AT_REST = ".workers at rest"
FORGOTTEN = ".loaders with no state"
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
        changes: Changes,
        in_use: DataInUse,
        time_limit: float | None,
    ) -> None:
        self._changes = changes
        self._group = group
        self._reporter = reporter
        self._random = random
        self._logical = logical
        self._lends_devices = started_with["lend_devices"]
        self.in_use = in_use
        self.worker_draws = SeedDraws(always=random.reseed)
        self._workers = Workers(started_with["keep_streaming"])
        self._depth = -1
        self._forgotten: list[str] = []
        self._time_limit = time_limit
        self._at_rest: dict[str, Any] = {}
        """The restored states of persistent workers that have not been started since, by their loaders' names."""
        self._position = LoopPosition()
        self._expected_batch: list[int | None] = []
        """Has one item from a restore until the next batch: that batch's fingerprint, or None if any will do."""
        self._set_by_pass: list[tuple[Any, str, Any]] = []
        """Each loader's part, name and value that beginning the restored pass has set."""

    def source_for(self, loader: Any) -> Source:
        """Return the source for one pass over the loader."""
        if self._logical:
            source: Source = self._logical.source_for(loader)
        else:
            source = _choose_source(loader, reseed=self._random.reseed)
        source.given = loader
        return source

    def _context(self, epoch: int, number: int, workers: Workers, *, is_stream: bool = False) -> Context:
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
            is_saved=functools.partial(self._changes.is_older, depth=self._depth),
            time_limit=self._time_limit,
            is_stream=is_stream,
            seed_source=seed_source,
        )

    def add_stream(self, loader: Iterable[T]) -> Stream[T]:
        stream = Stream(loader, self.source_for, functools.partial(self._context, is_stream=True))
        self.in_use.add_stream(stream)
        return stream

    def inputs(self) -> list[Any]:
        """Return the objects whose state at the start of the open pass decides its batches."""
        source = self._source
        if source is None or source.loader is None or source.saves_itself:
            return []
        return reach.inputs_of(source.loader)

    # The passes

    @property
    def _source(self) -> Source | None:
        """The source of the innermost loop, unless that is one over epochs."""
        return self.in_use.passes.get(self._depth)

    def enter(self, position: LoopPosition, source: Source | None) -> None:
        """Note that the position's innermost loop begins. If it has a source, go on with `begin` or `restore`."""
        depth = len(position.levels) - 1
        self.go_back_to(depth - 1)
        self._depth = depth
        self._position = position
        if source:
            self.in_use.passes[depth] = source
            if self._logical:
                self._logical.check()

    def go_back_to(self, depth: int) -> None:
        """Let go of the passes inside the loop at this depth. With -1, of all."""
        self.in_use.passes = {outer: source for outer, source in self.in_use.passes.items() if outer <= depth}
        self._depth = depth

    def begin(self, saved: Mapping[str, Any] | None = None) -> None:
        """Get the innermost pass ready for its next batch, as a new pass or from a `saved` position."""
        source = self._source
        if source:
            level = self._position.levels[self._depth]
            epoch = level.number - 1 if self._position.epoch is None else self._position.epoch
            if (
                saved is None
                and source.saves_itself
                and self._changes.path_of(source.loader) in self._forgotten
            ):
                self._reporter.unrestored(
                    f"the {type(source.loader).__name__} has forgotten its earlier passes, since the checkpoint at "
                    "a loop's end has no state of it. Raise the count before the run ends."
                )
            source.begin(self._context(epoch, level.number, self._workers), level.index, saved)
            # After a restore, asking for its state would spoil one that it applies late, as litdata does.
            if saved is None and (source.saves_itself or level.number == 1):
                State().add("the loader's state", source.position())  # What cannot be stored is refused now.

    # Saving

    def collect(self, capture: Capture) -> None:
        outer = {
            depth: source for depth, source in self.in_use.passes.items() if source is not capture.source
        }
        capture.of_process.add(DATA, capture.source and saved_position(capture.source))
        capture.of_process.add(
            OUTER_PASSES, {depth: saved_position(source) for depth, source in outer.items()}
        )
        capture.of_process.add(STREAMS, [stream.position() for stream in self.in_use.streams()])
        workers = {"history": sorted(self._workers.with_history), "drawn": self.worker_draws.get()}
        capture.common.add(WORKERS, workers)
        if self._source and self._source.has_stale_state():
            capture.is_spoiled = lambda: True
        if capture.source is None:
            capture.common.add(FORGOTTEN, self._changes.self_saving_paths())
        in_use = [iterator for source in self.in_use.sources() for iterator in source.in_use]
        capture.of_process.add(AT_REST, self._at_rest | seeking.all_at_rest(self._name_of, in_use))

    def _name_of(self, loader: Any) -> str:
        """Name a loader, by its dataset if the script's variables do not lead to it."""
        return self._changes.path_of(loader) or f"{self._changes.path_of(loader.dataset)} {label_of(loader)}"

    def _restore_workers(self, saved: SavedState) -> None:
        """Have the persistent workers of every loader, a validation's too, begin their next pass as they would have."""
        self._at_rest = dict(saved.get(AT_REST) or {}) if saved.has_same_processes else {}
        seeking.expect(lambda loader: self._at_rest.pop(self._name_of(loader), None))

    def note_next_batch(self, capture: Capture, batch: Any) -> None:
        """Add the fingerprint of the batch in hand, for `check_next_batch` after the restore."""
        next(iter(capture.own.values())).add(NEXT_BATCH, fingerprint(batch))

    # Restoring

    def resume_outer(self, saved: SavedState) -> None:
        """Bring a pass that holds the saved loop to the iteration that it was in. Collective."""
        position = self._saved_pass(saved)
        # Its item is fetched again with the generators of that fetch. The data's own position is past that item.
        with self._noting_iterators():
            self._group.together(
                functools.partial(self.begin, position and {**position, "now": {}, "own": None})
            )

    def _saved_pass(self, saved: SavedState) -> dict[str, Any] | None:
        """Return the saved position of the innermost open pass."""
        if not self._source:
            return None
        position: dict[str, Any] | None = (saved.get(OUTER_PASSES) or {}).get(self._depth) or saved.get(DATA)
        return position

    @contextlib.contextmanager
    def _noting_iterators(self) -> Iterator[None]:
        """Note the attributes that the block gives the loaders' parts, for `keep_iterators`."""
        before = {id(part): dict(contents.attributes(part)) for part, _ in self.in_use.loader_parts()}
        yield
        for part, saves_itself in self.in_use.loader_parts():
            for name, value in contents.attributes(part).items():
                is_new = id(part) in before and value is not before[id(part)].get(name)
                if is_new and (saves_itself or not is_atom(value)):
                    self._set_by_pass.append((part, name, value))

    def restore(self, saved: SavedState) -> None:
        """Bring the saved pass and the streams to their positions. Collective."""
        data = self._saved_pass(saved)
        self._restore_workers(saved)
        with self._noting_iterators():
            # A stop during any rank's replay ends it for all.
            self._group.together(functools.partial(self.begin, data))
            self._group.together(functools.partial(self._restore_streams, saved))
        self._forgotten = saved.get(FORGOTTEN) or []
        workers = saved.get(WORKERS)
        if workers:
            self._workers.lost = set(workers["history"]) - self._workers.with_history
            self._workers.with_history.update(workers["history"])
            self.worker_draws.set(workers["drawn"])
        if self._source:
            is_same = data and data["signature"] == self._source.signature and saved.has_same_processes
            self._expected_batch = [saved.get(NEXT_BATCH) if is_same else None]

    def keep_iterators(self) -> None:
        """Put back the attributes that beginning the pass has set, since an iterator under way may hold them.

        Call this after the objects are restored.
        """
        for part, name, value in self._set_by_pass:
            contents.set_attribute(part, name, value)
        self._set_by_pass = []

    def require_same(self, saved: SavedState) -> None:
        """Refuse another size of the batches or of the dataset, unless the job allows it. Collective."""
        data = self._saved_pass(saved)
        if data and self._source:
            now = self._source.signature
            self._group.together(lambda: self._require_same(saved, data["signature"], now))

    def _restore_streams(self, saved: SavedState) -> None:
        positions = saved.get(STREAMS) or []
        streams = self.in_use.streams()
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


def _choose_source(loader: Any, *, reseed: bool) -> Source:
    """Pick the way to resume that fits a loader."""
    if not isinstance(loader, Iterable):
        raise InputError(f"resumer needs a loader or another iterable, but got a {type(loader).__name__}.")
    if not reseed:
        return Native(loader)
    of_integration = extensions.source.ask(loader)
    if isinstance(of_integration, Source):
        return of_integration
    if is_indexed(loader):
        return Indexed(loader)
    return Stateful(loader) if has_state(loader) and state_is_exact(loader) else Replayed(loader)
