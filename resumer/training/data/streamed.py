"""Data that can only be iterated: go on from its own `state_dict` if that is exact, else replay it."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resumer.errors import Refused
from resumer.training import adapters, randomness
from resumer.training.data import source
from resumer.training.data.source import END, Beginning, Context, Source

PROGRESS_SECONDS = 5.0


def has_state(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def state_is_exact(dataset: Any) -> bool:
    """A Hugging Face stream leaves its shuffle buffer out of its state, and so drops samples on a resume."""
    if not any(base.__module__.startswith("datasets.") for base in type(dataset).__mro__):
        return has_state(dataset)
    layer = [getattr(dataset, "_ex_iterable", None)]
    known = layer[0] is not None
    while layer and known:
        known = not any("BufferShuffled" in type(each).__name__ for each in layer)
        inner = (
            getattr(each, "ex_iterables", None) or [getattr(each, "ex_iterable", None)] for each in layer
        )
        layer = [each for several in inner for each in several if each is not None]
    return known


class Replayed(Source):
    def __init__(self, loader: Any) -> None:
        super().__init__(source.length_of(loader))
        self.loader, self.dataset = loader, getattr(loader, "dataset", loader)
        size = getattr(loader, "batch_size", None)
        self.signature = {
            "batch_size": size if type(size) is int else None,
            "dataset_length": source.length_of(self.dataset),
        }
        self._batches: Iterator[Any] = iter(())

    def begin(self, context: Context, turn: int, saved: Mapping[str, Any] | None) -> None:
        self.prepare(context, saved)
        loader = self.loader
        if (
            isinstance(loader, DataLoader)
            and isinstance(self.dataset, IterableDataset)
            and not adapters.is_a(loader, "DataLoaderAdapter")
        ):
            # Workers that lived through earlier passes would hold state that no replay can rebuild.
            loader = source.rebuilt(
                loader, batch_size=loader.batch_size, drop_last=loader.drop_last, persistent_workers=False
            )
            loader.generator.manual_seed(randomness.derive(self.beginning.seed, context.rank))
        with self.beginning.stream:
            self._batches = iter(loader)
            self._replay(context, turn)

    def prepare(self, context: Context, saved: Mapping[str, Any] | None) -> None:
        source.set_epoch(self.loader, context.epoch)
        holders = [self.dataset, *source.samplers_of(self.loader)]
        # The state of a library's stream is its own affair.
        holders = [each for each in holders if not type(each).__module__.startswith("datasets.")]
        own = randomness.find([getattr(self.loader, "generator", None), *holders], "data")
        alike = saved is None or (saved["signature"], saved["world_size"]) == (
            self.signature,
            context.world_size,
        )
        self.beginning = Beginning(
            context, own, holders, saved if alike or not saved else {**saved, "attributes": []}
        )
        self.world_size = context.world_size

    def _replay(self, context: Context, turn: int) -> None:
        told = time.monotonic()
        if turn:
            context.journal.tell(f"replaying {turn} batches, since this data cannot seek")
        for done in range(turn):
            if next(self._batches, END) is END:
                raise Refused(
                    f"rank {context.rank} had taken {turn} batches of this pass, but its data now ends after {done}.\n"
                    "Put the data back as it was, or pass --fresh to start a new run."
                )
            context.beat()
            if time.monotonic() - told > PROGRESS_SECONDS:
                told = time.monotonic()
                context.journal.tell(f"replayed {done + 1} of {turn} batches")

    def position(self) -> dict[str, Any]:
        return {**self.beginning.position(), "world_size": self.world_size}

    def fetch(self) -> Any:
        with self.beginning.stream:
            return next(self._batches, END)

    def close(self) -> None:
        self._batches = iter(())


_LOADERS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Stateful(Replayed):
    def begin(self, context: Context, turn: int, saved: Mapping[str, Any] | None) -> None:
        self.prepare(context, saved and {**saved, "attributes": []})
        self._ours = loader = self.loader
        if adapters.is_a(loader, "StatefulDataLoader"):
            if loader not in _LOADERS:
                dataset = _WithRandomState(self.dataset) if loader.num_workers else self.dataset
                names = ("batch_size", "drop_last", "snapshot_every_n_steps")
                _LOADERS[loader] = source.rebuilt(
                    loader, type(loader), dataset=dataset, **{n: getattr(loader, n) for n in names}
                )
            self._ours = _LOADERS[loader]
            self._ours.generator.manual_seed(randomness.derive(self.beginning.seed, context.rank))
        with self.beginning.stream:
            if saved:
                self._ours.load_state_dict(saved["loader"])
            self._batches = iter(self._ours)
        if saved and turn:
            self.beginning.stream.inner |= saved["stream"]

    def position(self) -> dict[str, Any]:
        with randomness.preserved(self.beginning.stream.generators):
            state = self._ours.state_dict()
        return {
            **super().position(),
            "attributes": [],
            "loader": state,
            "stream": self.beginning.stream.inner,
        }


class _WithRandomState(IterableDataset[Any]):
    """Adds a worker's global generators to the state that torchdata collects from it."""

    def __init__(self, inner: Any) -> None:
        vars(self)["inner"] = inner

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.inner)  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        return {"inner": self.inner.state_dict(), "random": randomness.states(randomness.GLOBAL)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.inner.load_state_dict(state["inner"])
        randomness.set_states(randomness.GLOBAL, state["random"])
