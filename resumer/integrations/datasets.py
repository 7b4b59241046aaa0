"""Hugging Face datasets: which of its streams can go on from their `state_dict`."""

from __future__ import annotations

from typing import Any

from resumer.snapshot import kinds
from resumer.training import extensions


@extensions.exact_state.register
def _exact_state(dataset: Any) -> bool | None:
    """A stream leaves its shuffle buffer out of its state, and so would drop samples on a resume."""
    if not any(kinds.is_listed(base, ("datasets",)) for base in type(dataset).__mro__):
        return None
    layer = [getattr(dataset, "_ex_iterable", None)]
    known = layer[0] is not None
    while layer and known:
        known = not any("BufferShuffled" in type(each).__name__ for each in layer)
        inner = (
            getattr(each, "ex_iterables", None) or [getattr(each, "ex_iterable", None)] for each in layer
        )
        layer = [each for several in inner for each in several if each is not None]
    return known
