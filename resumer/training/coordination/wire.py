"""Small values as bytes, for other ranks. There is no pickle: only plain values and resumer's own records are built."""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed as dist

from resumer.checkpoint.format.encode import PLAIN
from resumer.errors import ResumerError
from resumer.rundir.enums import Text

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}


def dumps(value: object) -> bytes:
    return json.dumps(_encode(value)).encode()


def loads(data: bytes) -> Any:
    """Trailing spaces are padding."""
    return json.loads(data, object_hook=_decode)


def all_gather(value: object, device: torch.device) -> list[Any]:
    """As `torch.distributed.all_gather_object`, over the default group."""
    data = bytearray(dumps(value))
    longest = torch.tensor([len(data)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    mine = torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8).to(device)
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return [loads(each.cpu().numpy().tobytes()) for each in everyones]


def _encode(value: Any) -> Any:
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is list:
        return _items(value)
    if kind is dict:
        return {"dict": [_items(value), _items(value.values())]}
    if kind in _COLLECTIONS.values():
        return {kind.__name__: _items(value)}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if kind is torch.dtype:
        return {"dtype": str(value).removeprefix("torch.")}
    if kind is torch.Tensor:
        return {"tensor": [value.tolist(), _encode(value.dtype)]}
    if isinstance(value, OSError):
        numbered = value.errno is not None
        return {
            "os error": _items([value.errno, value.strerror, value.filename] if numbered else [str(value)])
        }
    name = [kind.__module__, kind.__name__]
    if isinstance(value, Text):
        return {"record": [*name, [value.value]]}
    if isinstance(value, ResumerError):
        return {"record": [*name, [str(value)]]}
    return {"record": [*name, _items(getattr(value, each.name) for each in dataclasses.fields(value))]}


def _items(items: Any) -> list[Any]:
    return [each if type(each) in PLAIN else _encode(each) for each in items]


def _decode(tree: dict[str, Any]) -> Any:
    ((kind, payload),) = tree.items()
    match kind, payload:
        case "dict", [keys, values]:
            return dict(zip(keys, values, strict=True))
        case "path", text:
            return Path(text)
        case "dtype", name if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case "tensor", [numbers, dtype]:
            return torch.tensor(numbers, dtype=dtype, device="cpu")
        case "os error", arguments:
            return OSError(*arguments)
        case "record", [module, name, arguments]:
            return _record_class(module, name)(*arguments)
    return _COLLECTIONS[kind](payload)


def _record_class(module: str, name: str) -> Any:
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    ours = isinstance(found, type) and found.__module__.startswith("resumer.")
    if not ours or not (dataclasses.is_dataclass(found) or issubclass(found, (ResumerError, Text))):  # type: ignore[arg-type]
        raise ResumerError(f"another rank sent a {module}.{name}, which is no record of resumer's.")
    return found
