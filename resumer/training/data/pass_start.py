"""All that fixes the order of a pass, so that a resume can begin it again.

Samplers and datasets never draw from the stream that training uses. Loaders read ahead, so such draws would fall
at moments that a restart cannot repeat. Each pass draws a few seeds as it begins, and the data side gets a stream
of its own from those.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from resumer.checkpoint.format.encode import State
from resumer.errors import InputError
from resumer.snapshot.reader import refill
from resumer.training.data.base import Context
from resumer.training.state import randomness
from resumer.training.state.base import Adapter, has_state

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
        self._holders = Holders((holder for holder in holders if not is_torchs(holder)), saved)
        private = distinct({**context.tracked_generators, **own_generators})
        self.seeds: dict[str, int] = saved["seeds"] if saved else _draw_seeds(context, private)
        self.stream = randomness.PrivateStream({**randomness.GLOBAL, **private}, self.seeds)
        self.seed = randomness.derive(*(self.seeds[name] for name in randomness.GLOBAL))

    def position(self) -> dict[str, Any]:
        return {"seeds": self.seeds, **self._holders.position}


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


def distinct(generators: randomness.Generators) -> dict[str, Any]:
    """Return each generator once, in the place of its first name and under its last."""
    by_id = {id(generator): (name, generator) for name, generator in generators.items()}
    return dict(by_id.values())


class Holders:
    """What samplers and datasets held when a pass began. Given a saved position, it puts that back into them."""

    def __init__(self, holders: Iterable[Any], saved: Mapping[str, Any] | None) -> None:
        holders = [
            holder for holder in holders if hasattr(holder, "__weakref__") and hasattr(holder, "__dict__")
        ]
        first_orders = [as_built(holder, _orders) for holder in holders]
        if saved:
            for number, attributes in enumerate(saved["attributes"][: len(holders)]):
                _put_back(holders[number], saved.get("states", {}).get(number), attributes)
        changing = [_changing(holder, first) for holder, first in zip(holders, first_orders, strict=True)]
        states = {number: state for number, state in enumerate(map(_state_of, holders)) if state is not None}
        self.position = {"attributes": changing, "states": states}


def _put_back(holder: object, state: object, attributes: Mapping[str, Any]) -> None:
    """Give a holder its saved `state_dict`, if it had one, and then its saved attributes."""
    if state is not None:
        Adapter("", holder).set(copy.deepcopy(state))
    live = vars(holder)
    live.update({name: refill(live.get(name), value) for name, value in copy.deepcopy(attributes).items()})


def _changing(holder: object, first_orders: Mapping[str, int]) -> dict[str, Any]:
    """Return copies of a holder's counters, and of those lists of indices that a pass has shuffled in place."""
    return {
        name: copy.copy(value)
        for name, value in vars(holder).items()
        if type(value) is int or (_is_order(value) and _digest(value) != first_orders.get(name))
    }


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


def is_torchs(sampler: object) -> bool:
    """Return whether the object's class is one of torch's or torchdata's own."""
    return type(sampler).__module__.startswith(("torch.", "torchdata."))


def as_built(holder: object, describe: Callable[[object], dict[str, int]]) -> dict[str, int]:
    """Return `describe(holder)` from when it was first seen. A restarted script has that much without a checkpoint."""
    key = (id(holder), describe)
    if key not in _AS_BUILT:
        weakref.finalize(holder, _AS_BUILT.pop, key)
        _AS_BUILT[key] = describe(holder)
    return _AS_BUILT[key]


def _orders(holder: object) -> dict[str, int]:
    """Return a digest of each of the holder's lists of indices."""
    return {name: _digest(value) for name, value in vars(holder).items() if _is_order(value)}


def _is_order(value: object) -> bool:
    if type(value) is list:
        return bool(value) and all(type(item) is int for item in value)
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype == np.int64
    return type(value) is torch.Tensor and value.dim() == 1 and value.dtype == torch.int64 and value.is_cpu


def _digest(order: Any) -> int:
    if type(order) is list:
        return hash(tuple(order))
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(order).data)
