"""How to get an object again that cannot be made empty and then filled: by its name, or from its parts."""

from __future__ import annotations

import copyreg
import enum
import functools
import importlib
import inspect
import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils import parametrize

from resumer.cpython import frames
from resumer.snapshot import contents, digests, kinds
from resumer.snapshot.kinds import Kind, find_class

_FIRST_HOME = "resumer.training.state.changes.recipes"
"""Checkpoints name the functions of this module, so those keep their names. The first ones name it so."""

REMADE: dict[type, Callable[[Any], Any]] = {
    logging.Logger: logging.getLogger,
    logging.RootLogger: logging.getLogger,
    type(threading.Lock()): lambda _: threading.Lock(),
    type(threading.RLock()): lambda _: threading.RLock(),
}
"""What belongs to a process, and a new one is as good."""


_PICKLED_WHEN_NEW = (
    "tokenizers.Encoding",
    "tokenizers.AddedToken",
    "transformers.tokenization_utils_base.BatchEncoding",
)


def can_remake(cls: type) -> bool:
    """Return whether an object can be stored though the walk skips it. pandas keeps its text in Arrow's arrays."""
    if cls in REMADE or kinds.is_listed(cls, _PICKLED_WHEN_NEW):
        return True
    return cls.__module__ == "pyarrow.lib" and not cls.__name__.endswith(("Table", "Batch"))


def is_parametrized(value: Any) -> bool:
    """torch makes a class for each module that gets a parametrization."""
    is_its = isinstance(value, type) and value.__module__ == parametrize.__name__
    return is_its and value.__name__.startswith("Parametrized")


class Unstorable(Exception):
    """A resume could not get this object again."""


def name_of(value: Any) -> list[str] | None:
    """Its module and its name there, if those lead back to it."""
    if isinstance(value, types.ModuleType):
        return [value.__name__, ""]
    if is_parametrized(value) or (type(value) is types.FunctionType and "<" in value.__qualname__):
        return None
    if isinstance(value, enum.Enum):
        name = [type(value).__module__, f"{type(value).__qualname__}.{value._name_}"]
    else:
        name = [getattr(value, "__module__", None), getattr(value, "__qualname__", None)]  # type: ignore[list-item]
    if value is types.CellType:
        name = ["types", "CellType"]
    try:
        return name if name[0] in sys.modules and by_name(*name) is value else None
    except (Unstorable, AttributeError):
        return None


def by_name(module: str, name: str) -> Any:
    """A module that the script had imported inside its loop is imported again."""
    if module == _FIRST_HOME:
        module = __name__
    try:
        return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError):
        found = find_class(object, f"{module}.{name}")  # One that a function defines
    if found is None:
        raise Unstorable(f"the script has no {module}.{name}")
    return found


def of(value: Any) -> list[Any]:
    """A function and its arguments, then the object's state and items, as `__reduce_ex__` gives them."""
    cls = type(value)
    if cls in REMADE:
        return [_remade, (cls.__name__, getattr(value, "name", None)), None, [], []]
    if cls is types.FunctionType and kinds.is_listed(value, kinds.NOT_SAVED_MODULES):
        raise Unstorable
    if cls is types.FunctionType:
        return [_function, _function_parts(value), vars(value) or None, [], []]
    if kinds.is_finished_generator(value):
        return [_finished_generator, (), None, [], []]
    if cls is types.MethodType:
        return [_method, (value.__func__, value.__self__), None, [], []]
    if kinds.is_composite(value):
        parts = contents.attributes(value)
        return [_composite, (cls, value.stride(), parts), None, [], []]
    if is_parametrized(value):
        names = [name for name, each in vars(value).items() if type(each) is property]
        return [_parametrized, (value.__base__, *names), None, [], []]
    if cls in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return [cls, (), None, [], list(value.items())]
    if cls is weakref.ReferenceType:
        return [_reference, (value(),), None, [], []]
    try:
        recipe = digests.reduced(value)
    except Exception as error:
        raise Unstorable from error
    if isinstance(recipe, str):  # The only one of its kind, such as pandas.NA
        if by_name(module := getattr(value, "__module__", cls.__module__), recipe) is not value:
            raise Unstorable
        return [by_name, (module, recipe), None, [], []]
    if not _may_make(recipe[0], cls.__module__):
        raise Unstorable
    make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    return [make, arguments, state, list(items or ()), list(pairs or ())]


