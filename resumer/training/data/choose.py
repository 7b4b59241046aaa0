"""Pick the way to resume that fits a loader."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resumer.errors import InputError
from resumer.training import extensions
from resumer.training.data.base import Source
from resumer.training.data.indexed import Indexed
from resumer.training.data.native import Native
from resumer.training.data.streamed import Replayed, Stateful, state_is_exact
from resumer.training.state.base import has_state


def is_indexed(loader: Any) -> bool:
    """Return whether the loader iterates as DataLoader does, over a map-style dataset."""
    ordinary = (
        extensions.indexed.ask(loader) or getattr(type(loader), "__iter__", None) is DataLoader.__iter__
    )
    return bool(ordinary) and not isinstance(loader.dataset, IterableDataset)


def source_for(loader: Any, *, reseed: bool = True) -> Source:
    """Return the source for one pass over the loader."""
    if not isinstance(loader, Iterable):
        raise InputError(f"resumer needs a loader or another iterable, but got a {type(loader).__name__}.")
    if not reseed:
        return Native(loader)
    of_integration = extensions.source.ask(loader)
    if isinstance(of_integration, Source):
        return of_integration
    if is_indexed(loader):
        return Indexed(loader)
    return Stateful(loader) if has_state(loader) and state_is_exact(loader) else Replayed(loader)
