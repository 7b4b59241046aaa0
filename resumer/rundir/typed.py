"""Dataclasses to and from JSON files, with every field's type checked on the way in."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from resumer.errors import Damaged
from resumer.rundir import files

T = TypeVar("T")


def write(path: Path, record: Any, *, sync: bool = True) -> None:
    files.replace(path, dumps(record), sync=sync)


def dumps(record: Any) -> str:
    # Not msgspec's own JSON, which has no NaN, and refuses paths that are not UTF-8.
    return json.dumps(record, default=vars) + "\n"


def read(path: Path, kind: type[T]) -> T | None:
    data = files.read_json(path)
    return None if data is None else build(kind, data, path)


def build(kind: type[T], data: object, what: object) -> T:
    """Build a record from JSON's values.

    Unknown fields are ignored and missing ones take their defaults, so records can grow.
    """
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, OverflowError) as error:
        raise Damaged(f"{what} is not a valid record: {error}") from None
