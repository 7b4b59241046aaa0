"""Look into a batch, and fingerprint it to see whether a resume has given the same one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from resumer import files
from resumer.checkpoint.format import tensors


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
