"""What an object leads to, read without running any code of the script's."""

from __future__ import annotations

import collections
import functools
import gc
import io
import itertools
import operator
import sys
import types
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from resumer.exactness import frames, liveness
from resumer.exactness.digests import GENERATORS, SCALARS

HARMLESS = (
    # Time, processes, files and output
    *("datetime", "time", "os", "posix", "threading", "_thread", "multiprocessing", "subprocess"),
    *("concurrent", "queue", "_queue", "socket", "signal", "tempfile", "contextlib", "weakref"),
    *("_weakrefset", "re", "uuid", "io", "_io", "csv", "_csv", "gzip", "zipfile", "tarfile"),
    *("sqlite3", "h5py", "fsspec", "typing", "argparse.ArgumentParser", "logging", "loguru"),
    *("structlog", "tqdm", "rich", "fastprogress", "progressbar", "alive_progress", "matplotlib"),
    *("wandb", "mlflow", "neptune", "comet_ml", "clearml", "aim", "tensorboard", "tensorboardX"),
    *("torch.utils.tensorboard", "torch.profiler", "torch.autograd.profiler", "torch.cuda"),
    *("torch.amp.autocast_mode", "torch.distributed.device_mesh", "torch.distributed.fsdp"),
    *("torch.distributed.algorithms", "torch._C"),
    *("torch.nn.parallel", "torch._dynamo"),  # The modules inside such wrappers are looked into.
    # What resumer, or its adapter for the framework, takes care of
    *("resumer", "lightning", "lightning_fabric", "accelerate", "datasets", "pyarrow", "tokenizers"),
    *("transformers.trainer", "transformers.trainer_callback", "transformers.training_args"),
    *("transformers.tokenization_utils_base", "transformers.integrations"),
)
"""Modules and classes whose objects are not looked into."""

ALL_ITEMS, SOME_ITEMS = 128, 16
"""Of a container with up to the first number of items all are looked into, and of a larger one the second."""

_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {"training"}
_ALWAYS_STATE = (torch.nn.Module, *GENERATORS)
_SEQUENCES = (list, tuple, collections.deque)


@dataclass(frozen=True)
class Kind:
    """What is known of a class."""

    script_file: str | None
    """Where the script defines it, if it does."""
    harmless: bool
    """It, or a base of it, is HARMLESS. Only the attributes that the script's own methods assign count then."""
    library_base: bool
    assigned: frozenset[str]
    methods: tuple[types.FunctionType, ...]
    slots: tuple[tuple[str, Any], ...]
    has_dict: bool


def kind_of(cls: Any) -> Kind:
    return _kind_of(cls)


@functools.cache
def _kind_of(cls: type) -> Kind:
    ours = [base for base in cls.__mro__ if _file_of(base)]
    members = [(name, member) for base in ours for name, member in vars(base).items()]
    methods = tuple(function for _, member in members if (function := _function_in(member)))
    dictionary = next((vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)), None)
    return Kind(
        script_file=_file_of(cls),
        harmless=issubclass(cls, io.IOBase)
        or any(_is_harmless(base) for base in cls.__mro__ if base not in ours),
        library_base=any(
            base not in ours and base.__module__ not in ("builtins", "typing", "abc") for base in cls.__mro__
        ),
        assigned=frozenset().union(*(liveness.names_used(each.__code__, "STORE_ATTR") for each in methods)),
        methods=methods,
        slots=tuple((name, member) for name, member in members if type(member) is types.MemberDescriptorType),
        has_dict=type(dictionary) in (types.GetSetDescriptorType, types.MemberDescriptorType),
    )


def _file_of(cls: type) -> str | None:
    module = sys.modules.get(cls.__module__)
    file = vars(module).get("__file__") if module else None
    if not frames.is_script_module(cls.__module__, file):
        return None
    functions = (function for member in vars(cls).values() if (function := _function_in(member)))
    files = (each.__code__.co_filename for each in functions if not each.__code__.co_filename.startswith("<"))
    return next((each for each in files if not frames.is_library_file(each)), file or cls.__module__)


