"""Data that can only be iterated: go on from its own `state_dict` if that is exact, else replay it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resumer.errors import Refused
from resumer.training import extensions
from resumer.training.data import base
from resumer.training.data.base import END, Context, PassStart, Source
from resumer.training.state import randomness

PROGRESS_SECONDS = 5.0


def has_state(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def state_is_exact(dataset: Any) -> bool:
    known = extensions.exact_state.ask(dataset)
    return has_state(dataset) if known is None else known


class Replayed(Source):
    """Any iterable. A resume goes through the batches that were already taken, and drops them."""

    def __init__(self, loader: Any, *, rebuild: bool = True) -> None:
        super().__init__(base.length_of(loader))
        self._rebuild = rebuild
        self.loader, self.dataset = loader, getattr(loader, "dataset", loader)
        size = getattr(loader, "batch_size", None)
        self.signature = {
            "batch_size": size if type(size) is int else None,
            "dataset_length": base.length_of(self.dataset),
        }
        self._batches: Iterator[Any] = iter(())

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        self.prepare(context, saved)
        loader = self.loader
        if isinstance(loader, DataLoader) and isinstance(self.dataset, IterableDataset) and self._rebuild:
            # Workers that lived through earlier passes would hold state that no replay can rebuild.
            loader = base.rebuilt(
                loader, batch_size=loader.batch_size, drop_last=loader.drop_last, persistent_workers=False
            )
            loader.generator.manual_seed(randomness.derive(self.pass_start.seed, context.rank))
        with self.pass_start.stream:
            self._batches = iter(loader)
            self._replay(context, index)

    def prepare(self, context: Context, saved: Mapping[str, Any] | None) -> None:
        base.set_epoch(self.loader, context.epoch)
        holders = [self.dataset, *base.samplers_of(self.loader)]
        # The state of a library's stream is its own affair.
        holders = [each for each in holders if extensions.exact_state.ask(each) is None]
        own = randomness.find([getattr(self.loader, "generator", None), *holders], "data")
        alike = saved is None or (saved["signature"], saved["world_size"]) == (
            self.signature,
            context.world_size,
        )
        self.pass_start = PassStart(
            context, own, holders, saved if alike or not saved else {**saved, "attributes": []}
        )
        self.world_size = context.world_size

    def _replay(self, context: Context, index: int) -> None:
        told = time.monotonic()
        if index:
            context.reporter.tell(f"replaying {index} batches, since this data cannot seek")
        for done in range(index):
            if next(self._batches, END) is END:
                raise Refused(
                    f"rank {context.rank} had taken {index} batches of this pass, but its data now ends after {done}.\n"
                    "Put the data back as it was, or pass --fresh to start a new run."
                )
            context.reporter.page.beat()
            if time.monotonic() - told > PROGRESS_SECONDS:
                told = time.monotonic()
                context.reporter.tell(f"replayed {done + 1} of {index} batches")

    def position(self) -> dict[str, Any]:
        return {**self.pass_start.position(), "world_size": self.world_size}

    def fetch(self) -> Any:
        with self.pass_start.stream:
            return next(self._batches, END)

    def close(self) -> None:
        self._batches = iter(())


class Stateful(Replayed):
    """A loader whose own `state_dict` holds its position."""

    def loader_to_iterate(self, context: Context) -> Any:
        return self.loader

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        self.prepare(context, saved and {**saved, "attributes": []})
        self._ours = self.loader_to_iterate(context)
        with self.pass_start.stream:
            if saved:
                self._ours.load_state_dict(saved["loader"])
            self._batches = iter(self._ours)
        if saved and index:
            self.pass_start.stream.inner |= saved["stream"]

    def position(self) -> dict[str, Any]:
        with randomness.preserved(self.pass_start.stream.generators):
            state = self._ours.state_dict()
        return {
            **super().position(),
            "attributes": [],
            "loader": state,
            "stream": self.pass_start.stream.inner,
        }
