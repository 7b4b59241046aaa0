"""Trees back to Python state. Only the kinds listed here are ever built, whatever a file says."""

from __future__ import annotations

import base64
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format.encode import FACTORIES, GENERATORS, set_generator_state
from resumer.device import cuda
from resumer.errors import Damaged

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered": OrderedDict,
    "counter": lambda pairs: Counter(dict(pairs)),
}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

OnDTensor = Callable[[str, dict[str, Any], Callable[[], torch.Tensor]], Any]
"""Gets a DTensor's path, its description, and a function that gives the stored shard."""


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith(("qint", "quint")):
        raise Damaged(f"{name!r} is no dtype of this torch")
    return dtype


class Decoder:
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
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](self._pairs(payload))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self._decode(payload))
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
