"""The state that decides a loader's next batches: that of its samplers, and that of the process that loads.

`OrderState` is what the samplers read: random generators, counters and lists of indices. Training may change those
between two batches, which `RecordedIterator` notes.

`LoadingState` is what loading a batch changes: random generators, and numbers in the dataset and its transforms. A
worker sends it along with each batch, so that a resume can start the worker from there. If loading changes anything
else, such as a cache or a list of recent samples, the state is not whole, and the pass is replayed.
"""

from __future__ import annotations

import copy
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from resumer.checkpoint.format.trees import GENERATORS
from resumer.errors import Refused
from resumer.ipc.status_page import RankStatus
from resumer.snapshot.graph import name_of
from resumer.snapshot.kinds import Kind
from resumer.training.data import base, reach
from resumer.training.state import randomness

_MOST_OBJECTS = 50
_BEAT_BATCHES = 100
MAX_RECORDS = 2000
TAKES_TURNS = (
    "the loader and training take turns at one random generator too often for a replay. "
    "Give the loader workers, or the dataset a generator of its own."
)
_NUMBERS = (int, float, bool)
_DRAWING_AT_START = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
"""Unless they are given a generator, these use the global ones only for their first item."""

Saved = dict[str, Any]


class OrderState:
    """The generators of a loader, and the objects whose attributes decide its order."""

    def __init__(self, loader: Any, holders: Sequence[Any]) -> None:
        own = randomness.find([loader.generator, *holders], "data")
        self.generators = {**randomness.GLOBAL, **base.distinct(own)}
        self.holders = holders

    def get(self) -> Saved:
        attributes = [numbers_of(holder) | _orders_of(holder) for holder in self.holders]
        return {"random": randomness.states(self.generators), "attributes": attributes}

    def set(self, saved: Mapping[str, Any], *, with_orders: bool = True) -> None:
        """Go back to what `get` returned. A pass that is under way needs its orders left alone."""
        randomness.set_states(self.generators, saved["random"])
        for holder, attributes in zip(self.holders, saved["attributes"], strict=False):
            for name, value in attributes.items():
                if type(value) in _NUMBERS:
                    vars(holder)[name] = value
                elif with_orders:
                    _put_order(holder, name, copy_of_order(value))


class RecordedIterator:
    """Notes what others have changed of an `OrderState` between two items, and can put that in again."""

    def __init__(
        self, inner: Iterator[Any], loader: Any, state: OrderState, records: Mapping[int, Saved]
    ) -> None:
        self._inner = inner
        self._generators = state.generators
        self._samplers = [sampler for sampler in base.samplers_of(loader) if hasattr(sampler, "__dict__")]
        self._draws_at_start = all(
            type(sampler) in _DRAWING_AT_START and getattr(sampler, "generator", None) is None
            for sampler in base.samplers_of(loader)
        )
        self.records = dict(records)
        """By the number of the item ahead of which the state was changed."""
        self.count = 0
        self._left: tuple[Saved, list[Saved]] | None = None

    @property
    def is_lost(self) -> bool:
        return len(self.records) >= MAX_RECORDS

    @property
    def may_draw(self) -> bool:
        """Return whether a later item may draw from a generator that others can reach. Reading those is slow."""
        return not (self._draws_at_start and self.count)

    def __next__(self) -> Any:
        self._put_in()
        before, numbers = self._read()
        item = next(self._inner)
        left, left_numbers = self._left or ({}, numbers)
        after, _ = self._left = self._read()
        drawn = randomness.differing(before, after)
        contested = randomness.differing(drawn, left) if left else drawn
        if (contested or numbers != left_numbers) and not self.is_lost:
            self.records.setdefault(self.count, {"random": contested, "numbers": numbers})
        self.count += 1
        return item

    def skip(self, count: int) -> None:
        """Drop items whose records exist already, with signs of life."""
        page = RankStatus.of_this_rank()
        for done in range(count):
            if self.count in self.records:
                self._put_in()
            if next(self._inner, base.END) is base.END:
                raise Refused(
                    f"the script had taken {count} batches from a loader whose data now ends sooner.\n"
                    "Put the data back as it was, or pass --fresh to start a new run."
                )
            self.count += 1
            if done % _BEAT_BATCHES == 0:
                page.beat()

    def _read(self) -> tuple[Saved, list[Saved]]:
        generators = self._generators if self.may_draw else {}
        return randomness.states(generators), [numbers_of(sampler) for sampler in self._samplers]

    def _put_in(self) -> None:
        record = self.records.get(self.count)
        if record:
            randomness.set_states(self._generators, record["random"])
            for sampler, numbers in zip(self._samplers, record["numbers"], strict=False):
                vars(sampler).update(numbers)


def numbers_of(holder: object) -> dict[str, Any]:
    """Return the attributes that are plain numbers."""
    return {name: value for name, value in getattr(holder, "__dict__", {}).items() if type(value) in _NUMBERS}


def _orders_of(holder: object) -> dict[str, Any]:
    """Return copies of the lists that a sampler or a stream may shuffle in place."""
    if base.is_map_style(holder):
        return {}
    orders = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        if name not in ("data_source", "dataset") and _is_order(value):  # torch's samplers only count those.
            orders[name] = copy_of_order(list(value.values()) if isinstance(value, dict) else value)
    return orders


def _put_order(holder: object, name: str, order: Any) -> None:
    live = vars(holder).get(name, ())
    if isinstance(live, dict):
        live.update(zip(list(live), order, strict=False))
    elif len(order) == len(live):
        live[:] = order
    else:
        vars(holder)[name] = order


