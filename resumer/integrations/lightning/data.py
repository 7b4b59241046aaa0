"""Lightning's training batches, taken through resumer's loop."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils._pytree import tree_unflatten

from resumer.errors import InputError
from resumer.integrations.driver import Driver, Wrapped
from resumer.integrations.lightning import packages
from resumer.training.data.base import END, Context, Source
from resumer.training.data.native import Native

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _DataFetcher
else:
    _DataFetcher = packages.first().loops.fetchers._DataFetcher


class _LooksAhead(Wrapped):
    """Fetches one batch ahead. Lightning has to know that a batch is the last, even if the data has no length."""

    upcoming: Any = END

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        super().begin(context, index, saved)
        self.fetch()

    def position(self) -> dict[str, Any]:
        return self._position

    def fetch(self) -> Any:
        batch = self.upcoming
        self._position = self.inner.position()
        self.upcoming = self.inner.fetch()
        return batch


class _Several:
    """Makes one iterable of combined loaders. They can only be replayed."""

    def __init__(self, combined: Any) -> None:
        self.combined = combined
        # Persistent workers and generators are looked for in attributes.
        self.loaders = list(combined.flattened)
        self.datasets = [getattr(loader, "dataset", None) for loader in self.loaders]

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self.combined)


class _Theirs:
    """Takes the batches from Lightning's own fetcher under `reseed=False`, as they would come without resumer."""

    def __init__(self, fetcher: Any) -> None:
        self.fetcher = fetcher
        self._begun = True  # Lightning begins the first epoch's pass as it sets up the data.

    def iterate(self, epoch: int) -> Iterator[Any]:
        if epoch or not self._begun:
            iter(self.fetcher)
        self._begun = False
        return (batch for batch, _, _ in iter(self.fetcher.__next__, None))


class Fetcher(_DataFetcher):
    """Takes the place of Lightning's fetcher for one epoch."""

    def __init__(self, fit_loop: Any, driver: Driver) -> None:
        super().__init__()
        previous = fit_loop._data_fetcher
        combined = fit_loop._combined_loader
        if isinstance(previous, packages.of(fit_loop.trainer).loops.fetchers._DataLoaderIterDataFetcher):
            raise InputError(
                "a training_step that takes dataloader_iter fetches by itself, so resumer cannot follow it."
            )
        self.driver = driver
        self.progress = fit_loop.epoch_loop.batch_progress
        cuts = (observer.epoch_batches or math.inf for observer in driver.loop.observers)
        self.limit = min(fit_loop.max_batches, *cuts)
        if self.limit < fit_loop.max_batches and fit_loop.trainer.val_check_batch:
            # `resumer verify` cuts epochs short. Callbacks such as EarlyStopping still need their validation.
            fit_loop.trainer.val_check_batch = min(fit_loop.trainer.val_check_batch, self.limit)
        self.setup(combined)
        self.shape = combined._spec if len(combined.flattened) == 1 else None
        # Under `reseed=False` Lightning has started the workers, so their earlier passes belong to this wrapper.
        same = isinstance(previous, Fetcher) and previous.several.combined is combined
        self.several: _Several = previous.several if same else _Several(combined)
        loader = self.several if self.shape is None else combined.flattened[0]
        self.theirs: _Theirs | None = None
        if not driver.reseed:
            self.theirs = previous.theirs if isinstance(previous, Fetcher) else _Theirs(previous)
            assert self.theirs is not None
            self.source: Source = Native(loader, self.theirs.iterate)
            self.shape = None
            return
        if not isinstance(previous, Fetcher):
            previous.teardown()
        self.source = driver.source_for(loader)
        if math.isinf(fit_loop.max_batches) or (self.source.length is None and self.shape is not None):
            self.source = _LooksAhead(self.source)

    def __iter__(self) -> Fetcher:
        return self

    def reset(self) -> None:
        pass

    def __next__(self) -> tuple[Any, int, int]:
        batch = self.driver.fetch()
        if batch is END:
            self.done = True
            raise StopIteration
        self.fetched = self.progress.current.ready + 1
        last = self.theirs.fetcher.done if self.theirs else getattr(self.source, "upcoming", None) is END
        self.done = self.fetched >= self.limit or last
        return batch if self.shape is None else tree_unflatten([batch], self.shape), self.fetched - 1, 0
