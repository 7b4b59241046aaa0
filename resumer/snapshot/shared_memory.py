"""Find the arrays and tensors that share memory, and make them share it again after a restore."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from resumer.snapshot import digests
from resumer.snapshot.graph import ObjectGraph
from resumer.snapshot.kinds import Kind

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Bases:
    """The arrays that a new one may be a view of: those of the graph, and those that are stored already."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._graph = graph

    @functools.cached_property
    def _by_memory(self) -> dict[int, list[Any]]:
        by_memory: dict[int, list[Any]] = {}
        for node in self._graph.nodes:
            array = node.get()
            key = _memory(array) if node.kind is Kind.ARRAY else 0
            if key:
                by_memory.setdefault(key, []).append(array)
        return by_memory

    def add(self, value: Any) -> None:
        key = _memory(value)
        if key:
            self._by_memory.setdefault(key, []).append(value)

    def of(self, value: Any) -> tuple[Any, list[Any]] | None:
        """Return the array that holds all of this one's bytes, and the shape, strides and offset of this one in it."""
        if isinstance(value, torch.Tensor) and value.requires_grad:
            return None
        for base in self._by_memory.get(_memory(value), [])[:8]:
            offset = _start(value) - _start(base)
            if base is value or not _is_dense(base) or base.dtype != value.dtype or offset < 0:
                continue
            strides = _strides(value)
            reach = sum((length - 1) * stride for length, stride in zip(value.shape, strides, strict=True))
            if min(strides, default=0) >= 0 and offset + reach < base.nbytes:
                return base, [list(value.shape), strides, offset]
        return None

    def forms(self, values: list[Any]) -> list[Any]:
        """Return what each array must have in common with others to be stacked, or None if it cannot be."""
        shared = self._by_memory
        form_of = _array_form if type(values[0]) is np.ndarray else _tensor_form
        return [form_of(value, shared) for value in values]


def _array_form(array: Any, shared: Container[int]) -> tuple[Any, ...] | None:
    is_plain = array.flags.c_contiguous and array.dtype.kind in "biufc"
    return (array.shape, array.dtype) if is_plain and _memory(array) not in shared else None


def _tensor_form(tensor: Any, shared: Container[int]) -> tuple[Any, ...] | None:
    key = _memory(tensor) if type(tensor) is torch.Tensor else 0
    if not key or key in shared or not tensor.is_contiguous() or tensor.requires_grad or vars(tensor):
        return None
    return tensor.shape, tensor.dtype, tensor.device


def view(base: Any, shape: list[int], strides: list[int], offset: int) -> Any:
    """Return a view of `base`. The strides and the offset are in bytes."""
    if isinstance(base, np.ndarray):
        return np.ndarray(shape, base.dtype, base.reshape(-1).view(np.uint8), offset, strides)
    size = base.itemsize
    return base.detach().as_strided(
        shape, [stride // size for stride in strides], base.storage_offset() + offset // size
    )


def _memory(value: Any) -> int:
    """Return a key that is the same for all arrays that share an allocation, or 0 if that cannot be told."""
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