def build(module: str, make: Any, arguments: Any, state: Any, items: list[Any], pairs: list[Any]) -> Any:
    """`module` is that of the object's class."""
    if not _may_make(make, module):
        raise Unstorable(f"{make} makes no object of {module}")
    made = make(*arguments)
    if state is not None and hasattr(made, "__setstate__"):
        made.__setstate__(state)
    elif state is not None and make is _function:
        made.__dict__ = state  # It may be filled only later.
    elif state is not None:
        vars(made).update(state)
    for item in items:
        made.append(item)
    for key, item in pairs:
        made[key] = item
    return made


def _may_make(make: Any, module: str) -> bool:
    """A checkpoint names the function to call, so only those are allowed that an extension type has a use for."""
    if make in (*LINKING, _composite, by_name, iter, reversed, getattr, copyreg.__newobj__):  # type: ignore[attr-defined]
        return True
    if isinstance(make, type):
        return kinds.of_class(make).kind in (Kind.NATIVE, Kind.LINK) and make is not types.FunctionType
    package = str(getattr(make, "__module__", None)).partition(".")[0]
    from_library = package not in sys.stdlib_module_names or package in ("re", "array")
    return from_library and package == module.partition(".")[0]


def _remade(class_name: str, name: str | None) -> Any:
    return next(make for cls, make in REMADE.items() if cls.__name__ == class_name)(name)


def _finished_generator() -> Iterator[Any]:
    made = (each for each in [None])
    made.close()
    return made


def _method(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def _composite(cls: Any, strides: tuple[int, ...], parts: dict[str, Any]) -> Any:
    """Build a tensor subclass around its inner tensors, as `torch.load` does."""
    shape, dtype = parts["<form>"]
    device = next(part.device for part in parts.values() if isinstance(part, torch.Tensor))
    made = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
    for name, part in parts.items():
        contents.set_attribute(made, name, part)
    return made


def _parametrized(base: Any, *names: str) -> type:
    module = object.__new__(base)
    torch.nn.Module.__init__(module)
    for name in names:
        module.register_buffer(name, torch.zeros(1))
        parametrize.register_parametrization(module, name, torch.nn.Identity())
    return type(module)


def _reference(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    module = function.__globals__.get("__name__", "")
    for frame in frames.script_frames():
        shares_variables = set(code.co_freevars) & set(frame.f_code.co_cellvars)
        if shares_variables and any(each is code for each in nested(frame.f_code)):
            raise Unstorable  # A new closure would not share them with the running function.
    alike = _codes(module, code.co_name)
    number = next((number for number, each in enumerate(alike) if each is code), None)
    if number is None:
        raise Unstorable
    return module, code.co_name, number, function.__closure__, function.__defaults__, function.__kwdefaults__


def _function(module: str, name: str, number: int, closure: Any, defaults: Any, keywords: Any) -> Any:
    namespace = vars(importlib.import_module(module))
    made = types.FunctionType(_codes(module, name)[number], namespace, name, defaults, closure)
    made.__kwdefaults__ = keywords
    return made


def _codes(module: str, name: str) -> list[types.CodeType]:
    """All code of this name in a module, in the order of its lines."""
    running = [each.f_code for each in frames.script_frames() if each.f_globals.get("__name__") == module]
    members = list(vars(sys.modules[module]).values()) if module in sys.modules else []
    members += [each for cls in members if isinstance(cls, type) for each in vars(cls).values()]
    functions = [inspect.unwrap(each) for each in members if type(each) is types.FunctionType]
    own = [each.__code__ for each in functions if getattr(each, "__module__", None) == module]
    found = {id(code): code for outer in (*running, *own) for code in nested(outer) if code.co_name == name}
    return sorted(found.values(), key=lambda code: code.co_firstlineno)


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from nested(each)


LINKING = (_function, _method, _parametrized, _reference, _remade, _finished_generator)
