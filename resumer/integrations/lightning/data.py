"""Lightning's training batches, taken through resumer's loop."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from torch.utils._pytree import tree_unflatten

from resumer.errors import InputError
from resumer.integrations.driver import Driver, Wrapped
from resumer.training.data.base import END, Context
from resumer.training.data.choose import source_for


class _LooksAhead(Wrapped):
    """Lightning has to know that a batch is the last before it uses it, even if the data has no length."""

    upcoming: Any = END

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        super().begin(context, index, saved)
        self.fetch()

    def position(self) -> dict[str, Any]:
        return self._position

    def fetch(self) -> Any:
        batch, self._position = self.upcoming, self.inner.position()
        self.upcoming = self.inner.fetch()
        return batch


class _Several:
    """Combined loaders can only be replayed."""

    def __init__(self, combined: Any) -> None:
        self.combined = combined
        self.datasets = [
            getattr(each, "dataset", None) for each in combined.flattened
        ]  # for their generators

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self.combined)


class Fetcher(_DataFetcher):
    def __init__(self, fit_loop: Any, driver: Driver) -> None:
        super().__init__()
        if isinstance(fit_loop._data_fetcher, _DataLoaderIterDataFetcher):
            raise InputError(
                "a training_step that takes dataloader_iter fetches by itself, so resumer cannot follow it."
            )
        if not isinstance(fit_loop._data_fetcher, Fetcher):
            fit_loop._data_fetcher.teardown()
        self.driver, self.progress, self.limit = (
            driver,
            fit_loop.epoch_loop.batch_progress,
            fit_loop.max_batches,
        )
        self.setup(combined := fit_loop._combined_loader)
        self.shape = combined._spec if len(combined.flattened) == 1 else None
        self.source = source_for(_Several(combined) if self.shape is None else combined.flattened[0])
        if math.isinf(self.limit) or (self.source.length is None and self.shape is not None):
            self.source = _LooksAhead(self.source)

    def __iter__(self) -> Fetcher:
        return self

    def reset(self) -> None:
        pass

    def __next__(self) -> tuple[Any, int, int]:
        if (batch := self.driver.fetch()) is END:
            self.done = True
            raise StopIteration
        self.fetched = self.progress.current.ready + 1
        self.done = self.fetched >= self.limit or getattr(self.source, "upcoming", None) is END
        return batch if self.shape is None else tree_unflatten([batch], self.shape), self.fetched - 1, 0
