"""Read and write what an object holds directly, without running any code of the script's."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from resumer.cpython import frames, suspended
from resumer.snapshot import kinds, links
from resumer.snapshot.kinds import Kind

ABSENT: Any = object()
"""Stands for an attribute or variable that does not exist."""
_FOR = "for-loop-"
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

    def __init__(self, name: str = "", namespace: dict[str, Any] | None = None) -> None:
        self.name = name
        self.namespace = namespace
        """A module's globals. None for a function."""
        self.frame: types.FrameType | None = None
        """Set only while resumer looks. Kept for longer, a frame would keep its variables alive."""
        self.generator: Any = None
        """Set with `frame`, for a generator whose `for` statements count too."""
        self.at_end = False
        self.also_live: Set[str] = frozenset()
        self.only: Set[str] | None = None
        """If given, no other variable counts."""
        self._live: set[str] | None = None
        """The variables that it could still read when it was last seen to run."""

    def variables(self) -> dict[str, Any]:
        """Return the variables that the code may still read."""
        if self.frame:
            values = frames.live_variables(self.frame, at_end=self.at_end, also=self.also_live)
            values |= self._iterators()
            self._live = set(values) if self.only is None else values.keys() & self.only
        else:
            values = self.namespace or {}
        return {
            name: value
            for name, value in values.items()
            if (self._live is None or name in self._live) and not is_special(name)
        }

    def _iterators(self) -> dict[str, Any]:
        """Return a generator's iterators under names that no variable can have."""
        on_stack = enumerate(suspended.iterators(self.generator) if self.generator else ())
        return {f"{_FOR}{number}": iterator for number, iterator in on_stack}

    def assign(self, name: str, value: object) -> None:
        """Rebind a variable. One is never deleted, so ABSENT does nothing."""
        if value is ABSENT:
            return
        if self.generator and name.startswith(_FOR):
            suspended.replace_iterator(self.generator, int(name.removeprefix(_FOR)), value)
        elif self.frame:
            frames.assign(self.frame, {name: value})
        elif self.namespace is not None:
            self.namespace[name] = value


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that count as an object's state. Do not change the result: it may be its own dict."""
    cls = type(value)
    if issubclass(cls, Scope):
        return value.variables()  # type: ignore[no-any-return]
    known = kinds.of_class(cls)
    if known.kind is Kind.ARRAY:
        return _array_attributes(value)
    if known.kind is Kind.NAMESPACE:
        return _class_attributes(value) if issubclass(cls, type) else {}
    own: dict[str, Any] = object.__getattribute__(value, "__dict__") if known.has_dict else {}
    if known.link:
        return _link_attributes(value, known.link, own)
    if cls is types.CellType:
        return {} if value == types.CellType() else {"cell_contents": value.cell_contents}
    if issubclass(cls, torch.optim.Optimizer) and hasattr(own.get("step"), "_wrapped_by_lr_sched"):
        own = {name: part for name, part in own.items() if name != "step"}  # It only serves a warning.
    if issubclass(cls, collections.defaultdict):  # It may count, as `itertools.count().__next__` does.
        own = {**own, "<factory>": value.default_factory}
    if known.is_wrapper:
        children = {f"_modules:{name}": child for name, child in own.get("_modules", {}).items()}
        return {name: own[name] for name in kinds.WRAPPED if name in own} | children
    if not (known.slots or known.hidden or issubclass(cls, (torch.nn.Module, torch.utils.data.DataLoader))):
        return own
    own = {name: part for name, part in own.items() if name not in known.hidden}
    for name, slot in known.slots:
        with contextlib.suppress(AttributeError):
            own[name] = slot.__get__(value)
    if issubclass(cls, torch.nn.Module):
        return _module_attributes(value, own)
    if issubclass(cls, torch.utils.data.DataLoader):
        own.pop("_iterator", None)  # Its persistent workers
    return own


def _module_attributes(module: torch.nn.Module, own: dict[str, Any]) -> dict[str, Any]:
    """Return `own` with the module's parameters, buffers and children in place of the dicts that hold them."""
    if "ds_id" in own:
        own = {name: part for name, part in own.items() if not name.startswith(kinds.ADDED_TO_MODULES)}
    for name in (*_MODULE_PARTS, *_SAVING_HOOKS):
        own.pop(name, None)
    for part in _MODULE_PARTS:
        for name, member in vars(module).get(part, {}).items():
            own[f"{part}:{name}"] = member
    return own


def _array_attributes(array: Any) -> dict[str, Any]:
    """Return the attributes of a tensor or array. Its elements are not among them."""
    if isinstance(array, np.ndarray):
        own = {} if isinstance(array, np.memmap) else getattr(array, "__dict__", {})  # such as a mask
        return {"<shape>": json.dumps(array.shape), **own}
    if torch.nn.parameter.is_lazy(array):
        return {"<form>": None, "requires_grad": array.requires_grad}
    parts = {"requires_grad": array.requires_grad}
    if type(array) is torch.Tensor and array.is_leaf:  # A parameter's gradient is a component of its own.
        parts["grad"] = array.grad
    if array.is_leaf and array._backward_hooks:
        parts["_backward_hooks"] = array._backward_hooks
    if type(array).__module__.startswith("torch.distributed."):
        return parts
    if kinds.is_composite(array):
        parts |= {name: getattr(array, name) for name in array.__tensor_flatten__()[0]}
    form = None if array.is_nested else (array.shape, array.dtype)
    return {"<form>": form, "<order>": _order_in_memory(array), **parts, **vars(array)}


