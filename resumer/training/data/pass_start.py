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


class PassStart:
    """A pass's seeds, the stream made from them, and what its samplers held."""

    def __init__(
        self,
        context: Context,
        own: Mapping[str, Any],
        holders: Iterable[Any],
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._holders = Holders((each for each in holders if not is_torchs(each)), saved)
        private = {**context.tracked_generators, **own}
        private = dict({id(generator): (name, generator) for name, generator in private.items()}.values())
        self.seeds: dict[str, int]
        if saved:
            self.seeds = saved["seeds"]
        else:
            self.seeds = {
                name: randomness.draw(context.seed_source or each) for name, each in randomness.GLOBAL.items()
            }
            # Read, but not moved: nothing would bring an untracked generator back to where it was.
            with randomness.preserved(private):
                self.seeds |= {
                    n: randomness.derive(randomness.draw(g), context.number) for n, g in private.items()
                }
        self.stream = randomness.PrivateStream({**randomness.GLOBAL, **private}, self.seeds)
        self.seed = randomness.derive(*(self.seeds[name] for name in randomness.GLOBAL))

    def position(self) -> dict[str, Any]:
        return {"seeds": self.seeds, **self._holders.position}


class Holders:
    """What samplers and datasets held when a pass began. Given a saved position, it puts that back into them."""

    def __init__(self, holders: Iterable[Any], saved: Mapping[str, Any] | None) -> None:
        holders = [each for each in holders if hasattr(each, "__weakref__") and hasattr(each, "__dict__")]
        built = [as_built(each, _orders) for each in holders]
        for number, attributes in enumerate(saved["attributes"][: len(holders)] if saved else ()):
            if saved and (state := saved.get("states", {}).get(number)) is not None:
                Adapter("", holders[number]).set(copy.deepcopy(state))
            live = vars(holders[number])
            live.update(
                {name: refill(live.get(name), each) for name, each in copy.deepcopy(attributes).items()}
            )
        # Counters are kept always, and a list of indices only once a pass has shuffled it in place.
        now = [
            {
                name: copy.copy(value)
                for name, value in vars(holder).items()
                if type(value) is int or (_is_order(value) and _digest(value) != fresh.get(name))
            }
            for holder, fresh in zip(holders, built, strict=True)
        ]
        states = {
            number: state for number, each in enumerate(holders) if (state := _state_of(each)) is not None
        }
        self.position = {"attributes": now, "states": states}


def _state_of(holder: Any) -> Any:
    if not has_state(holder) or isinstance(holder, torch.utils.data.DataLoader) or is_torchs(holder):
        return None
    try:
        State().add("", state := holder.state_dict())
    except InputError:
        return None
    return copy.deepcopy(state)


def is_torchs(sampler: object) -> bool:
    return type(sampler).__module__.startswith(("torch.", "torchdata."))


_AS_BUILT: dict[tuple[int, object], dict[str, int]] = {}


def as_built(holder: object, describe: Callable[[object], dict[str, int]]) -> dict[str, int]:
    """Its description from when it was first seen. A restarted script has that much without a checkpoint."""
    if (key := (id(holder), describe)) not in _AS_BUILT:
        weakref.finalize(holder, _AS_BUILT.pop, key)
        _AS_BUILT[key] = describe(holder)
    return _AS_BUILT[key]


def _orders(holder: object) -> dict[str, int]:
    """Digests of its lists of indices."""
    return {name: _digest(value) for name, value in vars(holder).items() if _is_order(value)}


def _is_order(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and all(type(each) is int for each in value)
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype == np.int64
    return type(value) is torch.Tensor and value.dim() == 1 and value.dtype == torch.int64 and value.is_cpu


def _digest(order: Any) -> int:
    if type(order) is list:
        return hash(tuple(order))
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(order).data)