def copy_of_order(order: Any) -> Any:
    """Return a deep copy, which for a list of indices or names is much faster than `copy.deepcopy`."""
    if type(order) is not list:
        return copy.deepcopy(order)
    return order.copy() if order and type(order[0]) in (int, str) else list(map(copy_of_order, order))


def _is_order(value: Any) -> bool:
    """Return whether it is a list of indices or names, or holds such lists, as buckets or classes do."""
    if isinstance(value, dict):
        return bool(value) and all(not isinstance(part, dict) and _is_order(part) for part in value.values())
    if type(value) is list:
        return bool(value) and (
            type(value[0]) in (int, str) or (type(value[0]) is list and _is_order(value[0]))
        )
    is_array = type(value) in (np.ndarray, torch.Tensor)
    return is_array and value.ndim == 1 and value.dtype in (np.int64, torch.int64)


class LoadingState:
    """Reads and sets what loading changes, in the process that loads. With `checks`, it finds out if that is all."""

    def __init__(self, dataset: object, collate: object, *, checks: bool) -> None:
        self._roots = {"dataset": dataset, "collate_fn": collate}
        nodes = reach.graph_of(self._roots).nodes
        own = {name_of(node.path): node.get() for node in nodes if issubclass(node.cls, GENERATORS)}
        self._own_generators = {
            name: one for name, one in own.items() if one not in randomness.GLOBAL.values()
        }
        self._generators = {**own, **randomness.GLOBAL}
        with_numbers = (node for node in nodes if node.kind is Kind.OBJECT and numbers_of(node.get()))
        self._objects = {
            name_of(node.path): node.get() for node in itertools.islice(with_numbers, _MOST_OBJECTS)
        }
        self._rest = self._read_rest() if checks else None
        self._batches = 0
        self._next_check = 1
        self.is_whole = True

    def get(self, *, with_global: bool = True) -> Saved:
        """Return the state. Leave out the global generators if training may draw from them before the next batch."""
        generators = self._generators if with_global else self._own_generators
        numbers = {name: numbers_of(owner) for name, owner in self._objects.items()}
        return {"random": randomness.states(generators), "numbers": numbers}

    def set(self, saved: Saved) -> None:
        randomness.set_states(self._generators, saved["random"])
        for name in saved["numbers"].keys() & self._objects.keys():
            vars(self._objects[name]).update(saved["numbers"][name])

    def loaded(self) -> None:
        """Call it after each batch. Hashing a dataset is slow, so the checks get ever rarer."""
        self._batches += 1
        if self._rest is not None and self.is_whole and self._batches == self._next_check:
            self._next_check *= 4
            self.is_whole = self._read_rest() == self._rest

    def _read_rest(self) -> dict[str, str]:
        carried = {
            f"{name}.{number}" for name, owner in self._objects.items() for number in numbers_of(owner)
        }
        settings = reach.settings(self._roots, but_unsaved=True)
        return {
            name: repr(value)
            for name, value in settings.items()
            if name not in carried and _is_something(value)
        }


def _is_something(value: object) -> bool:
    return value is not None and not (type(value) is list and not value)


@dataclass
class Parcel:
    """A batch on its way from a worker."""

    batch: Any
    worker: int
    state: bytes
    """Pickled, since a tensor would travel through shared memory. It never leaves the rank in this form."""
    is_whole: bool

    def pin_memory(self) -> Parcel:
        self.batch = pin_memory(self.batch)
        return self


class InWorker:
    """Stands in for a loader's `worker_init_fn` and `collate_fn`.

    A worker with an entry in `states` starts from that, and first loads and drops its `unfinished` batches.
    """

    def __init__(
        self, loader: Any, states: dict[int, Saved], unfinished: Sequence[tuple[int, Any]], *, checks: bool
    ) -> None:
        self._script_init: Callable[[int], None] | None = loader.worker_init_fn
        self._script_collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._states = states
        self._unfinished = unfinished
        self._checks = checks

    def start(self, worker: int) -> None:
        """Run in a new worker, in place of the script's `worker_init_fn`."""
        if self._script_init:
            self._script_init(worker)
        info: Any = get_worker_info()
        self._worker = worker
        self._carried = LoadingState(info.dataset, self._script_collate, checks=self._checks and worker == 0)
        if worker in self._states:
            self._carried.set(self._states[worker])
        for indices in (indices for owner, indices in self._unfinished if owner == worker):
            self._script_collate(
                _samples(info.dataset, indices) if self._is_batched else info.dataset[indices]
            )

    def collate(self, samples: Any) -> Parcel:
        """Make the batch with the script's `collate_fn`, and pack it with the worker's state."""
        batch = self._script_collate(samples)
        carried = self._carried
        carried.loaded()
        state = carried.get()
        state["random"] = {name: _without_tensor(value) for name, value in state["random"].items()}
        return Parcel(batch, self._worker, pickle.dumps(state), carried.is_whole)


def _samples(dataset: Any, indices: Any) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def _without_tensor(state: Any) -> Any:
    return state.numpy() if isinstance(state, torch.Tensor) else state


def unpacked(state: bytes | Saved) -> Saved:
    """Return a parcel's state as `LoadingState.set` takes it."""
    if not isinstance(state, bytes):
        return state
    saved: Saved = pickle.loads(state)
    for name, value in saved["random"].items():
        if isinstance(value, np.ndarray):
            saved["random"][name] = torch.from_numpy(value.copy())
    return saved
