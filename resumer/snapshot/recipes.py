"""Store and rebuild the objects that cannot be made empty and then filled: by their names, or from their parts."""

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
"""How to make anew what belongs to a process, where a new one is as good as the old."""


_PICKLED_WHEN_NEW = (
    "tokenizers.Encoding",
    "tokenizers.AddedToken",
    "transformers.tokenization_utils_base.BatchEncoding",
)
_SUMMARY_WRITERS = ("torch.utils.tensorboard.writer.SummaryWriter", "tensorboardX.writer.SummaryWriter")


def can_remake(cls: type) -> bool:
    """Return whether an object can be stored though the walk skips it. pandas keeps its text in Arrow's arrays."""
    if cls in REMADE or kinds.is_listed(cls, _PICKLED_WHEN_NEW + _SUMMARY_WRITERS):
        return True
    return cls.__module__ == "pyarrow.lib" and not cls.__name__.endswith(("Table", "Batch"))


def is_parametrized(value: Any) -> bool:
    """Return whether this is one of the classes that torch makes for each module that gets a parametrization."""
    is_torchs = isinstance(value, type) and value.__module__ == parametrize.__name__
    return is_torchs and value.__name__.startswith("Parametrized")


class Unstorable(Exception):
    """A resume could not get this object again."""


def name_of(value: Any) -> list[str] | None:
    """Return an object's module and its name there, if those lead back to it."""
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
    """Return the object of this name. A module that the script had imported inside its loop is imported again."""
    if module == _FIRST_HOME:
        module = __name__
    try:
        return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError):
        cls = find_class(object, f"{module}.{name}")  # One that a function defines
    if cls is None:
        raise Unstorable(f"the script has no {module}.{name}")
    return cls


def of(value: Any) -> list[Any]:
    """Return an object's recipe: a function and its arguments, then its state and items, as in `__reduce_ex__`."""
    cls = type(value)
    if cls in REMADE:
        return [_remade, (cls.__name__, getattr(value, "name", None)), None, [], []]
    if kinds.is_listed(cls, _SUMMARY_WRITERS):
        settings = {
            name: part if type(part) in (*kinds.PLAIN, list) else None for name, part in vars(value).items()
        }
        return [_summary_writer, (cls, settings | {"log_dir": str(value.get_logdir())}), None, [], []]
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
        names = [name for name, member in vars(value).items() if type(member) is property]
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
        module = getattr(value, "__module__", cls.__module__)
        if by_name(module, recipe) is not value:
            raise Unstorable
        return [by_name, (module, recipe), None, [], []]
    if not _may_make(recipe[0], cls.__module__):
        raise Unstorable
    make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    return [make, arguments, state, list(items or ()), list(pairs or ())]


def build(module: str, make: Any, arguments: Any, state: Any, items: list[Any], pairs: list[Any]) -> Any:
    """Build an object from its recipe. `module` is that of the object's class."""
    if not _may_make(make, module):
        raise Unstorable(f"{make} makes no object of {module}")
    built = make(*arguments)
    if state is not None and hasattr(built, "__setstate__"):
        built.__setstate__(state)
    elif state is not None and make is _function:
        built.__dict__ = state  # It may be filled only later.
    elif state is not None:
        vars(built).update(state)
    for item in items:
        built.append(item)
    for key, item in pairs:
        built[key] = item
    return built


def _may_make(make: Any, module: str) -> bool:
    """Return whether a checkpoint may name this function to call. It may name only what extension types need."""
    if make in (*LINKING, _composite, _summary_writer, by_name, iter, reversed, getattr, copyreg.__newobj__):  # type: ignore[attr-defined]
        return True
    if isinstance(make, type):
        return kinds.of_class(make).kind in (Kind.NATIVE, Kind.LINK) and make is not types.FunctionType
    package = str(getattr(make, "__module__", None)).partition(".")[0]
    from_library = package not in sys.stdlib_module_names or package in ("re", "array")
    return from_library and package == module.partition(".")[0]


def _remade(class_name: str, name: str | None) -> Any:
    return next(make for cls, make in REMADE.items() if cls.__name__ == class_name)(name)


def _summary_writer(cls: Any, settings: dict[str, Any]) -> Any:
    """Return a TensorBoard writer that is closed. It opens a new file when it is next used."""
    if not kinds.is_listed(cls, _SUMMARY_WRITERS):
        raise Unstorable
    writer = object.__new__(cls)
    vars(writer).update(settings)
    return writer


def _finished_generator() -> Iterator[Any]:
    generator = (item for item in [None])
    generator.close()
    return generator


def _method(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def _composite(cls: Any, strides: tuple[int, ...], parts: dict[str, Any]) -> Any:
    """Build a tensor subclass around its inner tensors, as `torch.load` does."""
    shape, dtype = parts["<form>"]
    device = next(part.device for part in parts.values() if isinstance(part, torch.Tensor))
    tensor = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
    for name, part in parts.items():
        contents.set_attribute(tensor, name, part)
    return tensor


def _parametrized(base: Any, *names: str) -> type:
    """Have torch make the class of a module whose tensors of these names are parametrized."""
    module = object.__new__(base)
    torch.nn.Module.__init__(module)
    for name in names:
        module.register_buffer(name, torch.zeros(1))
        parametrize.register_parametrization(module, name, torch.nn.Identity())
    return type(module)


def _reference(target: Any) -> Any:
    """Return a weak reference to the target, or a dead one for None."""
    return weakref.ref(set() if target is None else target)


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    """Return the arguments from which `_function` builds a lambda or a nested function again."""
    code = function.__code__
    module = function.__globals__.get("__name__", "")
    for frame in frames.script_frames():
        shares_variables = set(code.co_freevars) & set(frame.f_code.co_cellvars)
        if shares_variables and any(inner is code for inner in nested(frame.f_code)):
            raise Unstorable  # A new closure would not share them with the running function.
    namesakes = _codes(module, code.co_name)
    number = next((number for number, other in enumerate(namesakes) if other is code), None)
    if number is None:
        raise Unstorable
    return module, code.co_name, number, function.__closure__, function.__defaults__, function.__kwdefaults__


def _function(module: str, name: str, number: int, closure: Any, defaults: Any, keywords: Any) -> Any:
    namespace = vars(importlib.import_module(module))
    function = types.FunctionType(_codes(module, name)[number], namespace, name, defaults, closure)
    function.__kwdefaults__ = keywords
    return function


def _codes(module: str, name: str) -> list[types.CodeType]:
    """Return all code of this name in a module, in the order of its lines."""
    running = [frame.f_code for frame in frames.script_frames() if frame.f_globals.get("__name__") == module]
    members = list(vars(sys.modules[module]).values()) if module in sys.modules else []
    for cls in [member for member in members if isinstance(member, type)]:
        members += vars(cls).values()
    functions = [inspect.unwrap(member) for member in members if type(member) is types.FunctionType]
    own = [function.__code__ for function in functions if getattr(function, "__module__", None) == module]
    by_id = {}
    for outer in (*running, *own):
        by_id.update({id(code): code for code in nested(outer) if code.co_name == name})
    return sorted(by_id.values(), key=lambda code: code.co_firstlineno)


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield this code, and all that is defined in it at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


LINKING = (_function, _method, _parametrized, _reference, _remade, _finished_generator)
"""The functions that only refer to their parts, so those may be filled later."""
