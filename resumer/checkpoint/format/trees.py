"""Python state as JSON trees and named tensors, and back. There is no pickle: other types go into a table of objects.

In a tree, JSON's scalars and lists stand for themselves. Anything else is `{kind: payload}`.
"""

from __future__ import annotations

import base64
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format import sharded
from resumer.device import cuda
from resumer.errors import Damaged, InputError

FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set, str)}
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

LONG = 2000
"""A longer sequence of more than plain values goes into the table of objects, which packs it."""

Fallback = Callable[[Any, str], Any]
"""Given a value that has no tree of its own, and its path: the tree that stands for it."""

PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset", torch.Size: "size"}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}

_MAKE_SEQUENCE: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAKE_MAPPING: dict[str, Any] = {
    "dict": dict,
    "ordered": OrderedDict,
    "counter": lambda pairs: Counter(dict(pairs)),
}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

OnDTensor = Callable[[str, dict[str, Any], Callable[[], torch.Tensor]], Any]
"""Gets a DTensor's path, its description, and a function that gives the stored shard."""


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
        """Return keys and values in turn, since JSON's own keys can only be text."""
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
        """Add a tensor, and return its name. Tied tensors are stored once."""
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


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith(("qint", "quint")):
        raise Damaged(f"{name!r} is no dtype of this torch")
    return dtype


class Decoder:
    """Turns trees back into state. Only the kinds listed here are ever built, whatever a file says."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], on_dtensor: OnDTensor) -> None:
        self.tensors = tensors
        self.on_dtensor = on_dtensor
        self.objects: Callable[[Any], list[Any]] = lambda column: [None]
        """Gives the values of a column of the table of objects."""

    def __call__(self, tree: Any, name: str) -> Any:
        try:
            return self._decode(tree)
        except (
            KeyError,
            IndexError,
            TypeError,
            ValueError,
            AttributeError,
            RuntimeError,
            OverflowError,
        ) as error:
            raise Damaged(f"the stored state of {name} cannot be read: {error!r}") from None

    def _decode(self, tree: Any) -> Any:
        if type(tree) is list:
            return [self._decode(item) for item in tree]
        if type(tree) is not dict:
            return tree
        ((kind, payload),) = tree.items()
        if kind == "tensor":
            return self.tensors[payload]
        if kind in _MAKE_MAPPING:
            return _MAKE_MAPPING[kind](self._pairs(payload))
        if kind in _MAKE_SEQUENCE:
            return _MAKE_SEQUENCE[kind](self._decode(payload))
        return self._other(kind, payload)

    def _pairs(self, flat: list[Any]) -> list[tuple[Any, Any]]:
        items = self._decode(flat)
        # Interned, as the keys in a program's text are. A pickle of the same state then has the same bytes.
        keys = [sys.intern(key) if type(key) is str else key for key in items[::2]]
        return list(zip(keys, items[1::2], strict=True))

    def _other(self, kind: str, payload: Any) -> Any:
        match kind, payload:
            case "tensor+", [name, order, requires_grad, parameter]:
                tensor = self.tensors[name]
                tensor = tensor.permute([order.index(dim) for dim in range(len(order))]) if order else tensor
                if parameter:
                    return torch.nn.Parameter(tensor, requires_grad)
                return tensor.detach().requires_grad_(requires_grad)
            case "object", column:
                return self.objects(column)[0]
            case "dtensor", [path, description, shard]:
                return self.on_dtensor(path, description, lambda: self._decode(shard))
            case "sparse", [indices, values, shape, coalesced]:
                where, what = self._decode([indices, values])
                return torch.sparse_coo_tensor(
                    where, what, shape, is_coalesced=coalesced, check_invariants=True
                )
            case (("ndarray" | "scalar"), [name, dtype, shape]) if np.dtype(dtype).kind in "biufcSUMm":
                raw = self.tensors[name].numpy()
                array = raw.view(dtype).reshape(shape) if raw.size else np.empty(0, dtype).reshape(shape)
                return array if kind == "ndarray" else array[()]
            case "generator", [index, device, state]:
                return _generator(GENERATORS[index], device, self._decode(state))
            case "defaultdict", [factory, pairs]:
                return defaultdict(FACTORIES[factory], self._pairs(pairs))
            case "deque", [length, items]:
                return deque(self._decode(items), length)
            case (("bytes" | "bytearray"), text):
                return (bytes if kind == "bytes" else bytearray)(base64.b64decode(text))
            case (("complex" | "range"), numbers):
                return (complex if kind == "complex" else range)(*numbers)
            case "dtype", name:
                return dtype_named(name)
            case "device", name:
                return torch.device(name)
            case "path", text:
                return Path(text)
        raise ValueError(f"unknown kind {kind}")


def _generator(kind: type, device: str | None, state: Any) -> Any:
    generator: Any
    if kind is torch.Generator:
        if device != "cpu" and not cuda.count():
            return state  # Read on a machine with no such device, the bare state is all there can be.
        generator = torch.Generator(device)
    elif kind is random.Random:
        generator = kind()
    else:
        algorithm = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
        generator = kind(getattr(np.random, algorithm)())
    set_generator_state(generator, state)
    return generator
