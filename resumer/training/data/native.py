"""Data under `reseed=False`: the script's own loader, drawing from the script's own generators.

A resume puts the generators back as they were when the pass began, and replays it. Training draws from them
too, between two batches. So wherever the loader drew after someone else had, their state is recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from resumer.snapshot import kinds
from resumer.training import extensions
from resumer.training.data import base
from resumer.training.data.base import END, Context
from resumer.training.data.pass_start import Holders
from resumer.training.data.streamed import Replaying
from resumer.training.state import randomness

MAX_DRAWS = 2000
READ_AHEAD = 4


class Native(Replaying):
    """`iterate` begins a pass, given its epoch. By default it is the loader's `__iter__`."""

    def __init__(self, loader: Any, iterate: Callable[[int], Iterator[Any]] | None = None) -> None:
        super().__init__(loader)
        self._iterate = iterate or (lambda _: iter(loader))
        self._samplers = base.samplers_of(loader)
        # A library's sampler draws its order at the start. What a sample draws matters only for that sample.
        indexed = hasattr(type(self.dataset), "__getitem__") and not isinstance(self.dataset, IterableDataset)
        self._forgets = indexed and not any(
            kinds.is_of_script(type(each)) for each in (loader, *self._samplers)
        )

    def open(self, context: Context, saved: Mapping[str, Any] | None) -> None:
        holders = [
            each
            for each in (self.loader, self.dataset, *self._samplers)
            if extensions.exact_state.ask(each) is None
        ]
        holders = list({id(each): each for each in holders}.values())
        found = {**context.tracked_generators, **randomness.find(holders, "data")}
        self._generators = {
            **randomness.GLOBAL,
            **dict({id(g): (name, g) for name, g in found.items()}.values()),
        }
        self._holders = Holders(holders, saved)
        self._draws: dict[int, dict[str, Any]] = dict(saved["draws"]) if saved else {}
        if saved:
            randomness.set_states(self._generators, saved["random"])
            if len(self._draws) >= MAX_DRAWS:
                context.reporter.unrestored(
                    "the loader and training take turns at one random generator too often for a replay. "
                    "Give the loader workers, or the dataset a generator of its own."
                )
        self._first = randomness.states(self._generators)
        self._batches, self._taken = self._iterate(context.epoch), 0
        self._left = randomness.states(self._generators)

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        super().begin(context, index, saved)
        if saved:
            randomness.set_states(self._generators, saved["now"])

    def start(self) -> dict[str, Any]:
        return {"random": self._first, "draws": self._draws, **self._holders.position}

    def position(self) -> dict[str, Any]:
        return {**super().position(), "now": randomness.states(self._generators)}

    def next_batch(self) -> Any:
        generators, draws, number = self._generators, self._draws, self._taken
        randomness.set_states(generators, draws.get(number, {}))
        before = randomness.states(generators)
        batch = next(self._batches, END)
        left, self._left, self._taken = self._left, randomness.states(generators), number + 1
        drawn = {
            name: state
            for name, state in before.items()
            if not randomness.same(state, self._left[name]) and not randomness.same(state, left[name])
        }
        if drawn and len(draws) < MAX_DRAWS:
            draws.setdefault(number, drawn)
        if self._forgets and number > READ_AHEAD:
            draws.pop(number - READ_AHEAD, None)
        return batch
