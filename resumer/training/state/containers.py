"""Containers, dataclasses, tensors and arrays as tracked objects, with whatever is inside them."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.encode import GENERATORS, State, generator_state, set_generator_state
from resumer.errors import Refused
from resumer.training.state.base import Adapter, Guide, class_name, find_class, has_state

CLASS = "__class__"
"""A record is stored as a dict of its fields, with its class's name under this key."""

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_ARRAYS = (torch.Tensor, np.ndarray)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def is_record(value: object) -> bool:
    return type(value) in _NAMESPACES or (dataclasses.is_dataclass(type(value)) and not has_state(value))


def can_hold(value: object) -> bool:
    return isinstance(value, (dict, list, tuple, deque, set, *_ARRAYS)) or is_record(value)


class Container(Adapter):
    """Restored in place as far as the script had kept its objects, so that its other names for them stay good."""

    def __init__(self, name: str, target: Any, adapt: Callable[[str, Any], Adapter]) -> None:
        super().__init__(name, target)
        self._adapt = adapt

    def get(self) -> Any:
        return self._state(self.target, self.name)

    def set(self, value: Any) -> None:
        self.restore(value, Guide())

    def restore(self, value: Any, guide: Guide) -> None:
        target = self.target
        restored = (
            _copy_into(target, value)
            if isinstance(target, _ARRAYS)
            else self.merge(target, value, self.name, guide)
        )
        if restored is not target:
            raise Refused(f"{self.name} was saved with another type or shape. Undo that, or pass --fresh.")

    def classify(self, state: State, added: Iterable[str]) -> None:
        added = list(added)
        state.writable.update(added)
        for part in list(self.parts())[1:]:
            state.writable.difference_update(
                own := [name for name in added if name.startswith(f"{part.name}/")]
            )
            part.classify(state, own)

    def parts(self) -> Iterator[Adapter]:
        yield self
        for path, value in self._walk(self.target, self.name):
            if has_state(value):
                yield from self._adapt(path, value).parts()

    def holdings(self) -> Iterator[tuple[str, Any]]:
        for path, value in self._walk(self.target, self.name):
            if path != self.name:
                yield from self._adapt(path, value).holdings() if has_state(value) else [(path, value)]

    def _walk(self, value: Any, path: str) -> Iterator[tuple[str, Any]]:
        yield path, value
        for key, child in _children(value):
            yield from self._walk(child, f"{path}/{key}")

    def _state(self, value: Any, path: str) -> Any:
        if has_state(value):
            return self._adapt(path, value).get()
        states = {key: (child, self._state(child, f"{path}/{key}")) for key, child in _children(value)}
        changed = {key: state for key, (child, state) in states.items() if state is not child}
        if is_record(value):
            return {CLASS: class_name(type(value)), **_fields(value), **changed}
        return _with_items(value, changed) if changed else value

    def merge(self, live: Any, saved: Any, path: str, guide: Guide) -> Any:
        """`live` with the saved content where it may take it, else a new object."""
        if has_state(live):
            self._adapt(path, live).restore(saved, guide)
            return live
        replaced = path != self.name and guide.was_replaced(path)
        if type(saved) is dict and CLASS in saved:
            return self._merge_record(live, saved, path, guide, replaced)
        if isinstance(saved, _ARRAYS):
            return saved if replaced else _merge_array(live, saved, copy=guide.kept is not None)
        alike = type(live) is type(saved)
        old = dict(_children(live)) if alike else {}
        merged = {
            key: self.merge(old.get(key), each, f"{path}/{key}", guide) for key, each in _children(saved)
        }
        saved = _with_items(saved, merged) if merged else saved
        if type(saved) is tuple:
            return live if alike and path == self.name else saved
        if replaced or not alike:
            return saved
        if isinstance(live, GENERATORS):
            set_generator_state(live, generator_state(saved))
        elif isinstance(live, (list, deque)):
            live.clear()
            live.extend(saved)
        elif isinstance(live, set):
            live.clear()
            live.update(saved)
        elif isinstance(live, dict):
            live.clear()
            for key, each in saved.items():  # A Counter's `update` would add.
                live[key] = each
        else:
            return saved
        return live

    def _merge_record(self, live: Any, saved: dict[str, Any], path: str, guide: Guide, replaced: bool) -> Any:
        fields = {key: each for key, each in saved.items() if key != CLASS}
        alike = is_record(live) and (
            class_name(type(live)) == saved[CLASS] or _fields(live).keys() == fields.keys()
        )
        record, old = live, _fields(live) if alike else {}
        if replaced or not alike:
            kind = type(live) if alike else find_class(object, saved[CLASS])
            if kind not in _NAMESPACES and not dataclasses.is_dataclass(kind):
                raise Refused(
                    f"{path} was a {saved[CLASS]}, and the script has no such dataclass. Define it before the loop."
                )
            record = kind() if kind in _NAMESPACES else object.__new__(kind)
        for key, each in fields.items():
            object.__setattr__(record, key, self.merge(old.get(key), each, f"{path}/{key}", guide))
        return record


def _fields(record: Any) -> dict[str, Any]:
    """A dataclass may have gained attributes that are no fields."""
    names = [] if type(record) in _NAMESPACES else [each.name for each in dataclasses.fields(record)]
    return {
        **{name: getattr(record, name) for name in names if hasattr(record, name)},
        **getattr(record, "__dict__", {}),
    }


def _children(value: Any) -> list[tuple[Any, Any]]:
    """The keys and items that are more than a number or text."""
    if has_state(value):
        return []
    if is_record(value):
        value = _fields(value)
    elif not isinstance(value, (dict, list, deque)) and type(value) is not tuple:
        return []
    if set(map(type, value.values() if isinstance(value, dict) else value)) <= _PLAIN:
        return []
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return [(key, child) for key, child in pairs if type(child) not in _PLAIN]


def _with_items(container: Any, items: dict[Any, Any]) -> Any:
    result = list(container) if type(container) is tuple else copy.copy(container)
    for key, item in items.items():
        result[key] = item
    return tuple(result) if type(container) is tuple else result


def _merge_array(live: Any, saved: Any, *, copy: bool) -> Any:
    """A restore reads into a live tensor or array when it can. Then the two share their memory already."""
    if type(live) is not type(saved) or (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return saved
    if isinstance(live, np.ndarray):
        shared, can_take = np.may_share_memory(live, saved), live.flags.writeable
    elif live.layout != torch.strided or saved.layout != torch.strided:
        return saved
    else:
        copy |= sharded.is_dtensor(live)
        shared, can_take = live.data_ptr() == saved.data_ptr() != 0, 0 not in live.stride()
    return live if shared else _copy_into(live, saved) if copy and can_take else saved


def _copy_into(live: Any, saved: Any) -> Any:
    if getattr(saved, "shape", None) != live.shape or saved.dtype != live.dtype:
        return saved
    with torch.no_grad():
        if sharded.is_dtensor(live):
            sharded.local(live).copy_(sharded.local(saved))
        else:
            live[...] = saved
    return live
