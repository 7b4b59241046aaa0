"""All that fixes the order of a pass, so that a resume can begin it again: seeds, samplers' attributes and counters.

With `reseed=True`, samplers and datasets never draw from the stream that training uses. Loaders read ahead, so such
draws would fall at moments that a restart cannot repeat. Each pass draws a few seeds as it begins, and the data side
gets a stream of its own from those.

The waypoint at the start of a loop has the attributes and counters too. But there is none for a pass of `run.stream`,
for the earlier passes of persistent workers, for a loader that is ignored, or in a checkpoint of format 1 or 2.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from resumer.checkpoint.format.trees import State
from resumer.errors import InputError
from resumer.snapshot.reader import refill
from resumer.training.data.base import Context, distinct, is_map_style, is_torchs
from resumer.training.data.loader_state import copy_of_order
from resumer.training.state import randomness
from resumer.training.state.base import Adapter, has_state

Counters = dict[str, dict[str, int]]
_AS_BUILT: dict[tuple[int, object], dict[str, int]] = {}


class PassStart:
    """A pass's seeds, the random stream made from them, and what its samplers held."""

    def __init__(
        self,
        context: Context,
        own_generators: randomness.Generators,
        holders: Iterable[Any],
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._held = held_at_start(context, (holder for holder in holders if not is_torchs(holder)), saved)
        private = distinct({**context.tracked_generators, **own_generators})
        self.seeds: dict[str, int] = saved["seeds"] if saved else _draw_seeds(context, private)
        self.stream = randomness.PrivateStream({**randomness.GLOBAL, **private}, self.seeds)
        self.seed = randomness.derive(*(self.seeds[name] for name in randomness.GLOBAL))

    def position(self) -> dict[str, Any]:
        return {"seeds": self.seeds, **self._held}


def _draw_seeds(context: Context, private: randomness.Generators) -> dict[str, int]:
    """Draw a new pass's seed for each global generator, and for each of the `private` ones."""
    seeds = {
        name: randomness.draw(context.seed_source or generator)
        for name, generator in randomness.GLOBAL.items()
    }
    # Read, but not moved: nothing would bring an untracked generator back to where it was.
    with randomness.preserved(private):
        for name, generator in private.items():
            seeds[name] = randomness.derive(randomness.draw(generator), context.number)
    return seeds


# What samplers and datasets hold


def held_at_start(
    context: Context, holders: Iterable[Any], saved: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return what samplers and datasets hold as a pass begins, having first put back what `saved` has of that."""
    holders = [holder for holder in holders if hasattr(holder, "__weakref__") and hasattr(holder, "__dict__")]
    describe = _orders_of_stream if context.is_stream else _orders
    first_orders = [_as_built(holder, describe) for holder in holders]
    if saved:
        for number, attributes in enumerate(saved["attributes"][: len(holders)]):
            _put_back(holders[number], saved.get("states", {}).get(number), attributes)
        for holder, orders in zip(holders, saved.get("names", ()), strict=False):
            _reorder_names(holder, orders)
    changing = []
    of_names = []
    for holder, first in zip(holders, first_orders, strict=True):
        shuffled = {name for name, digest in describe(holder).items() if digest != first.get(name)}
        kept = {name: value for name, value in vars(holder).items() if type(value) is int or name in shuffled}
        names = {name: value for name, value in kept.items() if _is_list_of(str, value)}
        changing.append({name: copy_of_order(value) for name, value in kept.items() if name not in names})
        of_names.append({name: _sorting_order(value) for name, value in names.items()})
    states = {number: state for number, state in enumerate(map(_state_of, holders)) if state is not None}
    return {"attributes": changing, "states": states, "names": of_names}


def _sorting_order(names: list[str]) -> list[int]:
    """Return the indices that sort the names. Those themselves may hold a secret, or a temporary folder."""
    return sorted(range(len(names)), key=names.__getitem__)


def _reorder_names(holder: object, orders: Mapping[str, list[int]]) -> None:
    """Bring each of a holder's lists of names into the order of which `_sorting_order` has given these indices."""
    for attribute, order in orders.items():
        names = vars(holder).get(attribute)
        if type(names) is list and len(names) == len(order):
            for index, name in zip(order, sorted(names), strict=True):
                names[index] = name


def _put_back(holder: object, state: object, attributes: Mapping[str, Any]) -> None:
    """Give a holder its saved `state_dict`, if it had one, and then its saved attributes."""
    if state is not None:
        Adapter("", holder).set(copy.deepcopy(state))
    live = vars(holder)
    live.update({name: refill(live.get(name), value) for name, value in copy.deepcopy(attributes).items()})


def _state_of(holder: Any) -> Any:
    """Return a copy of a holder's `state_dict`, or None if it has none that is needed and can be stored."""
    if not has_state(holder) or isinstance(holder, torch.utils.data.DataLoader) or is_torchs(holder):
        return None
    try:
        state = holder.state_dict()
        State().add("", state)
    except InputError:
        return None
    return copy.deepcopy(state)


def _orders(holder: object) -> dict[str, int]:
    """Return a digest of each of the holder's lists of indices, which a pass may shuffle in place."""
    return {name: _digest(value) for name, value in vars(holder).items() if _is_indices(value)}


def _orders_of_stream(holder: object) -> dict[str, int]:
    """Return the same, with lists of file names and of buckets. For a loop's pass, its waypoint has those."""
    attributes = {} if is_map_style(holder) else vars(holder)
    return _orders(holder) | {
        name: _digest(value) for name, value in attributes.items() if _is_names_or_buckets(value)
    }


def _is_indices(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype == np.int64
    if type(value) is torch.Tensor:
        return value.dim() == 1 and value.dtype == torch.int64 and value.is_cpu
    return _is_list_of(int, value)


def _is_names_or_buckets(value: Any) -> bool:
    if _is_list_of(list, value):
        return all(not bucket or _is_list_of(int, bucket) for bucket in value)
    return _is_list_of(str, value)


def _is_list_of(cls: type, value: object) -> bool:
    return type(value) is list and bool(value) and all(type(item) is cls for item in value)


def _digest(order: Any) -> int:
    if type(order) is not list:
        return xxhash.xxh3_64_intdigest(np.ascontiguousarray(order).data)
    is_nested = bool(order) and type(order[0]) is list
    return hash(tuple(map(_digest, order) if is_nested else order))


# The counters of a loader's parts. One such as WebDataset's `detshuffle` counts its passes, and shuffles by that.


def restore_counters(parts: Mapping[str, Any], counters: Counters) -> None:
    """Set the saved counters, having first noted what each part was built with."""
    for path in counters.keys() & parts.keys():
        _as_built(parts[path], _numbers)
        vars(parts[path]).update(counters[path])


def changed_counters(parts: Mapping[str, Any]) -> Counters:
    """Return the whole numbers that have changed since each part was first seen."""
    by_path: Counters = {}
    for path, part in parts.items():
        first = {} if is_torchs(part) else _as_built(part, _numbers)
        changed = {name: now for name, now in _numbers(part).items() if now != first.get(name, now)}
        if changed:
            by_path[path] = changed
    return by_path


@contextlib.contextmanager
def preserved_counters(parts: Mapping[str, Any]) -> Iterator[None]:
    """Put the counters back after the block."""
    before = [(part, _numbers(part)) for part in parts.values() if not is_torchs(part)]
    yield
    for part, numbers in before:
        now = _numbers(part)
        vars(part).update({name: was for name, was in numbers.items() if now.get(name, was) != was})


def _numbers(part: object) -> dict[str, int]:
    """Return the part's whole numbers, with those of its classes, since a counter may begin as one of those."""
    numbers = {}
    for owner in (*reversed(type(part).__mro__), part):
        numbers.update({name: value for name, value in vars(owner).items() if type(value) is int})
    return numbers


def _as_built(holder: object, describe: Callable[[object], dict[str, int]]) -> dict[str, int]:
    """Return `describe(holder)` from when it was first seen. A restarted script has that much without a checkpoint."""
    key = (id(holder), describe)
    if key not in _AS_BUILT:
        weakref.finalize(holder, _AS_BUILT.pop, key)
        _AS_BUILT[key] = describe(holder)
    return _AS_BUILT[key]
