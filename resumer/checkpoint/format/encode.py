"""Python state as JSON trees and named tensors. There is no pickle: other types go into a table of objects.

In a tree, JSON's scalars and lists stand for themselves. Anything else is `{kind: payload}`.
"""

from __future__ import annotations

import base64
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format import sharded
from resumer.errors import InputError

FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set, str)}
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

LONG = 2000
"""A longer sequence of more than plain values goes into the table of objects, which packs it."""

Fallback = Callable[[Any, str], Any]
"""Given a value that has no tree of its own, and its path: the tree that stands for it."""

PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset", torch.Size: "size"}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (
        generator.get_state(legacy=False)
        if isinstance(generator, np.random.RandomState)
        else generator.get_state()
    )


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


@dataclass
class State:
    """Tensors are contiguous views of live memory where possible: nothing is copied to make a State."""

    trees: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    optimizer_owned: set[str] = field(default_factory=set)
    """Tensors that only an optimizer's step is expected to change."""
    frozen: set[str] = field(default_factory=set)
    writable: set[str] = field(default_factory=set)
    """Tensors that a restore may read straight into."""
    distributed: dict[str, Any] = field(default_factory=dict)
    """The DTensors, by the name of their local shard."""
    from_device: set[str] = field(default_factory=set)
    """In a copy of another rank's state: the tensors that are on a device there."""
    written_by: dict[str, int] = field(default_factory=dict)
    """In one rank's own state: the tensors that another rank has too, and writes for both."""
    borrowed: set[str] = field(default_factory=set)
    """Tensors of named objects that the table of objects refers to as well."""
    _seen: dict[object, tuple[str, torch.Tensor]] = field(default_factory=dict)
    """By address. It holds each tensor, or a later one could get the same address and be taken for it."""
    _fallback: Fallback | None = None

    def add(self, name: str, value: object, fallback: Fallback | None = None) -> list[str]:
        """Add a value under this name, and return the names of the tensors that it has added."""
        before = len(self.tensors)
        try:
            self.trees[name] = self.encode(value, name, fallback)
        except RecursionError:
            raise InputError(f"{name} holds itself, so it cannot be stored.") from None
        return [added for added in list(self.tensors)[before:] if added.partition("/")[0] == name]

    def encode(self, value: object, path: str, fallback: Fallback | None = None) -> Any:
        """Return a value's tree, and add its tensors to this state."""
        outer = self._fallback
        self._fallback = fallback
        try:
            return self._encode(value, path)
        finally:
            self._fallback = outer

    def forget_ties(self) -> None:
        """Have what is added from here on refer to no earlier tensor, so that it can be read alone."""
        self._seen.clear()

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        is_long = kind in (list, deque, set) and len(value) > LONG
        if is_long and self._fallback and not set(map(type, value)) <= PLAIN:
            return self._fallback(value, path)
        if kind in _MAPPINGS:
            return {_MAPPINGS[kind]: self._pairs(value, path)}
        if kind is list:
            return self._items(value, path)
        if kind in _SEQUENCES:
            items = sorted(value, key=repr) if kind in (set, frozenset) else value
            return {_SEQUENCES[kind]: self._items(items, path)}
        return self._other(value, path)

    def _items(self, items: Any, path: str) -> list[Any]:
        return [
            item if type(item) in PLAIN else self._encode(item, f"{path}/{i}") for i, item in enumerate(items)
        ]

    def _pairs(self, mapping: Any, path: str) -> list[Any]:
        """Keys and values in turn, since JSON's own keys can only be text."""
        flat: list[Any] = []
        for key, value in mapping.items():
            flat.append(key if type(key) in PLAIN else self._encode(key, f"{path}/(a key)"))
            flat.append(value if type(value) in PLAIN else self._encode(value, f"{path}/{key}"))
        return flat

    def _other(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is sharded.Flat:
            return {"dtensor": [path, value.description(), self._tensor(value.local, path)]}
        if kind is defaultdict and value.default_factory in FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self._pairs(value, path)]}
        if kind is deque:
            return {"deque": [value.maxlen, self._items(value, path)]}
        if kind in (bytes, bytearray):
            return {kind.__name__: base64.b64encode(value).decode()}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind in (torch.dtype, torch.device):
            return {kind.__name__: str(value).removeprefix("torch.")}
        if isinstance(value, PurePath) and kind.__name__ == "PosixPath":
            return {"path": str(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
            raw = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
            name = self._store(torch.from_numpy(raw), path)
            return {"ndarray" if kind is np.ndarray else "scalar": [name, value.dtype.str, list(value.shape)]}
        if kind in GENERATORS:
            device = value.device.type if kind is torch.Generator else None
            return {"generator": [GENERATORS.index(kind), device, self._encode(generator_state(value), path)]}
        return self._unknown(value, path, f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""))

    def _unknown(self, value: Any, path: str, what: str) -> Any:
        if self._fallback:
            return self._fallback(value, path)
        raise InputError(f"{path} is {what}, which cannot be stored.")

    def _tensor(self, value: torch.Tensor, path: str) -> Any:
        kind = type(value)
        if kind is not torch.Tensor and kind is not torch.nn.Parameter:
            if sharded.is_dtensor(value):
                self.distributed[path] = value
                return {"dtensor": [path, sharded.describe(value), self._tensor(sharded.local(value), path)]}
            if torch.nn.parameter.is_lazy(value):
                raise InputError(
                    f"{path} is a lazy parameter. Run one batch through the model before tracking it."
                )
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return self._unknown(
                    value, path, f"a {kind.__qualname__}, a kind of tensor with its own storage"
                )
        tensor = value.detach()
        if tensor.is_sparse:
            parts = [
                self._tensor(tensor._indices(), f"{path}/i"),
                self._tensor(tensor._values(), f"{path}/v"),
            ]
            return {"sparse": [*parts, list(tensor.shape), tensor.is_coalesced()]}
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            return self._unknown(
                value, path, "a tensor that is quantized, nested, compressed or on the meta device"
            )
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        order = None
        if not tensor.is_contiguous():
            # Keep the order in memory (channels last, say): kernels are chosen by it.
            order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
            tensor = tensor.permute(order).contiguous()
        name = self._store(tensor, path)
        if order is None and not value.requires_grad and kind is torch.Tensor:
            return {"tensor": name}
        return {"tensor+": [name, order, value.requires_grad, isinstance(value, torch.nn.Parameter)]}

    def _store(self, tensor: torch.Tensor, path: str) -> str:
        """Tied tensors are stored once."""
        identity = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.device)
        if identity[0] and identity in self._seen:
            name = self._seen[identity][0]
            if path.startswith(".") and not name.startswith("."):
                self.borrowed.add(name)
            return name
        name = f"{path}#{len(self.tensors)}" if path in self.tensors else path
        self._seen[identity] = (name, tensor)
        self.tensors[name] = tensor
        return name
