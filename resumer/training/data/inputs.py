"""What a sampler or a stream reads as it goes: random generators, counters and orders that others change too."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import IterableDataset

from resumer.training.data import base
from resumer.training.data.pass_start import distinct
from resumer.training.state import randomness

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


class Inputs:
    """The generators of a loader, and the objects whose attributes decide its order."""

    def __init__(self, loader: Any, holders: Sequence[Any]) -> None:
        own = randomness.find([loader.generator, *holders], "data")
        self.generators = {**randomness.GLOBAL, **distinct(own)}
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
                    _put_order(holder, name, _copied(value))


class Recorded:
    """An iterator that notes what others have changed of its inputs between two items, and can put that in again."""

    def __init__(
        self, inner: Iterator[Any], loader: Any, inputs: Inputs, records: Mapping[int, Saved]
    ) -> None:
        self._inner = inner
        self._generators = inputs.generators
        self._samplers = [sampler for sampler in base.samplers_of(loader) if hasattr(sampler, "__dict__")]
        self._draws_at_start = all(
            type(sampler) in _DRAWING_AT_START and getattr(sampler, "generator", None) is None
            for sampler in base.samplers_of(loader)
        )
        self.records = dict(records)
        """By the number of the item ahead of which the inputs were changed."""
        self.count = 0
        self._left: tuple[Saved, list[Saved]] | None = None

    @property
    def is_lost(self) -> bool:
        return len(self.records) >= MAX_RECORDS

    @property
    def may_draw(self) -> bool:
        """Return whether a later item may draw from a generator that others can reach. Reading those is slow."""
        return not (self._draws_at_start and self.count)

    def __iter__(self) -> Recorded:
        return self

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
        """Drop items whose records exist already. Raises StopIteration if there are fewer."""
        for _ in range(count):
            if self.count in self.records:
                self._put_in()
            next(self._inner)
            self.count += 1

    def _read(self) -> tuple[Saved, list[Saved]]:
        return randomness.states(self._generators if self.may_draw else {}), list(
            map(numbers_of, self._samplers)
        )

    def _put_in(self) -> None:
        record = self.records.get(self.count)
        if record:
            randomness.set_states(self._generators, record["random"])
            for sampler, numbers in zip(self._samplers, record["numbers"], strict=False):
                vars(sampler).update(numbers)


def numbers_of(holder: object) -> dict[str, Any]:
    return {name: value for name, value in getattr(holder, "__dict__", {}).items() if type(value) in _NUMBERS}


def _orders_of(holder: object) -> dict[str, Any]:
    """Return copies of the lists that a sampler or a stream may shuffle in place."""
    if isinstance(holder, data.Dataset) and not isinstance(holder, IterableDataset):
        return {}
    orders = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        if name not in ("data_source", "dataset") and _is_order(value):  # torch's samplers only count those.
            orders[name] = _copied(list(value.values()) if isinstance(value, dict) else value)
    return orders


def _put_order(holder: object, name: str, order: Any) -> None:
    live = vars(holder).get(name, ())
    if isinstance(live, dict):
        live.update(zip(list(live), order, strict=False))
    elif len(order) == len(live):
        live[:] = order
    else:
        vars(holder)[name] = order


def _copied(order: Any) -> Any:
    if type(order) is not list:
        return copy.deepcopy(order)
    return order.copy() if order and type(order[0]) in (int, str) else list(map(_copied, order))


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
