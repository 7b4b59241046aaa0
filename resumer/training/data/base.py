"""The `Source` that a pass takes its batches from, and the helpers that all kinds of source share."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from resumer.errors import Stopping
from resumer.training import extensions
from resumer.training.base.component import OpenPass
from resumer.training.records.reporter import Reporter

END = object()
"""What `Source.fetch` returns once the pass has no more batches."""

_PARTS_DEPTH = 5
_LONGEST_LIST = 256
_LOADER_OPTIONS = (
    "dataset",
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass
class Workers:
    """What is known of the loader workers that outlive a pass. The loop has one of these, and so has each stream."""

    keep_streaming: bool
    """An iterable dataset's persistent workers are kept. A run of format 1 starts them anew for each pass."""
    loaders: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    """What a source needs again in the next pass, by the script's loader."""
    passes: weakref.WeakKeyDictionary[Any, list[dict[str, Any]]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """How the passes so far began, and how many batches they gave, by the loader that is replayed."""
    settings: weakref.WeakKeyDictionary[Any, dict[str, Any]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """What the workers saw when they were started, by their loader."""
    with_history: set[str] = field(default_factory=set)
    """The datasets, by class, whose workers remember earlier passes."""
    lost: set[str] = field(default_factory=set)
    """The datasets, by class, whose workers went with an earlier attempt."""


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
    """The generators of the GPUs. A run of format 1 or 2 does not lend them to its loaders."""
    is_saved: Callable[[object], bool]
    """Tells whether checkpoints have what changes in an object, since it is older than this pass's own code."""
    time_limit: float | None
    """Of one attempt, in seconds."""
    is_stream: bool
    """The pass is one of `run.stream`. It begins at any moment, so no waypoint has the objects as they were then."""
    seed_source: random.Random | None
    """Gives the pass its seeds, in place of the global generators."""

    def skipped_one(self) -> None:
        """Show a sign of life, and raise Stopping if asked to stop. Call this for each batch that a resume skips."""
        self.reporter.page.beat()
        if self.reporter.page.stopping:
            raise Stopping


class Source:
    """Gives the batches of one pass, and can begin in the middle of it. This base class only counts."""

    saves_itself = False
    """The loader's own `state_dict` holds its position."""
    given: Any = None
    """What the script has handed over, of which `loader` may be a part. None for the source of a framework."""
    can_hold_loops = True
    """`position`, asked after a fetch, serves to fetch that batch again."""

    def __init__(self, length: int | None) -> None:
        self.length = length
        self.signature: dict[str, int | None] = {}
        """What must not change between a save and its resume."""
        self.loader: Any = None
        self.in_use: list[Any] = []
        """The iterators of torch's that this pass has been seen to draw from. See `seeking`."""
        self._index = 0

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        """Get ready to fetch batch number `index`. `saved` is what `position` gave at that point."""
        self._index = index

    def go_on_with(self, iterator: Iterator[Any]) -> None:
        """Take the rest of the pass from this iterator, which a restore has made in place of the given one."""

    def built(self) -> Any:
        """Return what the script has built for this pass. A resume has to build the same."""
        return self.given

    def has_stale_state(self) -> bool:
        """Return whether the loader's own state is that of the last pass, until this one's first batch."""
        return False

    def position(self) -> dict[str, Any]:
        """Return what `begin` needs to go on from here."""
        return {}

    def fetch(self) -> Any:
        """Return the next batch, or END."""
        self._index += 1
        return self._index - 1 if self.length is None or self._index <= self.length else END

    def close(self) -> None:
        """Let go of the loader's iterator."""


class Counting(Source):
    """The source of `run.steps`. It also ends once `goes_on` returns false."""

    def __init__(self, numbers: range, goes_on: Callable[[], object] | None = None) -> None:
        super().__init__(None if goes_on else len(numbers))
        self.numbers = numbers
        self._goes_on = goes_on

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        """Count from the saved start: a script that has loaded a checkpoint of its own may now give another."""
        super().begin(context, index, saved)
        if saved and "first" in saved:
            self.numbers = range(saved["first"], self.numbers.stop, self.numbers.step)
        self.length = None if self._goes_on else len(self.numbers)

    def position(self) -> dict[str, Any]:
        return {"first": self.numbers.start}

    def fetch(self) -> Any:
        index = super().fetch()
        if index is END or (self._goes_on and not self._goes_on()):
            return END
        return self.numbers[index]


def saved_position(source: OpenPass) -> dict[str, Any]:
    """Return what a checkpoint holds of a pass. `Source.begin` gets it back as `saved`."""
    return {"signature": source.signature, **source.position()}


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def is_map_style(dataset: object) -> bool:
    return isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset)


def iterates_plainly(loader: Any) -> bool:
    """Return whether its `__iter__` is DataLoader's, or that of torchdata's subclass, which behaves the same."""
    begin: Any = getattr(type(loader), "__iter__", None)
    is_torchdatas = extensions.is_a(loader, "StatefulDataLoader") and begin.__module__.startswith(
        "torchdata."
    )
    return is_torchdatas or begin is DataLoader.__iter__


def samplers_of(loader: object) -> list[Any]:
    """Return a loader's samplers and those that they wrap, outermost first."""
    samplers: list[Any] = []
    owners = [loader]
    for owner in owners:  # It grows meanwhile.
        for name in ("batch_sampler", "sampler"):
            sampler = getattr(owner, name, None)
            if sampler is not None and not any(sampler is known for known in samplers):
                samplers.append(sampler)
                owners.append(sampler)
    return samplers


def set_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on the loader, its samplers and its dataset, wherever there is one."""
    for part in (loader, *samplers_of(loader), getattr(loader, "dataset", None)):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)  # type: ignore[union-attr]


def rebuilt(loader: Any, kind: Any = DataLoader, **changes: Any) -> Any:
    """Return a loader like the script's but for `changes`, with a generator of its own for the workers' seeds."""
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    return kind(**{**options, "generator": torch.Generator(), **changes})


def is_torchs(sampler: object) -> bool:
    """Return whether the object's class is one of torch's or torchdata's own."""
    return type(sampler).__module__.startswith(("torch.", "torchdata."))


def distinct(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Return each generator once, in the place of its first name and under its last."""
    by_id = {id(generator): (name, generator) for name, generator in generators.items()}
    return dict(by_id.values())


def parts_of(loader: object) -> dict[str, Any]:
    """Return the loaders, datasets and filters that a loader is made of, by their paths. It is itself the first."""
    by_id: dict[int, tuple[str, Any]] = {}
    layer = [("loader", loader)]
    for _ in range(_PARTS_DEPTH):
        new = {id(part): (path, part) for path, part in layer if id(part) not in by_id and _is_open(part)}
        by_id |= new
        layer = []
        for path, part in new.values():
            if _yields_data(part):
                layer += _inside(path, part)
    return dict(by_id.values())


def _is_open(part: object) -> bool:
    """Return whether resumer may read and set the part's attributes. A library's stream keeps its own state."""
    plain = type(getattr(part, "__dict__", None)) is dict and hasattr(part, "__weakref__")
    return plain and extensions.exact_state.ask(part) is None


def _yields_data(value: object) -> bool:
    """Return whether it is a dataset or another iterable. An iterator does not count: it belongs to one pass."""
    return isinstance(value, Dataset) or (isinstance(value, Iterable) and not isinstance(value, Iterator))


def _inside(path: str, part: object) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that may be parts themselves, and the items of short lists, with their paths."""
    for name, value in vars(part).items():
        if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST:
            yield from ((f"{path}.{name}.{number}", item) for number, item in enumerate(value))
        elif _yields_data(value):
            yield f"{path}.{name}", value
