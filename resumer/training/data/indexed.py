"""Map-style data. A resume runs the sampler forward, and loads none of the samples that it skips.

Each batch is loaded under a seed of its own, so no worker's random state has to be saved, and the
batches do not depend on how many workers there are.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, get_worker_info

from resumer.training.data import base, reach
from resumer.training.data.base import END, Context, Source
from resumer.training.data.pass_start import PassStart
from resumer.training.state import randomness

_AHEAD = 256
MAY_REPEAT = "only a DistributedSampler's epoch can be dealt anew: samples of this one may repeat."


@dataclass(frozen=True)
class _Ticket:
    """A batch's indices on their way to a worker. Unpickling them there seeds that worker."""

    seed: int
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _redeem, (self.seed, self.indices)


def _redeem(seed: int, indices: Any) -> Any:
    randomness.seed_each(_worker_generators(), seed)
    return indices


@functools.cache
def _worker_generators() -> randomness.Generators:
    """Return all generators that this worker's dataset and `collate_fn` can reach.

    The name decides the seed. A generator that both searches find goes by the name that `randomness.find` gives it.
    """
    info = get_worker_info()
    dataset = info and info.dataset
    near = {**randomness.GLOBAL, **randomness.find(dataset, "dataset")}
    deep = reach.generators({"dataset": dataset, "collate_fn": _WorkerStart.collate_in_worker})
    near_ids = {id(generator) for generator in near.values()}
    return {name: generator for name, generator in deep.items() if id(generator) not in near_ids} | near


@dataclass(frozen=True)
class _WorkerStart:
    """A `worker_init_fn` around the script's own. It is how a worker's copy of the `collate_fn` is found."""

    script_init: Callable[[int], None] | None
    collate: Any
    collate_in_worker: ClassVar[Any] = None

    def __call__(self, worker: int) -> None:
        _WorkerStart.collate_in_worker = self.collate
        if self.script_init:
            self.script_init(worker)


class _Feed:
    """The sampler of resumer's loader. It outlives a pass, as persistent workers do."""

    items: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.items


