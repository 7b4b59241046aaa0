"""Turn small values into bytes for other ranks, and back, with their types.

There is no pickle: only plain values and resumer's own records are built. Anything but a plain value or a list is
sent as a JSON object whose one key names its kind. msgspec cannot do this: unless the receiver names the type, it
gives back tuples and sets as lists, and records as dicts.
"""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterable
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
    """Return the value that `dumps` was given. Trailing spaces are padding."""
    return json.loads(data, object_hook=_decode)


def all_gather(value: object, device: torch.device) -> list[Any]:
    """Return every rank's value, as `torch.distributed.all_gather_object` would over the default group."""
    data = bytearray(dumps(value))
    longest = torch.tensor([len(data)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    sent = torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8).to(device)
    buffers = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(buffers, sent)
    return [loads(buffer.cpu().numpy().tobytes()) for buffer in buffers]


def _encode(value: Any) -> Any:
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is list:
        return _encode_all(value)
    if kind is dict:
        return {"dict": [_encode_all(value), _encode_all(value.values())]}
    if kind in _COLLECTIONS.values():
        return {kind.__name__: _encode_all(value)}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if kind is torch.dtype:
        return {"dtype": str(value).removeprefix("torch.")}
    if kind is torch.Tensor:
        return {"tensor": [value.tolist(), _encode(value.dtype)]}
    if isinstance(value, OSError):
        arguments = [str(value)] if value.errno is None else [value.errno, value.strerror, value.filename]
        return {"os error": _encode_all(arguments)}
    return {"record": [kind.__module__, kind.__name__, _record_arguments(value)]}


def _encode_all(items: Iterable[object]) -> list[Any]:
    return [item if type(item) in PLAIN else _encode(item) for item in items]


def _record_arguments(record: Any) -> list[Any]:
    """Return the arguments from which the class of an enum member, an error or a dataclass builds it again."""
    if isinstance(record, Text):
        return [record.value]
    if isinstance(record, ResumerError):
        return [str(record)]
    return _encode_all(getattr(record, field.name) for field in dataclasses.fields(record))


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


def _record_class(module: str, name: str) -> type:
    """Return the class of that name, if it is one of resumer's dataclasses, errors or enums. Nothing is imported."""
    cls = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if (
        isinstance(cls, type)
        and cls.__module__.startswith("resumer.")
        and (dataclasses.is_dataclass(cls) or issubclass(cls, (ResumerError, Text)))
    ):
        return cls
    raise ResumerError(f"another rank sent a {module}.{name}, which is no record of resumer's.")