def _order_in_memory(tensor: torch.Tensor) -> str:
    """Return the dimensions from the widest stride to the narrowest, as JSON. It is empty for the usual order."""
    if (
        tensor.layout != torch.strided
        or tensor.is_nested
        or kinds.is_composite(tensor)
        or tensor.is_contiguous()
    ):
        return ""
    return json.dumps(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))


def _reorder(tensor: torch.Tensor, wanted: str) -> None:
    """Give a tensor this order in memory, such as channels last. Kernels are chosen by it."""
    if wanted != _order_in_memory(tensor):
        order = json.loads(wanted) if wanted else list(range(tensor.dim()))
        reordered = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
        tensor.data = reordered.copy_(tensor.data)


def _class_attributes(cls: type) -> dict[str, Any]:
    """Return the data and functions of one of the script's classes. A library's class has none that count."""
    if not kinds.is_of_script(cls):
        return {}
    members: dict[str, Any] = {"<bases>": cls.__bases__}
    for name, member in vars(cls).items():
        is_data = not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__")
        if type(member) in (staticmethod, classmethod):
            members[f"<{name}>"] = member.__func__
        elif is_data or kinds.of(member).link:
            members[name] = member
    return members


def _link_attributes(value: Any, link: links.Link, own: dict[str, Any]) -> dict[str, Any]:
    if type(value) is types.FunctionType and kinds.is_listed(value, kinds.NOT_SAVED_MODULES):
        return {}
    return link.read(value) | own if link.has_attributes else link.read(value)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set one of the attributes that `attributes` returns. ABSENT removes it."""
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
    elif name in _SETTERS:
        if value is not ABSENT:  # An older checkpoint lacks it.
            _SETTERS[name](owner, value)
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
        if value is ABSENT:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, value)


_SETTERS: dict[str, Callable[[Any, Any], None]] = {
    "<order>": _reorder,
    "<shape>": lambda array, shape: setattr(array, "shape", tuple(json.loads(shape))),
    "<defaults>": lambda function, defaults: setattr(function, "__defaults__", defaults),
    "<factory>": lambda mapping, factory: setattr(mapping, "default_factory", factory),
}


def _set_entry(mapping: dict[str, Any], key: str, value: Any) -> None:
    if value is ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _reshape(tensor: Any, form: tuple[torch.Size, torch.dtype] | None) -> None:
    """Give a tensor this shape and dtype in place. If they are new, its elements are lost."""
    if form is None:
        return
    shape, dtype = form
    if torch.nn.parameter.is_lazy(tensor):
        tensor.materialize(shape, dtype=dtype)
    elif (tensor.shape, tensor.dtype) != form:
        tensor.data = tensor.new_zeros(shape, dtype=dtype)


def fill(owner: Any, wanted: dict[str, Any]) -> None:
    """Give an object exactly these attributes."""
    for name in attributes(owner).keys() - wanted.keys():
        set_attribute(owner, name, ABSENT)
    if isinstance(owner, torch.nn.Module):
        for part in _MODULE_PARTS:
            vars(owner).setdefault(part, {})
        for name in _SAVING_HOOKS:
            vars(owner).setdefault(name, collections.OrderedDict())
    for name, value in wanted.items():
        set_attribute(owner, name, value)


def length(value: Any) -> int:
    """Return the length of a built-in container or of a subclass of one, and 0 for any other object."""
    container = kinds.of(value).container
    return container.__len__(value) if container else 0


def iter_items(value: Any) -> Iterator[Any]:
    """Iterate over a container's items. A dict gives its keys and values in turn."""
    container = kinds.of(value).container
    if container in kinds.DICTS:
        return itertools.chain.from_iterable(container.items(value))
    if container is None and type(value) is np.ndarray and value.dtype == object:
        return iter(value.flat)
    return iter(container.__iter__(value) if container else ())


def items(value: Any) -> list[Any]:
    """Return the items of `iter_items` as a list. A set of texts is sorted."""
    listed = list(iter_items(value))
    if kinds.of(value).container in (set, frozenset) and set(map(type, listed)) <= {str, bytes}:
        listed.sort(key=repr)  # Their order differs between processes.
    return listed


def set_items(owner: Any, new_items: Iterable[Any], *, clear: bool = True) -> None:
    """Fill a container in place, from items in the form that `items` returns."""
    container = kinds.of(owner).container
    if container is None:  # A NumPy array of objects
        for index, item in enumerate(new_items):
            owner.flat[index] = item
        return
    if clear:
        container.clear(owner)
    if container is set:
        set.update(owner, new_items)
    elif container in (list, collections.deque):
        container.extend(owner, new_items)
    else:
        flat = iter(new_items)
        for key, item in zip(flat, flat, strict=True):
            container.__setitem__(owner, key, item)
            if container is collections.OrderedDict and type(key) is int and callable(item):
                RemovableHandle.next_id = max(RemovableHandle.next_id, key + 1)  # It may be a module's hook.
