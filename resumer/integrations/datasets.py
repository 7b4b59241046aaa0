"""Hugging Face datasets: which of its streams can go on from their `state_dict`, and how."""

from __future__ import annotations

import copy
from typing import Any

from resumer.snapshot import kinds
from resumer.training import extensions
from resumer.training.data import reach
from resumer.training.data.batches import fingerprint
from resumer.training.data.own_position import OwnPosition
from resumer.training.state import randomness


def _layers(dataset: Any) -> list[Any]:
    """Return the stream's sources, maps and filters. A dataset that is no stream has none."""
    layers = [dataset._ex_iterable] if hasattr(dataset, "_ex_iterable") else []
    for layer in layers:  # It grows meanwhile.
        layers += getattr(layer, "ex_iterables", [])
        if hasattr(layer, "ex_iterable"):
            layers.append(layer.ex_iterable)
    return layers


@extensions.exact_state.register
def _exact_state(dataset: Any) -> bool | None:
    """Return False for a stream with a shuffle buffer. Its state leaves that out, so a resume would drop samples."""
    if not any(kinds.is_listed(base, ("datasets",)) for base in type(dataset).__mro__):
        return None
    layers = _layers(dataset)
    return bool(layers) and not any("BufferShuffled" in type(layer).__name__ for layer in layers)


@extensions.own_position.register
def _own_position(dataset: Any) -> OwnPosition | None:
    """Leave out a stream whose rows come from a generator: loading its state would run that from its start."""
    if not _exact_state(dataset):
        return None
    if any(hasattr(layer, "generate_examples_fn") for layer in _layers(dataset)):
        return None
    return _StreamPosition(dataset)


class _StreamPosition(OwnPosition):
    """The state of a stream that this process reads.

    A stream that has loaded its state maps its last chunk of rows again. So the state serves only while loading draws
    no random number, and all that the mapping functions can reach stays as it was.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._given_by_script = dataset._starting_state_dict
        maps = [layer for layer in _layers(dataset) if hasattr(layer, "function")]
        self._functions = {"maps": [(layer.function, layer.fn_kwargs) for layer in maps]}
        self._reach_at_start = self._read_reach()
        self._loaded: dict[str, Any] | None = None
        self._has_begun = False
        self._has_drawn = False

    def _read_reach(self) -> tuple[str, int]:
        generators = reach.generators(self._functions)
        return repr(reach.settings(self._functions)), fingerprint(randomness.states(generators))

    def get(self) -> dict[str, Any] | None:
        if not self._has_begun:
            return self._loaded
        if self._has_drawn or self._read_reach() != self._reach_at_start:
            return None
        return {"state": self._dataset.state_dict()}

    def before_iterating(self, saved: dict[str, Any]) -> None:
        self._loaded = saved
        self._dataset.load_state_dict(copy.deepcopy(saved["state"]))

    def fetched(self, *, has_drawn: bool) -> None:
        self._dataset.load_state_dict(self._given_by_script)  # Or every later pass would begin there too.
        self._has_begun = True
        self._has_drawn |= has_drawn
