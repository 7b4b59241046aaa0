"""What an object holds directly: read and written without running any code of the script's."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from resumer.cpython import frames
from resumer.snapshot import kinds, links
from resumer.snapshot.kinds import Kind

ABSENT: Any = object()
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
"""A module's entries in these count as its own attributes, such as `_buffers:mask`."""
_SAVING_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
"""Training does not depend on these, and FSDP2 adds its own in every process."""


def is_special(name: str) -> bool:
    """Return whether this is one of Python's own names, such as `__file__`."""
    return name.startswith("__") and name.endswith("__")


class Scope:
    """The variables of one of the script's functions or modules, as the attributes of an object."""

    def __init__(self, name: str, namespace: dict[str, Any] | None = None) -> None:
        self.name = name
        self.namespace = namespace
        """Of a module."""
        self.frame: types.FrameType | None = None
        """Only while resumer looks. Kept for longer, a frame would keep its variables alive."""
        self.at_end = False
        self._live: set[str] | None = None
        """The variables that it could still read when it was last seen to run."""

    def variables(self) -> dict[str, Any]:
        if self.frame:
            found = frames.live_variables(self.frame, at_end=self.at_end)
            self._live = set(found)
        else:
            found = {k: v for k, v in (self.namespace or {}).items() if self._live is None or k in self._live}
        return {name: value for name, value in found.items() if not is_special(name)}

    def assign(self, name: str, value: object) -> None:
        if value is ABSENT:
            return
        if self.frame:
            frames.assign(self.frame, {name: value})
        elif self.namespace is not None:
            self.namespace[name] = value


def attributes(value: Any) -> dict[str, Any]:
    """Do not change the result: it may be the object's own dict."""
    cls = type(value)
    if issubclass(cls, Scope):
        return value.variables()  # type: ignore[no-any-return]
    known = kinds.of_class(cls)
    if known.kind is Kind.ARRAY:
        return _of_array(value)
    if known.kind is Kind.NAMESPACE:
        return _of_class(value) if issubclass(cls, type) else {}
    found: dict[str, Any] = object.__getattribute__(value, "__dict__") if known.has_dict else {}
    if known.link:
        return _of_link(value, known.link, found)
    if cls is types.CellType:
        return {} if value == types.CellType() else {"cell_contents": value.cell_contents}
    if issubclass(cls, torch.optim.Optimizer) and hasattr(found.get("step"), "_wrapped_by_lr_sched"):
        found = {name: each for name, each in found.items() if name != "step"}  # It only serves a warning.
    if known.is_wrapper:
        children = {f"_modules:{name}": each for name, each in found.get("_modules", {}).items()}
        return {name: found[name] for name in kinds.WRAPPED if name in found} | children
    if not (known.slots or known.hidden or issubclass(cls, (torch.nn.Module, torch.utils.data.DataLoader))):
        return found
    found = {name: each for name, each in found.items() if name not in known.hidden}
    for name, slot in known.slots:
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    if issubclass(cls, torch.nn.Module):
        if "ds_id" in found:
            found = {
                name: each for name, each in found.items() if not name.startswith(kinds.ADDED_TO_MODULES)
            }
        for name in (*_MODULE_PARTS, *_SAVING_HOOKS):
            found.pop(name, None)
        for part in _MODULE_PARTS:
            for name, each in vars(value).get(part, {}).items():
                found[f"{part}:{name}"] = each
    elif issubclass(cls, torch.utils.data.DataLoader):
        found.pop("_iterator", None)  # Its persistent workers
    return found


