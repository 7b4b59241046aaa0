"""Pick the way to resume that fits a loader, and fingerprint a batch to see whether that has worked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset

from resumer import files
from resumer.checkpoint.format import tensors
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


def leaves(value: Any, path: str = "") -> Iterable[tuple[str, Any]]:
    """Yield the tensors, numbers and text in nested containers, with their paths. Other objects are passed over."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        yield path, torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
    elif isinstance(value, (torch.Tensor, str, bytes, int, float)):
        yield path, value
    elif isinstance(value, Mapping):
        yield from _leaves_of_items(value.items(), path)
    elif isinstance(value, (list, tuple)):
        # The slice is a plain tuple: iterating over `Shares` itself would play the logical ranks.
        yield from _leaves_of_items(enumerate(value[:]), path)


def _leaves_of_items(items: Iterable[tuple[object, object]], path: str) -> Iterable[tuple[str, Any]]:
    for key, item in items:
        yield from leaves(item, f"{path}.{key}" if path else str(key))


def fingerprint(batch: object) -> int:
    """Return a digest of the numbers, text and plain dense tensors in a batch."""
    marks = []
    for _, leaf in leaves(batch):
        if not isinstance(leaf, torch.Tensor):
            marks.append(repr(leaf))
        elif type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            marks.append(repr(tensors.fingerprint_all({"": leaf.detach().cpu().contiguous()})))
    text = "".join(marks)
    for folder, marker in files.temporary().items():
        text = text.replace(folder, marker)
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