class Indexed(Source):
    """A pass of a DataLoader over a map-style dataset.

    The script's sampler gives the indices, and a loader of resumer's, built like the script's, loads them.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(base.length_of(loader))
        self.loader = loader
        self.batched = loader.batch_sampler is not None
        self.sampler = loader.batch_sampler if self.batched else loader.sampler
        sizes = (getattr(sampler, "batch_size", None) for sampler in base.samplers_of(loader))
        self.signature = {
            "batch_size": next((size for size in sizes if type(size) is int), None),
            "dataset_length": base.length_of(loader.dataset),
        }
        self._batches: Iterator[Any] = iter(())

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        """Make the pass's seeds, and start a loader of resumer's that is fed the indices from batch `index` on."""
        loader = self.loader
        self.context = context
        base.set_epoch(loader, context.epoch)
        samplers = base.samplers_of(loader)
        generators = randomness.find(loader.generator, "loader")
        for number, sampler in enumerate(samplers):
            generators |= randomness.find(sampler, f"sampler{number}", depth=1)
        same_sizes = saved is None or (saved["signature"] == self.signature and self._same_ranks(saved))
        if saved and not same_sizes:
            # A sampler's attributes hold its batch size and rank, which must not be put back if they changed.
            saved = {**saved, "attributes": []}
        self.pass_start = PassStart(context, generators, samplers, saved)
        self._ahead = _AHEAD if all(map(base.is_torchs, samplers)) else 1
        # The generators that loading draws from in this process. With workers there are none.
        self._in_process = (
            {} if loader.num_workers else {**randomness.GLOBAL, **randomness.find(loader.dataset, "dataset")}
        )
        self._redealt = self._redeal(index, saved, same_sizes)
        feed = _Feed()
        sampling = {"batch_sampler": feed} if self.batched else {"sampler": feed, "batch_size": None}
        # Anew for each pass: the script may have changed its `collate_fn`.
        own_loader = base.rebuilt(
            loader, worker_init_fn=_WorkerStart(loader.worker_init_fn, loader.collate_fn), **sampling
        )
        if loader.persistent_workers:
            reach.check_workers_see_same(loader, context, but_counters=False)
            own_loader, feed = context.workers.loaders.setdefault(loader, (own_loader, feed))
        own_loader.generator.manual_seed(randomness.derive(self.pass_start.seed, context.rank))
        feed.items = self._seeded(self.plan(index))
        self._batches = iter(own_loader)

    def _same_ranks(self, saved: Mapping[str, Any]) -> bool:
        return bool(saved["world_size"] == self.context.world_size)

    def plan(self, index: int) -> Iterator[tuple[int, Any]]:
        """Return the seed and the indices of each batch from `index` on."""
        if self._redealt:
            used_samples, redealt_at = self._redealt
            batches = self.sample(rest_of_epoch(self.sampler, used_samples), index - redealt_at)
        else:
            batches = self.sample(self.sampler, index)
        return (
            (randomness.derive(self.pass_start.seed, self.context.rank, number), indices)
            for number, indices in enumerate(batches, index)
        )

    def sample(self, sampler: Iterable[Any], skip: int) -> Iterator[Any]:
        """Return the sampler's items after the first `skip`, drawn from the pass's own random stream.

        What is skipped is run through at once, so that the restore can then undo what that did.
        """
        remaining = itertools.chain.from_iterable([sampler])  # It calls `iter` only when it is first asked.
        with self.pass_start.stream:
            for _ in itertools.islice(remaining, skip):
                self.context.skipped_one()
        return self._read_ahead(remaining)

    def _read_ahead(self, remaining: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.pass_start.stream:
                ahead = list(itertools.islice(remaining, self._ahead))
            yield from ahead
            if len(ahead) < self._ahead:
                return

    def _seeded(self, plan: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        """Yield each batch's indices, and see to it that the process that loads them has the batch's seed."""
        for seed, indices in plan:
            randomness.seed_each(self._in_process, seed)
            yield indices if self._in_process else _Ticket(seed, indices)

    def _redeal(
        self, index: int, saved: Mapping[str, Any] | None, same_sizes: bool
    ) -> tuple[int, int] | None:
        """Return how many samples were used up when a size last changed in this epoch, and at which batch.

        Return None if none has changed, or if the sampler's epoch cannot be dealt anew.
        """
        if saved is None or same_sizes:
            return saved["redealt"] if saved else None
        if not is_distributed(self.sampler):
            self.context.reporter.warn(MAY_REPEAT)
            return None
        used, since = saved["redealt"] or (0, 0)
        return used + (index - since) * saved["signature"]["batch_size"] * saved["world_size"], index

    def position(self) -> dict[str, Any]:
        return {**self.pass_start.position(), "world_size": self.context.world_size, "redealt": self._redealt}

    def fetch(self) -> Any:
        with randomness.preserved(self._in_process):
            return next(self._batches, END)

    def close(self) -> None:
        self._batches = iter(())


def is_indexed(loader: Any) -> bool:
    """Return whether the loader iterates as DataLoader does, over a map-style dataset."""
    return base.iterates_plainly(loader) and not isinstance(loader.dataset, IterableDataset)


def is_distributed(batches: Any) -> bool:
    """Return whether it is torch's own BatchSampler around torch's own DistributedSampler."""
    inner = getattr(batches, "sampler", None)
    return type(batches) is BatchSampler and type(inner) is DistributedSampler


def rest_of_epoch(batches: Any, used: int) -> BatchSampler:
    """Deal the samples after the first `used` to today's ranks, and return this rank's batches."""
    sampler = batches.sampler
    ranks = sampler.num_replicas
    whole: Any = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    whole.set_epoch(sampler.epoch)
    order = list(whole)
    rest = order[used:]
    if sampler.drop_last:
        rest = rest[: len(rest) - len(rest) % ranks]
    else:
        rest += order[: -len(rest) % ranks]
    return BatchSampler(rest[sampler.rank :: ranks], batches.batch_size, batches.drop_last)
