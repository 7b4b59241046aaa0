"""Choose the adapter for a tracked object. Those for generators and containers are here."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from resumer.checkpoint.format.trees import GENERATORS, LONG, State, generator_state, set_generator_state
from resumer.errors import InputError, Refused
from resumer.snapshot.graph import is_atom
from resumer.snapshot.kinds import class_name, find_class
from resumer.snapshot.reader import NOT_STORED, put_elements
from resumer.training import extensions
from resumer.training.extensions import is_a
from resumer.training.state import fsdp
from resumer.training.state.base import Adapter, has_state
from resumer.training.state.modules import Model
from resumer.training.state.optimizers import Optimizer, Scheduler

__all__ = [
    "Adapter",
    "Container",
    "Generator",
    "Model",
    "Optimizer",
    "Scheduler",
    "adapt",
]
CLASS = "__class__"
"""A record is stored as a dict of its fields, with its class's name under this key."""

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_ARRAYS = (torch.Tensor, np.ndarray)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class Generator(Adapter):
    """A random generator of Python, NumPy or torch."""

    def get(self) -> Any:
        return generator_state(self.target)

    def set(self, value: Any) -> None:
        set_generator_state(self.target, value)


class Attributes(Adapter):
    """A well-known object that has no `state_dict`."""

    def __init__(self, name: str, target: Any, names: Iterable[str]) -> None:
        super().__init__(name, target)
        self.names = list(names)

    def get(self) -> Any:
        return {name: getattr(self.target, name) for name in self.names}

    def set(self, value: Any) -> None:
        for name in self.names:
            setattr(self.target, name, value[name])


class Whole(Adapter):
    """Any other object. The table of objects holds it, and restores it in place."""

    def get(self) -> Any:
        return self.target

    def set(self, value: Any) -> None:
        if value is not self.target:
            raise Refused(f"{self.name} was saved as another kind of object. Undo that, or pass --fresh.")


def adapt(name: str, target: Any) -> Adapter:
    """Return the adapter that saves and restores this object under this name."""
    known = extensions.adapter.ask(target, name)
    if isinstance(known, Adapter):
        return known
    if isinstance(target, nn.Module):
        return fsdp.FirstVersion(name, target) if fsdp.is_first_version(target) else Model(name, target)
    if isinstance(target, torch.optim.Optimizer):
        return Optimizer(name, target)
    if isinstance(target, GENERATORS):
        return Generator(name, target)
    if isinstance(target, torch.optim.lr_scheduler.LRScheduler):
        return Scheduler(name, target)
    if has_state(target):
        return Adapter(name, target)
    if can_hold(target):
        return Container(name, target)
    if is_a(target, "PowerSGDState"):
        return Attributes(name, target, (slot for slot in target.__slots__ if slot != "process_group"))
    if is_atom(target):
        raise InputError(
            f"{name} is a plain {type(target).__qualname__}, which cannot be restored in place.\n"
            "Leave it out: a variable that the loop changes is saved without being tracked."
        )
    return Whole(name, target)


# Containers, dataclasses, tensors and arrays, with whatever is inside them
def is_record(value: object) -> bool:
    """Return whether this is a namespace, or a dataclass without a `state_dict`."""
    return type(value) in _NAMESPACES or (dataclasses.is_dataclass(type(value)) and not has_state(value))


def can_hold(value: object) -> bool:
    """Return whether `Container` is the adapter for this object."""
    return isinstance(value, (dict, list, tuple, deque, set, *_ARRAYS)) or is_record(value)


