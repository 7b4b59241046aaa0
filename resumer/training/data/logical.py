"""Map-style data for logical ranks. Each gets the same batches whichever process hosts it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from resumer.errors import InputError
from resumer.training.data import base
from resumer.training.data.base import END
from resumer.training.data.choose import is_indexed
from resumer.training.data.indexed import Indexed
from resumer.training.state import randomness


class LogicalRankSource(Indexed):
    """Each item holds one batch for each logical rank that this process hosts."""

    def __init__(self, loader: Any, count: int, hosted: range, wrap: Callable[[list[Any]], Any]) -> None:
        if not is_indexed(loader):
            raise InputError(
                "elastic=True needs a DataLoader over a map-style dataset, so that it can deal the samples."
            )
        super().__init__(loader)
        self.count, self.hosted, self.wrap = count, hosted, wrap
        if self.distributed:
            self.length = len(self._sampler_of(0))
        elif split := [each for each in base.samplers_of(loader) if hasattr(each, "num_replicas")]:
            raise InputError(
                f"{type(split[0]).__name__} splits the data by process, which would change with their number.\n"
                "With elastic=True use a plain DistributedSampler, or a sampler of all the data."
            )
        elif self.length is not None:
            self.length = self.length // count if loader.drop_last else -(-self.length // count)

    def _same_ranks(self, saved: Mapping[str, Any]) -> bool:
        return True

    def _redeal(self, index: int, saved: Mapping[str, Any] | None, alike: bool) -> None:
        return None

    def _sampler_of(self, rank: int) -> BatchSampler:
        theirs = self.sampler.sampler
        ours: Any = DistributedSampler(
            theirs.dataset, self.count, rank, theirs.shuffle, theirs.seed, theirs.drop_last
        )
        ours.set_epoch(theirs.epoch)
        return BatchSampler(ours, self.sampler.batch_size, self.sampler.drop_last)

    def _rounds(self) -> Iterator[Any]:
        """For each iteration, the indices of the hosted ranks."""
        if self.distributed:
            yield from zip(*map(self._sampler_of, self.hosted), strict=True)
            return
        batches, first = iter(self.sampler), None
        while dealt := list(itertools.islice(batches, self.count)):
            first = first or dealt
            if len(dealt) < self.count and self.loader.drop_last:
                return
            dealt = dealt + list(itertools.islice(itertools.cycle(first), self.count - len(dealt)))
            yield dealt[self.hosted.start : self.hosted.stop]

    def plan(self, index: int) -> Iterator[tuple[int, Any]]:
        return (
            (randomness.derive(self.pass_start.seed, rank, number), indices)
            for number, dealt in enumerate(self.sample(self._rounds(), index), index)
            for rank, indices in zip(self.hosted, dealt, strict=True)
        )

    def position(self) -> dict[str, Any]:
        return {**super().position(), "world_size": self.count}

    def fetch(self) -> Any:
        batches = [Indexed.fetch(self) for _ in self.hosted]
        return END if batches[0] is END else self.wrap(batches)