def _of_array(value: Any) -> dict[str, Any]:
    """Its elements are not among its attributes."""
    if isinstance(value, np.ndarray):
        return {}
    if torch.nn.parameter.is_lazy(value):
        return {"<form>": None, "requires_grad": value.requires_grad}
    found = {"requires_grad": value.requires_grad}
    if type(value) is torch.Tensor and value.is_leaf:  # A parameter's gradient is a component of its own.
        found["grad"] = value.grad
    if value.is_leaf and value._backward_hooks:
        found["_backward_hooks"] = value._backward_hooks
    if type(value).__module__.startswith("torch.distributed."):
        return found
    if kinds.is_composite(value):
        found |= {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    form = None if value.is_nested else (value.shape, value.dtype)
    return {"<form>": form, **found, **vars(value)}


def _of_class(cls: type) -> dict[str, Any]:
    if not kinds.is_of_script(cls):
        return {}
    found: dict[str, Any] = {"<bases>": cls.__bases__}
    for name, member in vars(cls).items():
        is_data = not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__")
        if type(member) in (staticmethod, classmethod):
            found[f"<{name}>"] = member.__func__
        elif is_data or kinds.of(member).link:
            found[name] = member
    return found


def _of_link(value: Any, link: links.Link, own: dict[str, Any]) -> dict[str, Any]:
    if type(value) is types.FunctionType and kinds.is_listed(value, kinds.NOT_SAVED_MODULES):
        return {}
    return link.read(value) | own if link.has_attributes else link.read(value)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """ABSENT removes it."""
    cls = type(owner)
    known = kinds.of_class(cls)
    part, _, key = name.partition(":")
    if issubclass(cls, Scope):
        owner.assign(name, value)
    elif known.link and name == links.STATE:
        if value is not ABSENT:
            known.link.write(owner, value)
    elif name == "<form>":
        _reshape(owner, value)
    elif name == "<defaults>":
        owner.__defaults__ = value
    elif name.startswith("<"):
        return  # It cannot change.
    elif known.kind is Kind.ARRAY and name in ("grad", "_backward_hooks"):
        setattr(owner, name, None if value is ABSENT else value)
    elif issubclass(cls, threading.local):
        _set_entry(vars(owner), name, value)
    elif part in _MODULE_PARTS and key:
        _set_entry(vars(owner).setdefault(part, {}), key, value)
    elif known.has_dict and known.kind in (Kind.OBJECT, Kind.LINK) and name not in dict(known.slots):
        _set_entry(object.__getattribute__(owner, "__dict__"), name, value)
    else:
        base: Any = type if issubclass(cls, type) else object
        base.__delattr__(owner, name) if value is ABSENT else base.__setattr__(owner, name, value)


def _set_entry(mapping: dict[str, Any], key: str, value: Any) -> None:
    if value is ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _reshape(tensor: Any, form: Any) -> None:
    if form is None:
        return
    if torch.nn.parameter.is_lazy(tensor):
        tensor.materialize(form[0], dtype=form[1])
    elif (tensor.shape, tensor.dtype) != form:
        tensor.data = tensor.new_zeros(form[0], dtype=form[1])


def fill(owner: Any, found: dict[str, Any]) -> None:
    """Give an object exactly these attributes."""
    for name in attributes(owner).keys() - found.keys():
        set_attribute(owner, name, ABSENT)
    if isinstance(owner, torch.nn.Module):
        for part in _MODULE_PARTS:
            vars(owner).setdefault(part, {})
        for name in _SAVING_HOOKS:
            vars(owner).setdefault(name, collections.OrderedDict())
    for name, value in found.items():
        set_attribute(owner, name, value)


def length(value: Any) -> int:
    container = kinds.of(value).container
    return container.__len__(value) if container else 0


def each_item(value: Any) -> Iterator[Any]:
    """Of a dict, its keys and values in turn."""
    container = kinds.of(value).container
    if container in kinds.DICTS:
        return itertools.chain.from_iterable(container.items(value))
    if container is None and type(value) is np.ndarray and value.dtype == object:
        return iter(value.flat)
    return iter(container.__iter__(value) if container else ())


def items(value: Any) -> list[Any]:
    found = list(each_item(value))
    if kinds.of(value).container in (set, frozenset) and set(map(type, found)) <= {str, bytes}:
        found.sort(key=repr)  # Their order differs between processes.
    return found


def set_items(owner: Any, found: Iterable[Any], *, clear: bool = True) -> None:
    container = kinds.of(owner).container
    if container is None:
        for index, item in enumerate(found):
            owner.flat[index] = item
        return
    if clear:
        container.clear(owner)
    if container is set:
        set.update(owner, found)
    elif container in (list, collections.deque):
        container.extend(owner, found)
    else:
        flat = iter(found)
        for key, item in zip(flat, flat, strict=True):
            container.__setitem__(owner, key, item)
            if container is collections.OrderedDict and type(key) is int and callable(item):
                RemovableHandle.next_id = max(RemovableHandle.next_id, key + 1)  # It may be a module's hook.
