"""Decide how the objects of each class are saved. The one table of those that are not saved is here."""

from __future__ import annotations

import collections
import enum
import functools
import io
import pathlib
import random
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format import trees
from resumer.cpython import frames, liveness
from resumer.snapshot import links

NOT_SAVED_MODULES = (
    # Processes, threads and files
    *("os", "posix", "threading", "_thread", "concurrent", "asyncio", "socket", "_socket", "ssl", "signal"),
    *("multiprocessing.synchronize", "multiprocessing.context", "tempfile", "contextlib"),
    *("_contextvars", "mmap", "ctypes", "_ctypes", "_csv.writer", "_csv.Dialect", "csv.DictWriter"),
    *("sqlite3", "sqlalchemy", "alembic", "zipfile", "tarfile", "h5py", "lmdb", "fsspec"),
    *("psutil", "urllib3", "requests", "httpx", "botocore", "huggingface_hub", "filelock"),
    # Caches, types and compiled code
    *("weakref.finalize", "typing", "_abc", "_frozen_importlib", "_frozen_importlib_external"),
    *("argparse.ArgumentParser", "dataclasses.Field", "dataclasses._DataclassParams", "numpy.ufunc"),
    *("torch._C", "torch._ops", "torch._dynamo", "torch._inductor", "torch.fx.graph", "triton", "numba"),
    *(
        "torch.cuda.streams",
        "torch.cuda.graphs",
        "torch.amp.autocast_mode",
        "torch.autograd",
        "torch.profiler",
    ),
    *("torch.nn.parallel", "torch.distributed.device_mesh", "torch.distributed.distributed_c10d"),
    *("torch.distributed.fsdp", "torch.distributed._composable", "torch.distributed.algorithms"),
    *("torch.distributed.optim.zero_redundancy_optimizer", "tokenizers", "sentencepiece", "tiktoken"),
    # Output
    *("logging", "loguru", "structlog", "tqdm", "rich", "progressbar", "alive_progress"),
    *(
        "matplotlib",
        "wandb",
        "mlflow",
        "neptune",
        "comet_ml",
        "clearml",
        "aim",
        "tensorboard",
        "tensorboardX",
    ),
    *("torch.utils.tensorboard", "accelerate.tracking", "accelerate.logging"),
    # What resumer, or its adapter for the framework, takes care of
    *("resumer", "lightning", "lightning_fabric", "pytorch_lightning", "datasets", "pyarrow"),
    *("deepspeed", "accelerate.utils.deepspeed", "torch.distributed.pipelining"),
    *("streaming.base.dataset", "streaming.base.shared"),
    *("accelerate.state", "accelerate.data_loader", "torchdata.stateful_dataloader.stateful_dataloader"),
    *("transformers.trainer", "transformers.trainer_callback", "transformers.training_args"),
    *("transformers.tokenization_utils_base", "transformers.integrations"),
)
"""Modules and classes whose objects each attempt has anew. A subclass from elsewhere keeps its own attributes."""
_EXCEPTIONS = (
    "lightning.fabric.wrappers",
    "lightning_fabric.wrappers",
    "resumer.training.data.taken.LoaderIterator",
    "sqlite3.Connection",
    "typing.Generic",
    "typing.Protocol",
    "deepspeed.runtime.lr_schedules",
    "deepspeed.runtime.dataloader",
)
WRAPPERS = (
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "torch.distributed.pipelining.stage",
    "torch.distributed.pipelining.schedules",
    "deepspeed.runtime.engine",
)
"""Of their objects, and of their subclasses', only the attributes in `WRAPPED` and a module's children count."""
WRAPPED = ("submod", "_stage", "_stages", "lr_scheduler")
ADDED_TO_MODULES = ("ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn", "_external_params")
"""DeepSpeed keeps its book-keeping in attributes of the script's modules that begin so."""
ARCHIVES = ("zipfile", "tarfile", "h5py", "lmdb", "builtins.Environment", "mmap", "fsspec")
"""Open files of data. Each attempt opens its own, but it has to be the same file."""
OUT_OF_SIGHT = ("queue", "_queue", "multiprocessing", "subprocess", "ray", "zmq")
"""Their state is in another thread or process."""
_AS_PICKLED = ("_io.BytesIO", "_io.StringIO", "pandas.Index", "pandas.core.indexes.base.Index")
"""Their attributes hide their state, or mix it with caches. `__reduce_ex__` shows it."""

