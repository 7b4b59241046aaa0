"""Data that can only be iterated: go on from its own `state_dict` if that is exact, else replay it."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from resumer.cpython import statements
from resumer.errors import Refused
from resumer.patches import loader_workers
from resumer.training import extensions
from resumer.training.data import base, pass_start, reach
from resumer.training.data.base import END, Context, Source
from resumer.training.data.pass_start import PassStart
from resumer.training.state import randomness
from resumer.training.state.base import has_state

PROGRESS_SECONDS = 5.0
MAX_EARLIER_BATCHES = 2000
"""Persistent workers go through up to this many batches of earlier passes again. Beyond it, each is only begun."""


def state_is_exact(dataset: object) -> bool:
    """Return whether the object has a `state_dict` that holds all of its position."""
    known = extensions.exact_state.ask(dataset)
    return has_state(dataset) if known is None else known


class Replaying(Source):
    """The base of the sources that resume by beginning the pass again, and dropping the batches already taken.

    Persistent workers remember earlier passes, as a dataset that counts its epochs does. So a resume first takes
    the new workers through those.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(base.length_of(loader))
        self.loader = loader
        self.dataset = getattr(loader, "dataset", loader)
        size = getattr(loader, "batch_size", None)
        self.signature = {
            "batch_size": size if type(size) is int else None,
            "dataset_length": base.length_of(self.dataset),
        }
        self._parts = base.parts_of(loader)
        self._persistent = _with_persistent_workers(self._parts.values())
        self._counters: pass_start.Counters = {}
        self._batches: Iterator[Any] = iter(())
        self._earlier: list[dict[str, Any]] = []
        self._this_pass: dict[str, Any] = {"fetches": 0}

    def open(self, context: Context, saved: Mapping[str, Any] | None) -> None:
        """Begin the pass at its first batch: as it began before, if `saved` is given."""
        raise NotImplementedError

    def start(self) -> dict[str, Any]:
        """Return what `open` needs to begin this pass again."""
        raise NotImplementedError

    def next_batch(self) -> Any:
        raise NotImplementedError

    def keeps_workers(self, context: Context) -> bool:
        """Return whether the loader's workers live on from pass to pass."""
        return bool(self._persistent)

    def repeats_all(self, batches: int) -> bool:
        """Return whether to go through all of these batches of earlier passes, and not only begin each pass."""
        return True

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        """Take new persistent workers through their earlier passes, begin this pass, and move it to `index`."""
        self.world_size = context.world_size
        if saved and self.is_resized(context, saved):
            saved = {**saved, "attributes": [], "earlier": []}  # They hold the old batch size and rank.
        passes = []
        if self.keeps_workers(context):
            passes = self._earlier_passes(context, saved)
            for loader in self._persistent:
                reach.check_workers_see_same(loader, context, but_counters=True)
        self._open_with_counters(context, saved)
        self._earlier = list(passes)
        self._this_pass = {**self.start(), "counters": self._counters, "epoch": context.epoch, "fetches": 0}
        passes.append(self._this_pass)
        dropped = self.go_to(context, index, saved) if index else 0
        if dropped < index:
            raise Refused(
                f"rank {context.rank} had taken {index} batches of this pass, but its data now ends after {dropped}.\n"
                "Put the data back as it was, or pass --fresh to start a new run."
            )

    def is_resized(self, context: Context, saved: Mapping[str, Any]) -> bool:
        """Return whether the batches, the dataset or the world have another size than at the save."""
        return bool(saved["signature"] != self.signature or saved["world_size"] != context.world_size)

    def go_to(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> int:
        """Move the pass that has just begun to this batch. Return how far it has got."""
        context.reporter.tell(f"replaying {index} batches, since this data cannot seek")
        if saved and saved.get("has variables") and statements.only_passes_on(self.loader):
            return self._drop_beneath(context, index)
        return self._drop(context, index)

    def go_on_with(self, iterator: Iterator[Any]) -> None:
        self.loader = self.dataset = self.given = self._batches = iterator

    def restores_workers(self) -> bool:
        """Return whether the persistent workers get their state without going through their earlier passes."""
        return False

    def _open_with_counters(self, context: Context, saved: Mapping[str, Any] | None) -> None:
        pass_start.restore_counters(self._parts, saved.get("counters", {}) if saved else {})
        self._counters = pass_start.changed_counters(self._parts)
        self.open(context, saved)

    def _earlier_passes(self, context: Context, saved: Mapping[str, Any] | None) -> list[dict[str, Any]]:
        """Return the list of the persistent workers' passes so far. New workers are first taken through those."""
        workers = context.workers
        owner = self._persistent[0]
        name = type(owner.dataset).__name__
        # A wrapper, such as a progress bar, may be new in each pass, so the passes belong to the loader inside.
        # But one that has started the workers itself may hold their iterator, and be good for one pass only.
        if owner not in workers.passes and have_started([owner]):
            owner = self.loader
        if owner not in workers.passes:
            passes = workers.passes[owner] = saved.get("earlier", []) if saved else []
            has_state_of_workers = self.restores_workers()
            if name in workers.lost and not saved and not has_state_of_workers:
                context.reporter.unrestored(
                    f"the persistent workers of {name} were started anew, and have forgotten their earlier passes. "
                    "Set persistent_workers=False."
                )
            workers.lost.discard(name)
            in_full = self.repeats_all(sum(earlier["fetches"] for earlier in passes))
            one_per_worker = sum(loader.num_workers for loader in self._persistent)
            for earlier in () if has_state_of_workers else passes:
                count = earlier["fetches"] if in_full else min(earlier["fetches"], one_per_worker)
                with pass_start.preserved_counters(self._parts):
                    self._open_with_counters(replace(context, epoch=earlier["epoch"]), earlier)
                    self._drop(context, count)
        workers.with_history.add(name)
        return workers.passes[owner]

    def _drop(self, context: Context, count: int) -> int:
        """Fetch and drop up to `count` batches. Return how many there were."""
        told_at = time.monotonic()
        for done in range(count):
            if self.fetch() is END:
                return done
            context.skipped_one()
            if time.monotonic() - told_at > PROGRESS_SECONDS:
                told_at = time.monotonic()
                context.reporter.tell(f"replayed {done + 1} of {count} batches")
        return count

    def _drop_beneath(self, context: Context, count: int) -> int:
        """Drop batches from the iterator inside the generator, whose code may count on the loop's body having run.

        It gives the first batch itself, and so waits at its `yield`, where the restore gives it its variables.
        """
        if not self._drop(context, 1):
            return 0
        through_generator = self._batches
        self._batches = statements.iterator_of(self.loader)
        dropped = self._drop(context, count - 1)
        self._batches = through_generator
        return 1 + dropped

    def position(self) -> dict[str, Any]:
        return {
            "has variables": statements.only_passes_on(self.loader),
            **self.start(),
            "counters": self._counters,
            "world_size": self.world_size,
            "earlier": self._earlier,
        }

    def fetch(self) -> Any:
        self._this_pass["fetches"] += 1
        return self.next_batch()

    def close(self) -> None:
        self._batches = iter(())


class Replayed(Replaying):
    """A pass over any iterable, with a random stream of its own."""

    _reseeded: Sequence[Any] = ()
    """The script's own loaders, where resumer cannot make one to take their place."""

    def _is_plain(self) -> bool:
        """Return whether resumer can make a loader that does the same, with seeds of its choice."""
        return base.iterates_plainly(self.loader) and isinstance(self.dataset, IterableDataset)

    def keeps_workers(self, context: Context) -> bool:
        wanted = super().keeps_workers(context)
        if wanted and self._is_plain() and not context.workers.keep_streaming:
            context.reporter.warn(
                "this run began with a release that starts a stream's persistent workers anew for each pass, and "
                "keeps to that. A dataset that counts its epochs in the workers gives the same order in each."
            )
        return wanted and context.workers.keep_streaming

    def repeats_all(self, batches: int) -> bool:
        too_late_to_reseed = not self._is_plain() and have_started(self._persistent)
        return batches <= MAX_EARLIER_BATCHES or too_late_to_reseed

    def open(self, context: Context, saved: Mapping[str, Any] | None) -> None:
        """Begin the pass, in a copy of the loader with seeds of resumer's choice if one can be made."""
        self.prepare(context, saved)
        loader = self.loader
        if self._is_plain():
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            if self.keeps_workers(context):
                reseeding = Reseeding(loader.worker_init_fn)
                loader = base.rebuilt(loader, worker_init_fn=reseeding, **batching)
                loader = context.workers.loaders.setdefault(self.loader, loader)
            else:
                loader = base.rebuilt(loader, persistent_workers=False, **batching)
            loader.generator.manual_seed(randomness.derive(self.pass_start.seed, context.rank))
            with self.pass_start.stream:
                self._batches = iter(loader)
            return
        if self.keeps_workers(context):
            self._reseeded = self._persistent
        # A loader may start a thread that draws from the generators. It must not run ahead of the first fetch.
        self._batches = itertools.chain.from_iterable([loader])

    def prepare(
        self, context: Context, saved: Mapping[str, Any] | None, *, with_holders: bool = True
    ) -> None:
        """Tell the loader its epoch, and make the pass's random stream."""
        base.set_epoch(self.loader, context.epoch)
        parts = [self.dataset, *base.samplers_of(self.loader)]
        # A library's stream keeps its own state.
        holders = [part for part in parts if extensions.exact_state.ask(part) is None]
        generators = randomness.find([getattr(self.loader, "generator", None), *holders], "data")
        if not isinstance(self.loader, DataLoader):  # A wrapper may augment on the GPU, a batch ahead.
            generators |= context.device_generators
        self.pass_start = PassStart(context, generators, holders if with_holders else [], saved)

    def start(self) -> dict[str, Any]:
        return self.pass_start.position()

    def next_batch(self) -> Any:
        with self.pass_start.stream, _reseeding(self._reseeded):
            return next(self._batches, END)


class Stateful(Replayed):
    """A pass of a loader whose own `state_dict` holds its position, so that nothing is replayed."""

    saves_itself = True
    can_hold_loops = False

    def loader_to_iterate(self, context: Context) -> Any:
        return self.loader

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        self.world_size = context.world_size
        self.prepare(context, saved, with_holders=False)
        self._iterated = self.loader_to_iterate(context)
        with self.pass_start.stream:
            if saved:
                self._iterated.load_state_dict(saved["loader"])
            self._batches = iter(self._iterated)
        if saved and index:
            self.pass_start.stream.inner |= saved["stream"]

    def position(self) -> dict[str, Any]:
        with randomness.preserved(self.pass_start.stream.generators):
            state = self._iterated.state_dict()
        return {**super().position(), "loader": state, "stream": self.pass_start.stream.inner}


@dataclass(frozen=True)
class Reseeding:
    """A `worker_init_fn` around the script's own. It has the worker seeded anew for each pass after the first.

    A persistent worker's random state then depends on how many passes it has begun, and not on all that it drew.
    """

    script_init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if self.script_init:
            self.script_init(worker)
        info = get_worker_info()
        generators = {**randomness.GLOBAL, **randomness.find(info and info.dataset, "dataset")}
        with randomness.preserved(generators):
            first_draws = {name: randomness.draw(generator) for name, generator in generators.items()}
        passes = itertools.count()

        def reseed() -> None:
            number = next(passes)
            if number > 0:
                for name, generator in generators.items():
                    randomness.seed_one(generator, randomness.derive(first_draws[name], number))

        loader_workers.before_each_pass(reseed)


def _with_persistent_workers(parts: Iterable[Any]) -> list[DataLoader[Any]]:
    """Return those parts of a pipeline that are loaders with persistent workers."""
    loaders = (part for part in parts if issubclass(type(part), DataLoader))
    return [loader for loader in loaders if vars(loader).get("persistent_workers")]


def have_started(loaders: Iterable[DataLoader[Any]]) -> bool:
    """Return whether any of the loaders has started its workers."""
    return any(vars(loader).get("_iterator") is not None for loader in loaders)


@contextlib.contextmanager
def _reseeding(loaders: Sequence[Any]) -> Iterator[None]:
    """Apply `Reseeding` to the workers that the script's own loaders start inside the block."""
    for loader in loaders:
        loader.worker_init_fn = Reseeding(loader.worker_init_fn)
    try:
        yield
    finally:
        for loader in loaders:
            loader.worker_init_fn = loader.worker_init_fn.script_init