def _function_in(member: object) -> types.FunctionType | None:
    function: Any = member.fget if type(member) is property else member
    if type(function) in (staticmethod, classmethod):
        function = function.__func__
    return unwrapped(function) if type(function) is types.FunctionType else None


def unwrapped(function: types.FunctionType) -> types.FunctionType:
    """What a decorator such as `torch.no_grad()` has wrapped."""
    for _ in range(8):
        if type(inner := vars(function).get("__wrapped__")) is not types.FunctionType:
            break
        function = inner
    return function


def _is_harmless(cls: type) -> bool:
    name = f"{cls.__module__}.{cls.__qualname__}."
    return name.startswith(tuple(f"{each}." for each in HARMLESS)) and not name.startswith(
        ("typing.Generic", "typing.Protocol")
    )


def fields(value: object, kind: Kind) -> dict[str, Any]:
    found = dict(object.__getattribute__(value, "__dict__")) if kind.has_dict else {}
    for name, slot in kind.slots:
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def attributes(
    found: dict[str, Any], kind: Kind, is_module: bool, assigned: Container[str]
) -> Iterator[tuple[str, Any]]:
    """A library's private attributes are its book-keeping, unless they are modules or generators.

    `assigned` has the names of the attributes that the script assigns outside the class.
    """
    for name, value in found.items():
        if type(name) is not str or (is_module and name in _MODULE_FIELDS):
            continue
        if is_module and not {f"{name}_orig", f"{name}_g"}.isdisjoint(found.get("_parameters", ())):
            continue  # Weight normalization and pruning compute it anew for each forward pass.
        if name in kind.assigned or name in assigned:
            yield name, value
        elif kind.harmless:
            continue
        elif name[:1] != "_" or not kind.library_base or issubclass(type(value), _ALWAYS_STATE):
            yield name, value


def items(value: Any) -> tuple[int, list[tuple[Any, Any]]] | None:
    """A built-in container's length, and all or some of its keys and items. None for anything else."""
    cls = type(value)
    if issubclass(cls, dict):
        pairs = dict.items(value)
        if len(pairs) <= ALL_ITEMS:
            return len(pairs), list(pairs)
        half = SOME_ITEMS // 2
        return len(pairs), [*itertools.islice(pairs, half), *itertools.islice(reversed(pairs), half)]
    base: Any = next((each for each in _SEQUENCES if issubclass(cls, each)), None)
    if base is None:
        return None
    if (length := base.__len__(value)) <= ALL_ITEMS:
        return length, list(enumerate(base.__iter__(value)))
    places = (number * (length - 1) // (SOME_ITEMS - 1) for number in range(SOME_ITEMS))
    return length, [(place, base.__getitem__(value, place)) for place in places]


def scalars(value: Any, most: int) -> list[Any] | None:
    """All that is in a container, in an order that does not depend on hashes, if that is few enough scalars."""
    cls = type(value)
    base: Any = next((each for each in (dict, set, frozenset, *_SEQUENCES) if issubclass(cls, each)), None)
    if base is None or base.__len__(value) > most:
        return None
    found = [*dict.keys(value), *dict.values(value)] if base is dict else list(base.__iter__(value))
    if not set(map(type, found)) <= SCALARS:
        return None
    return sorted(found, key=repr) if base in (set, frozenset) else found


def iterator_state(value: Any) -> tuple[object, list[Any]] | None:
    """A built-in iterator's position, and what it draws from. None if its position cannot be seen."""
    cls = type(value)
    if cls is itertools.count:
        return repr(value), []
    inner = [
        each for found in gc.get_referents(value) for each in (found if type(found) is tuple else [found])
    ]
    inner = [each for each in inner if type(each) is not type and hasattr(type(each), "__next__")]
    if cls is types.GeneratorType:
        frame = value.gi_frame
        return frame and frame.f_lasti, [frames.variables(frame), *inner] if frame and frames.is_script(
            frame
        ) else inner
    if cls is enumerate:
        return value.__reduce__()[1][1], inner
    if cls in (zip, map, filter):
        return None, inner
    if cls.__module__ == "builtins" and hasattr(cls, "__length_hint__"):
        sequences = [each for each in gc.get_referents(value) if type(each) in (list, tuple)]
        return operator.length_hint(value), sequences
    return None