PLAIN = trees.PLAIN
_ATOMS = (complex, bytes, range, pathlib.PosixPath, torch.dtype, torch.device, torch.Size)
GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
GLOBAL_GENERATORS: dict[str, Any] = {
    "python": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
"""The objects behind `random.random`, `np.random.rand` and `torch.rand`."""
DICTS = (dict, collections.OrderedDict)
CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, collections.deque, set)
_EXTENDED = (object, *CONTAINERS, collections.defaultdict, types.SimpleNamespace, types.CellType)
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
HEAP_TYPE = 1 << 9


class Kind(enum.Enum):
    """How the walk treats the objects of a class."""

    ATOM = enum.auto()
    """It never changes, and its identity does not matter."""
    TUPLE = enum.auto()
    OBJECT = enum.auto()
    """It is all in its attributes and items."""
    ARRAY = enum.auto()
    NAMESPACE = enum.auto()
    """A class, a module or an enum's member, which its name finds again."""
    LINK = enum.auto()
    """One of those in `links.py`, such as a function or a file: open to look into, but not to make empty."""
    NATIVE = enum.auto()
    """An extension type, which shows its state only through `__reduce_ex__`."""
    NOT_SAVED = enum.auto()
    """It belongs to the process, and each attempt has its own."""
    UNSEEN = enum.auto()
    """It has state that cannot be read, such as a generator's position. The user is told of it."""


@dataclass(frozen=True)
class Class:
    """What is known of a class."""

    kind: Kind
    container: Any = None
    """The built-in container that it extends."""
    slots: tuple[tuple[str, Any], ...] = ()
    has_dict: bool = False
    hidden: frozenset[str] = frozenset()
    """The attributes that a base in `NOT_SAVED_MODULES` assigns."""
    of_script: bool = False
    is_wrapper: bool = False
    link: links.Link | None = None


def of(value: object) -> Class:
    """Return what is known of an object's class."""
    return of_class(type(value))


def _describe(cls: Any) -> Class:
    bases = cls.__mro__
    dictionary = next((vars(base)["__dict__"] for base in bases if "__dict__" in vars(base)), None)
    slots = []
    for base in bases:
        if "__slots__" in vars(base):
            slots += [pair for pair in vars(base).items() if type(pair[1]) is types.MemberDescriptorType]
    kind = _kind(cls)
    return Class(
        kind=kind,
        container=next((base for base in (*CONTAINERS, tuple, frozenset) if issubclass(cls, base)), None),
        slots=tuple(slots),
        has_dict=type(dictionary) in (types.GetSetDescriptorType, types.MemberDescriptorType),
        hidden=frozenset().union(*map(_assigned_by, bases)),
        of_script=is_of_script(cls),
        is_wrapper=any(is_listed(base, WRAPPERS) for base in bases),
        link=links.of_class(cls) if kind is Kind.LINK else None,
    )


of_class: Callable[[Any], Class] = functools.cache(_describe)


