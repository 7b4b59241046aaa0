"""Turn small values into bytes for other ranks, and back, with their types.

There is no pickle. Values are encoded as in a checkpoint, and only resumer's own records and errors are built beyond
that. msgspec cannot do this: unless the receiver names the type, it gives back tuples as lists, and records as dicts.
"""

from __future__ import annotations

import dataclasses
import json
import sys
from typing import Any

import torch
import torch.distributed as dist

from resumer.checkpoint.format.trees import Decoder, State, dtype_named
from resumer.errors import ResumerError
from resumer.rundir.enums import Text


def dumps(value: object) -> bytes:
    state = State()

    def call_that_builds(record: Any, path: str) -> Any:
        cls = OSError if isinstance(record, OSError) else type(record)
        arguments = [state.encode(part, path, call_that_builds) for part in _arguments(record)]
        return {"object": [cls.__module__, cls.__name__, arguments]}

    tree = state.encode(value, "", call_that_builds)
    tensors = {
        name: [tensor.tolist(), str(tensor.dtype).removeprefix("torch.")]
        for name, tensor in state.tensors.items()
    }
    return json.dumps([tree, tensors]).encode()


def loads(data: bytes) -> Any:
    """Return the value that `dumps` was given. Trailing spaces are padding."""
    tree, listed = json.loads(data)
    tensors = {
        name: torch.tensor(numbers, dtype=dtype_named(dtype), device="cpu")
        for name, (numbers, dtype) in listed.items()
    }
    decode = Decoder(tensors, lambda *_: None)
    decode.objects = lambda call: [_build(call[0], call[1], decode(call[2], "a message"))]
    return decode(tree, "a message")


def all_gather(value: object, device: torch.device) -> list[Any]:
    """Return every rank's value, as `torch.distributed.all_gather_object` would over the default group."""
    data = bytearray(dumps(value))
    longest = torch.tensor([len(data)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    sent = torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8).to(device)
    buffers = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(buffers, sent)
    return [loads(buffer.cpu().numpy().tobytes()) for buffer in buffers]


def _arguments(record: Any) -> list[Any]:
    """Return what `_build` needs for an enum member, an error, a dataclass, or a long list or set."""
    if isinstance(record, Text):
        return [record.value]
    if isinstance(record, OSError) and record.errno is not None:
        return [record.errno, record.strerror, record.filename]
    if isinstance(record, (OSError, ResumerError)):
        return [str(record)]
    if isinstance(record, (list, set)):
        return list(record)
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


def _build(module: str, name: str, arguments: list[Any]) -> Any:
    """Call the class of that name, if it is one that `_arguments` knows. Nothing is imported."""
    cls = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if cls is list or cls is set:
        return cls(arguments)
    if isinstance(cls, type):
        is_record = dataclasses.is_dataclass(cls) or issubclass(cls, (ResumerError, Text))
        if cls is OSError or (is_record and cls.__module__.startswith("resumer.")):
            return cls(*arguments)
    raise ResumerError(f"another rank sent a {module}.{name}, which is no record of resumer's.")
