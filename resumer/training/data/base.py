"""What a pass needs of its data, and what all kinds of data share."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from resumer.errors import Stopping
from resumer.training.records.reporter import Reporter

END = object()


@dataclass
class Workers:
    """Loader workers that outlive a pass. The loop has one of these, and so has each stream."""

    keep_streaming: bool
    """Whether an iterable dataset's persistent workers are kept. A run of format 1 starts them anew for each pass."""
    loaders: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    """For each loader of the script's that has them: what its source needs again in the next pass."""
    passes: weakref.WeakKeyDictionary[Any, list[dict[str, Any]]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """For each that is replayed: how its passes so far began, and how many batches they gave."""
    settings: weakref.WeakKeyDictionary[Any, dict[str, Any]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """For each: what its workers saw when they were started."""
    with_history: set[str] = field(default_factory=set)
    """The datasets, by class, whose workers remember earlier passes."""
    lost: set[str] = field(default_factory=set)
    """Those whose workers went with an earlier attempt."""


@dataclass(frozen=True)
class Context:
    """What a source is told when its pass begins."""

    rank: int
    world_size: int
    epoch: int
    number: int
    """How many passes the run began before this one."""
    tracked_generators: Mapping[str, Any]
    reporter: Reporter
    workers: Workers
    device_generators: Mapping[str, Any]
    """Those of the GPUs. A run of format 1 or 2 does not lend them to its loaders."""
    seed_source: random.Random | None = None
    """Gives the pass its seeds, in place of the global generators."""

    def skipped_one(self) -> None:
        """Call for each batch that a resume passes over."""
        self.reporter.page.beat()
        if self.reporter.page.stopping:
            raise Stopping


class Source:
    """One pass. This base only counts."""

    saves_itself = False
    """Whether the loader's own `state_dict` holds its position."""

    def __init__(self, length: int | None) -> None:
        self.length = length
        self.signature: dict[str, int | None] = {}
        """What must not change between a save and its resume."""
        self.loader: Any = None
        self._index = 0

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        """Get ready to fetch batch number `index`. `saved` is what `position` gave at that point."""
        self._index = index

    def position(self) -> dict[str, Any]:
        return {}

    def fetch(self) -> Any:
        """The next batch, or END."""
        self._index += 1
        return self._index - 1 if self.length is None or self._index <= self.length else END

    def close(self) -> None:
        pass


class Counting(Source):
    """The source of `run.steps`. It also ends once `goes_on` says so."""

    def __init__(self, numbers: range, goes_on: Callable[[], object] | None = None) -> None:
        super().__init__(None if goes_on else len(numbers))
        self._numbers = numbers
        self._goes_on = goes_on

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        """A script that has loaded a checkpoint of its own may count from there."""
        super().begin(context, index, saved)
        self._numbers = range(
            (saved or {}).get("first", self._numbers.start), self._numbers.stop, self._numbers.step
        )
        self.length = None if self._goes_on else len(self._numbers)

    def position(self) -> dict[str, Any]:
        return {"first": self._numbers.start}

    def fetch(self) -> Any:
        index = super().fetch()
        return END if index is END or (self._goes_on and not self._goes_on()) else self._numbers[index]


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def samplers_of(loader: Any) -> list[Any]:
    """A loader's samplers and those that they wrap, outermost first."""
    found: list[Any] = []
    layer = [loader]
    while layer:
        inner = (getattr(each, name, None) for each in layer for name in ("batch_sampler", "sampler"))
        layer = []
        for each in inner:
            if each is not None and not any(each is known for known in found):
                found.append(each)
                layer.append(each)
    return found


def set_epoch(loader: Any, epoch: int) -> None:
    for each in (loader, *samplers_of(loader), getattr(loader, "dataset", None)):
        if callable(getattr(each, "set_epoch", None)):
            each.set_epoch(epoch)  # type: ignore[union-attr]


def rebuilt(loader: Any, kind: Any = DataLoader, **changes: Any) -> Any:
    """A loader like the script's, with a generator of its own for the workers' seeds."""
    names = ("dataset", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn")
    names += ("multiprocessing_context", "prefetch_factor", "persistent_workers")  # type: ignore[assignment]
    return kind(
        **{name: getattr(loader, name) for name in names} | {"generator": torch.Generator()} | changes
    )
