"""Dataclasses to and from JSON files, with every field's type checked on the way in."""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from resumer.errors import Damaged
from resumer.rundir import files

T = TypeVar("T")


def write(path: Path, record: Any, *, sync: bool = True) -> None:
    files.replace(path, json.dumps(record, default=vars) + "\n", sync=sync)


def read(path: Path, kind: type[T]) -> T | None:
    data = files.read_json(path)
    return None if data is None else build(kind, data, path)


def build(kind: type[T], data: object, what: object) -> T:
    """Unknown fields are ignored and missing ones take their defaults, so records can grow."""
    try:
        return typing.cast(T, _reader(typing.cast(Any, kind))(data))
    except (TypeError, OverflowError) as error:
        raise Damaged(f"{what} is not a valid record: {error}") from None


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        inner = _reader(arguments[0])
        return lambda value: None if value is None else inner(value)
    if origin is list:
        item = _reader(arguments[0])
        return lambda value: [item(entry) for entry in _expect(value, list)]
    if origin is dict:
        item = _reader(arguments[1])
        return lambda value: {key: item(entry) for key, entry in _expect(value, dict).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda value: kind(
            **{k: readers[k](v) for k, v in _expect(value, dict).items() if k in readers}
        )
    if kind is float:
        return lambda value: float(value) if type(value) is int else _expect(value, float)
    return lambda value: _expect(value, kind)


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"found {type(value).__name__} in place of {kind.__name__}")
    return value
