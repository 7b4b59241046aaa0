"""Arrays and tensors that share memory. After a restore they must still do so."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from resumer.snapshot import digests
from resumer.snapshot.graph import ObjectGraph
from resumer.snapshot.kinds import Kind

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Bases:
    """The arrays that a new one may be a view of: those of the index, and those that are stored already."""

    def __init__(self, index: ObjectGraph) -> None:
        self._index = index

    @functools.cached_property
    def _by_memory(self) -> dict[int, list[Any]]:
        found: dict[int, list[Any]] = {}
        for node in self._index.nodes:
            if node.kind is Kind.ARRAY and (key := _memory(value := node.get())):
                found.setdefault(key, []).append(value)
        return found

    def add(self, value: Any) -> None:
        if key := _memory(value):
            self._by_memory.setdefault(key, []).append(value)

    def of(self, value: Any) -> tuple[Any, list[Any]] | None:
        """The array that holds all of this one's bytes, and how this one lies in it."""
        trained = isinstance(value, torch.Tensor) and value.requires_grad
        for base in () if trained else self._by_memory.get(_memory(value), [])[:8]:
            offset = _start(value) - _start(base)
            if base is value or not _is_dense(base) or base.dtype != value.dtype or offset < 0:
                continue
            strides = _strides(value)
            reach = sum((length - 1) * stride for length, stride in zip(value.shape, strides, strict=True))
            if min(strides, default=0) >= 0 and offset + reach < base.nbytes:
                return base, [list(value.shape), strides, offset]
        return None

    def forms(self, values: list[Any]) -> list[Any]:
        """For each array what it must have in common with others to be stacked. None if it cannot be."""
        shared = self._by_memory
        if type(values[0]) is np.ndarray:
            return [
                (each.shape, each.dtype)
                if each.flags.c_contiguous and each.dtype.kind in "biufc" and _memory(each) not in shared
                else None
                for each in values
            ]
        return [
            (each.shape, each.dtype, each.device)
            if type(each) is torch.Tensor and (key := _memory(each)) and key not in shared and _is_bare(each)
            else None
            for each in values
        ]


def view(base: Any, shape: list[int], strides: list[int], offset: int) -> Any:
    """Strides and offset are in bytes."""
    if isinstance(base, np.ndarray):
        return np.ndarray(shape, base.dtype, base.reshape(-1).view(np.uint8), offset, strides)
    size = base.itemsize
    return base.detach().as_strided(
        shape, [each // size for each in strides], base.storage_offset() + offset // size
    )


def _is_bare(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.requires_grad and not vars(tensor)


def _memory(value: Any) -> int:
    """The same for all that share an allocation. 0 if that cannot be told."""
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        return 0 if value.dtype.hasobject else id(value)
    if type(value) not in _PLAIN_TENSORS or not digests.size_of(value):
        return 0
    return int(value.untyped_storage().data_ptr())


def _start(value: Any) -> int:
    return int(value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr())


def _strides(value: Any) -> list[int]:
    if isinstance(value, np.ndarray):
        return list(value.strides)
    return [stride * value.itemsize for stride in value.stride()]


def _is_dense(value: Any) -> bool:
    return bool(value.flags.c_contiguous if isinstance(value, np.ndarray) else value.is_contiguous())