class Container(Adapter):
    """Restores its target in place, so that the script's other names for its objects stay good."""

    def get(self) -> Any:
        return self._state(self.target, self.name)

    def restore(self, value: Any) -> None:
        self.set(value)

    def set(self, value: Any) -> None:
        if self.merge(self.target, value, self.name) is not self.target:
            raise Refused(f"{self.name} was saved with another type or shape. Undo that, or pass --fresh.")

    def classify(self, state: State, added: Iterable[str]) -> None:
        added = list(added)
        state.writable.update(added)
        for part in list(self.parts())[1:]:
            own = [name for name in added if name.startswith(f"{part.name}/")]
            state.writable.difference_update(own)
            part.classify(state, own)

    def parts(self) -> Iterator[Adapter]:
        yield self
        for path, value in _walk(self.target, self.name, set()):
            if has_state(value):
                yield from adapt(path, value).parts()

    def _state(self, value: Any, path: str) -> Any:
        """Return a value with each object in it that has a `state_dict` replaced by that."""
        if has_state(value):
            return adapt(path, value).get()
        states = {key: (child, self._state(child, f"{path}/{key}")) for key, child in _named_children(value)}
        changed = {key: state for key, (child, state) in states.items() if state is not child}
        if is_record(value):
            return {CLASS: class_name(type(value)), **_fields(value), **changed}
        return with_items(value, changed) if changed else value

    def merge(self, live: Any, saved: Any, path: str) -> Any:
        """Fill `live` with the saved content and return it. If it cannot take that, return a new object."""
        if saved is live or saved is NOT_STORED:
            return live
        if has_state(live):
            adapt(path, live).restore(saved)
            return live
        if type(saved) is dict and CLASS in saved:
            return self._merge_record(live, saved, path)
        if isinstance(saved, _ARRAYS):
            return _merge_array(live, saved)
        if is_record(saved):  # The table of objects has made it.
            return saved
        alike = type(live) is type(saved)
        old = dict(children(live)) if alike else {}
        merged = {key: self.merge(old.get(key), child, f"{path}/{key}") for key, child in children(saved)}
        saved = with_items(saved, merged) if merged else saved
        if type(saved) is tuple:
            return live if alike and (path == self.name or all(map(operator.is_, live, saved))) else saved
        if not alike:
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
            for key, value in saved.items():  # A Counter's `update` would add.
                live[key] = value
        else:
            return saved
        return live

    def _merge_record(self, live: Any, saved: dict[str, Any], path: str) -> Any:
        fields = {key: value for key, value in saved.items() if key != CLASS}
        alike = is_record(live) and (
            class_name(type(live)) == saved[CLASS] or _fields(live).keys() == fields.keys()
        )
        record = live if alike else _empty_record(saved[CLASS], path)
        old = _fields(live) if alike else {}
        for key, value in fields.items():
            object.__setattr__(record, key, self.merge(old.get(key), value, f"{path}/{key}"))
        return record


def _empty_record(name: str, path: str) -> Any:
    cls = find_class(object, name)
    if cls not in _NAMESPACES and not dataclasses.is_dataclass(cls):
        raise Refused(
            f"{path} was a {name}, and the script has no such dataclass. Define it before the loop."
        )
    return cls() if cls in _NAMESPACES else object.__new__(cls)


def _fields(record: Any) -> dict[str, Any]:
    """Return a record's fields, and any other attributes that it has gained."""
    names = [] if type(record) in _NAMESPACES else [field.name for field in dataclasses.fields(record)]
    return {
        **{name: getattr(record, name) for name in names if hasattr(record, name)},
        **getattr(record, "__dict__", {}),
    }


def _walk(value: Any, path: str, above: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield a value and all that is inside it, with their paths. `above` has the ids of its holders."""
    yield path, value
    if id(value) not in above:
        for key, child in _named_children(value):
            yield from _walk(child, f"{path}/{key}", above | {id(value)})


def _named_children(value: Any) -> list[tuple[Any, Any]]:
    """Return the children that get names. The items of a long sequence get none: the table of objects holds them."""
    return [] if type(value) in (list, deque) and len(value) > LONG else children(value)


def children(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and items of a container or record, without the items that are only a number or text."""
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


def with_items(container: Any, items: dict[Any, Any]) -> Any:
    """Return a copy of a container with these items in place of its own."""
    result = list(container) if type(container) is tuple else copy.copy(container)
    for key, item in items.items():
        result[key] = item
    return tuple(result) if type(container) is tuple else result


def _merge_array(live: Any, saved: Any) -> Any:
    if type(live) is not type(saved) or (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return saved
    if isinstance(live, np.ndarray):
        can_take = live.flags.writeable and not live.dtype.hasobject
    else:
        is_expanded = live.layout == torch.strided and 0 in live.stride() and live.numel()
        can_take = live.layout == saved.layout == torch.strided and not is_expanded
    if not can_take:
        return saved
    put_elements(live, saved)
    return live
