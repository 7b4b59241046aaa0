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
from resumer.training.data.pass_start import Holders, distinct
from resumer.training.data.streamed import Replaying
from resumer.training.state import randomness

MAX_DRAWS = 2000
READ_AHEAD = 4
TAKES_TURNS = (
    "the loader and training take turns at one random generator too often for a replay. "
    "Give the loader workers, or the dataset a generator of its own."
)


class Native(Replaying):
    """A pass of the script's own loader. `iterate` begins it, given its epoch, in place of the loader's `__iter__`."""

    def __init__(self, loader: Any, iterate: Callable[[int], Iterator[Any]] | None = None) -> None:
        super().__init__(loader)
        self._iterate = iterate or (lambda _: iter(loader))
        self._samplers = base.samplers_of(loader)
        # A library's sampler draws its order at the start. What a sample draws matters only for that sample.
        indexed = hasattr(type(self.dataset), "__getitem__") and not isinstance(self.dataset, IterableDataset)
        self._forgets_old_draws = indexed and not any(
            kinds.is_of_script(type(part)) for part in (loader, *self._samplers)
        )

    def open(self, context: Context, saved: Mapping[str, Any] | None) -> None:
        parts = (self.loader, self.dataset, *self._samplers)
        by_id = {id(part): part for part in parts if extensions.exact_state.ask(part) is None}
        holders = list(by_id.values())
        private = distinct({**context.tracked_generators, **randomness.find(holders, "data")})
        self._generators = {**randomness.GLOBAL, **private}
        self._holders = Holders(holders, saved)
        # The states that generators must have before a batch is fetched, by the number of that batch.
        self._draws: dict[int, dict[str, Any]] = dict(saved["draws"]) if saved else {}
        if saved:
            randomness.set_states(self._generators, saved["random"])
            if len(self._draws) >= MAX_DRAWS:
                context.reporter.unrestored(TAKES_TURNS)
        self._at_start = randomness.states(self._generators)
        self._batches = self._iterate(context.epoch)
        self._taken = 0
        self._after_fetch = randomness.states(self._generators)

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        super().begin(context, index, saved)
        if saved:
            randomness.set_states(self._generators, saved["now"])

    def start(self) -> dict[str, Any]:
        return {"random": self._at_start, "draws": self._draws, **self._holders.position}

    def position(self) -> dict[str, Any]:
        return {**super().position(), "now": randomness.states(self._generators)}

    def next_batch(self) -> Any:
        number = self._taken
        randomness.set_states(self._generators, self._draws.get(number, {}))
        before = randomness.states(self._generators)
        batch = next(self._batches, END)
        after = randomness.states(self._generators)
        # The generators that this fetch drew from, and that someone else had drawn from since the last.
        contested = {
            name: state
            for name, state in before.items()
            if not randomness.same(state, after[name]) and not randomness.same(state, self._after_fetch[name])
        }
        self._after_fetch = after
        self._taken = number + 1
        if contested and len(self._draws) < MAX_DRAWS:
            self._draws.setdefault(number, contested)
        if self._forgets_old_draws and number - READ_AHEAD in self._draws:
            self._forget_before(number - READ_AHEAD)
        return batch

    def _forget_before(self, number: int) -> None:
        """Drop the earlier states of the generators that this batch has a state for. The first batch keeps its own."""
        replaced = self._draws[number].keys()
        for earlier in [earlier for earlier in self._draws if 0 < earlier < number]:
            states = self._draws.pop(earlier)
            if not states.keys() <= replaced:
                self._draws[earlier] = {name: states[name] for name in states.keys() - replaced}
