"""What a pass needs of its data, and what all kinds of data share.

Samplers and datasets never draw from the stream that training uses. Loaders read ahead, so such draws
would fall at moments that a restart cannot repeat. Each pass draws a few seeds as it begins, and the data
side gets a stream of its own from those.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader

from resumer.training.reporter import Reporter
from resumer.training.state import randomness

END = object()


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


class Source:
    """One pass. This base is the source of `run.steps`, which only counts."""

    def __init__(self, length: int | None) -> None:
        self.length = length
        self.signature: dict[str, int | None] = {}
        """What must not change between a save and its resume."""
        self._turn = 0

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        """Get ready to fetch batch number `index`. `saved` is what `position` gave at that point."""
        self._turn = index

    def position(self) -> dict[str, Any]:
        return {}

    def fetch(self) -> Any:
        """The next batch, or END."""
        self._turn += 1
        return self._turn - 1 if self.length is None or self._turn <= self.length else END

    def close(self) -> None:
        pass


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


class PassStart:
    """All that fixes a pass's order: its seeds, and what its samplers had in their attributes."""

    def __init__(
        self,
        context: Context,
        own: Mapping[str, Any],
        holders: Iterable[Any],
        saved: Mapping[str, Any] | None,
    ) -> None:
        private = {**context.tracked_generators, **own}
        private = dict({id(generator): (name, generator) for name, generator in private.items()}.values())
        self.seeds: dict[str, int]
        if saved:
            self.seeds = saved["seeds"]
        else:
            self.seeds = {name: randomness.draw(each) for name, each in randomness.GLOBAL.items()}
            # Read, but not moved: nothing would bring an untracked generator back to where it was.
            with randomness.preserved(private):
                self.seeds |= {
                    n: randomness.derive(randomness.draw(g), context.number) for n, g in private.items()
                }
        self.stream = randomness.PrivateStream({**randomness.GLOBAL, **private}, self.seeds)
        self.seed = randomness.derive(*(self.seeds[name] for name in randomness.GLOBAL))
        self._holders = [
            each
            for each in holders
            if hasattr(each, "__weakref__") and hasattr(each, "__dict__") and not is_torchs(each)
        ]
        as_built = [_as_built(each) for each in self._holders]
        for holder, attributes in zip(self._holders, saved["attributes"] if saved else (), strict=False):
            vars(holder).update(attributes)
        # Counters are kept always, and a list of indices only once a pass has shuffled it in place.
        self._attributes = [
            {
                name: copy.copy(value)
                for name, value in vars(holder).items()
                if type(value) is int or (_is_order(value) and _digest(value) != fresh.get(name))
            }
            for holder, fresh in zip(self._holders, as_built, strict=True)
        ]

    def position(self) -> dict[str, Any]:
        return {"seeds": self.seeds, "attributes": self._attributes}


def is_torchs(sampler: object) -> bool:
    return type(sampler).__module__.startswith(("torch.", "torchdata."))


_AS_BUILT: dict[int, dict[str, int]] = {}


def _as_built(holder: object) -> dict[str, int]:
    """Digests of its lists of indices, from when it was first seen. A restarted script has those anyway."""
    if id(holder) not in _AS_BUILT:
        weakref.finalize(holder, _AS_BUILT.pop, id(holder))
        _AS_BUILT[id(holder)] = {name: _digest(v) for name, v in vars(holder).items() if _is_order(v)}
    return _AS_BUILT[id(holder)]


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