def _kind(cls: Any) -> Kind:
    if cls in PLAIN or cls in _ATOMS or (issubclass(cls, np.generic) and not issubclass(cls, np.void)):
        return Kind.ATOM
    if issubclass(cls, (torch.Tensor, np.ndarray)):
        return Kind.ARRAY
    if issubclass(cls, (type, types.ModuleType, enum.Enum)):
        return Kind.NAMESPACE
    if issubclass(cls, random.SystemRandom):
        return Kind.NOT_SAVED
    if any(is_listed(base, _AS_PICKLED) for base in cls.__mro__):
        return Kind.NATIVE
    if links.of_class(cls):
        return Kind.LINK
    if issubclass(cls, (tuple, frozenset)):
        return Kind.TUPLE
    if issubclass(cls, (torch.nn.Module, torch.optim.Optimizer)) or is_listed(cls, WRAPPERS):
        return Kind.OBJECT
    is_loaders = issubclass(cls, torch.utils.data.dataloader._BaseDataLoaderIter)
    if is_loaders and cls.__module__.startswith("resumer."):  # It stands in for torch's.
        return Kind.UNSEEN
    if is_listed(cls, NOT_SAVED_MODULES) and not cls.__name__.endswith("Process"):
        return Kind.NOT_SAVED
    if cls is types.GeneratorType or any(is_listed(base, OUT_OF_SIGHT) for base in cls.__mro__):
        return Kind.UNSEEN
    if is_loaders:
        return Kind.UNSEEN
    native = [base for base in cls.__mro__ if _is_native(base)]
    if any(is_listed(base, NOT_SAVED_MODULES) for base in native):
        return Kind.NOT_SAVED
    return Kind.NATIVE if native else Kind.OBJECT


def is_file(cls: type) -> bool:
    return issubclass(cls, io.IOBase) and of_class(cls).kind is Kind.LINK


def is_composite(value: Any) -> bool:
    """Return whether this is a tensor that keeps its elements in other tensors, as quantized ones do."""
    cls = type(value)
    if not hasattr(cls, "__tensor_flatten__") or cls.__module__.startswith("torch."):
        return False
    return bool(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__)


def is_finished_generator(value: Any) -> bool:
    """Return whether this is a generator that has ended. In no other state can one be stored."""
    return type(value) is types.GeneratorType and value.gi_frame is None


def _is_native(cls: type) -> bool:
    """Return whether a class is written in C, and keeps state that its attributes and items do not show."""
    own_new = type(vars(cls).get("__new__")) is types.BuiltinFunctionType
    methods = (member for member in vars(cls).values() if type(member) in _C_METHODS)
    in_c = own_new or not cls.__flags__ & HEAP_TYPE or any(method.__objclass__ is cls for method in methods)
    return in_c and cls not in _EXTENDED and cls.__module__ != "typing"


def is_listed(named: Any, table: tuple[str, ...]) -> bool:
    """Return whether a library's class or function is in the table, by itself or by its module."""
    module = str(named.__module__)
    return has_name(table, f"{module}.{named.__qualname__}") and frames.is_installed(module)


def has_name(table: tuple[str, ...], name: str) -> bool:
    """Return whether a dotted name is in the table, or inside one of its entries."""
    name += "."
    return name.startswith(_prefixes(table)) and not name.startswith(_prefixes(_EXCEPTIONS))


@functools.cache
def _prefixes(table: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{name}." for name in table)


def is_of_script(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return frames.is_script_module(cls.__module__, vars(module).get("__file__") if module else None)


@functools.cache
def _assigned_by(cls: type) -> frozenset[str]:
    """Return the attributes that the methods of a class in `NOT_SAVED_MODULES` assign, and none for other classes."""
    if not is_listed(cls, NOT_SAVED_MODULES):
        return frozenset()
    members = [member.fset if type(member) is property else member for member in vars(cls).values()]
    functions = [member for member in members if type(member) is types.FunctionType]
    functions += [vars(outer)["__wrapped__"] for outer in functions if "__wrapped__" in vars(outer)]
    codes = (function.__code__ for function in functions if type(function) is types.FunctionType)
    return frozenset().union(*(liveness.names_used(code, "STORE_ATTR") for code in codes)) - {"training"}


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def find_class(base: type, name: str) -> Any:
    """Return the subclass of this name if it exists already, else None. A checkpoint never causes an import."""
    todo: list[Any] = [base]
    seen: set[int] = set()
    while todo:
        cls = todo.pop()
        if class_name(cls) == name:
            return cls
        new: list[Any] = [child for child in list[Any](type.__subclasses__(cls)) if id(child) not in seen]
        seen.update(map(id, new))
        todo += new
    return None
