"""Find the state that the script's live variables do not lead to: libraries' globals, the environment and switches.

Most of that is caches and handles, which each attempt has anew. Two parts count: what the script's code names, as in
`library.table`, and the counters and random generators of the libraries whose objects the script holds.
"""

from __future__ import annotations

import contextlib
import ctypes
import decimal
import functools
import itertools
import json
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from resumer.cpython import frames, liveness
from resumer.job import secrets
from resumer.snapshot import contents, kinds, recipes
from resumer.snapshot.contents import ABSENT, Scope
from resumer.snapshot.graph import ObjectGraph, is_atom, name_of
from resumer.snapshot.kinds import Kind

_KNOWN = ("torch", "numpy", *kinds.NOT_SAVED_MODULES)
"""What these keep in their globals is saved elsewhere, or is no state."""
_STATE_OF_TOKENIZERS = {
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": (
        "padding_side",
        "truncation_side",
        "model_max_length",
        "chat_template",
        "_special_tokens_map",
    ),
    "transformers.tokenization_utils_base.BatchEncoding": ("data",),
}
"""The walk leaves these classes' other attributes alone."""

Code = tuple[types.CodeType, Mapping[str, Any]]
"""A piece of the script's code, with its globals."""


class Outside(Scope):
    """Some attributes of a library's module, class or object."""

    def __init__(self, owner: Any) -> None:
        super().__init__()
        self.owner = owner
        self.names: set[str] = set()
        self.unset: set[str] = set()
        """These are None so far. Each counts once it is a generator."""

    def variables(self) -> dict[str, Any]:
        namespace = _namespace(self.owner)
        values: dict[str, Any] = {}
        for name in sorted(self.unset - self.names):
            value = namespace.get(name)
            values[name] = value if value is not None and _is_or_holds(value, _is_generator) else None
        return values | {name: namespace[name] for name in sorted(self.names) if name in namespace}

    def assign(self, name: str, value: object) -> None:
        if value is ABSENT:
            delattr(self.owner, name)
        else:
            setattr(self.owner, name, value)


class Environment(Scope):
    """The environment variables that the script's code names. Libraries set others, such as their servers' ports."""

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self.names = names

    def variables(self) -> dict[str, Any]:
        values = {name: os.environ[name] for name in sorted(self.names.intersection(os.environ))}
        return {name: value for name, value in values.items() if not secrets.is_secret(name, value)}

    def assign(self, name: str, value: object) -> None:
        if value is ABSENT:
            del os.environ[name]
        elif name not in secrets.among(os.environ):
            os.environ[name] = str(value)


class AllVariables(Scope):
    """A running module's variables, live or not. Some code reads them by name, as `globals()[name]` does."""


def roots(graph: ObjectGraph) -> dict[str, Scope]:
    """Return the further roots for the script whose objects are in the graph.

    A root's name is a dot and what the script would write.
    """
    scopes: dict[str, Outside] = {}

    def scope(owner: Any, name: str = "") -> Outside:
        name = name or (kinds.class_name(owner) if isinstance(owner, type) else owner.__name__)
        return scopes.setdefault(f".{name}", Outside(owner))

    codes = list(_script_codes(graph))
    for owner, name in _named_by(codes):
        scope(owner).names.add(name)
    for owner in _libraries(graph):
        for name, value in list(_namespace(owner).items()):
            if value is None and not name.startswith("__"):
                scope(owner).unset.add(name)
            elif _is_or_holds(value, _is_counter_or_generator) and not name.startswith("__"):
                scope(owner).names.add(name)
    if any("n" in liveness.names_used(code, "LOAD_ATTR") for code, _ in codes):  # A progress bar's count
        for node in graph.nodes:
            if node.kind is Kind.NOT_SAVED and kinds.is_listed(node.cls, ("tqdm",)):
                scope(node.get(), name_of(node.path)).names.add("n")
    for node in graph.nodes:
        names = _tokenizer_attributes(node.cls)
        if names:
            scope(node.get(), name_of(node.path)).names.update(names)
    hooks = vars(torch.nn.modules.module)
    scope(torch.nn.modules.module).names.update(name for name in hooks if name.startswith("_global_"))
    return {
        **scopes,
        ".os.environ": Environment(_texts_beside_environ(codes)),
        ".torch's switches": Switches(),
        **_read_by_name(graph, codes),
    }


@functools.cache
def _tokenizer_attributes(cls: Any) -> list[str]:
    by_base = (_STATE_OF_TOKENIZERS.get(kinds.class_name(base), ()) for base in cls.__mro__)
    return list(itertools.chain.from_iterable(by_base))


def _read_by_name(graph: ObjectGraph, codes: list[Code]) -> dict[str, Scope]:
    """Return a root for each running module whose variables the script may read without naming them."""
    exposed = {id(namespace) for code, namespace in codes if liveness.reads_own_module_by_name(code)}
    exposed |= {id(_namespace(node.get())) for node in graph.nodes if node.cls is types.ModuleType}
    all_are_exposed = any(liveness.reads_other_modules_by_name(code) for code, _ in codes)
    scopes: dict[str, Scope] = {}
    for frame in frames.script_frames():
        if frame.f_code.co_name != "<module>" or liveness.reads_by_name(frame.f_code):
            continue
        if all_are_exposed or id(frame.f_globals) in exposed:
            name = f"{frame.f_globals.get('__name__')} by name "
            scopes[name] = AllVariables(name, frame.f_globals)
    return scopes


def _namespace(owner: Any) -> Mapping[str, Any]:
    """Return an object's `__dict__`, without waking a lazy module."""
    if isinstance(owner, type):
        return vars(owner)
    return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]


def _script_codes(graph: ObjectGraph) -> Iterator[Code]:
    for frame in frames.script_frames():
        yield frame.f_code, frame.f_globals
    for node in graph.nodes:
        function = node.get()
        if frames.is_script_function(function):
            yield function.__code__, function.__globals__


def _named_by(codes: list[Code]) -> Iterator[tuple[Any, str]]:
    """Yield each library's module or class with an attribute of it that the script assigns, or reads as data."""
    for code, namespace in codes:
        for (first, *rest), is_assigned in liveness.dotted_names(code):
            owner = namespace.get(first) if first in namespace else sys.modules.get(first)
            for name in rest[:-1]:
                owner = _namespace(owner).get(name) if _is_namespace(owner) else None
            if not _is_namespace(owner) or owner is sys or _is_scripts(owner):
                continue
            value = _namespace(owner).get(rest[-1])
            is_data = not callable(value) and not _is_namespace(value) and not hasattr(type(value), "__get__")
            if is_assigned or (is_data and not kinds.has_name(_KNOWN, _module_of(owner))):
                yield owner, rest[-1]


def _texts_beside_environ(codes: list[Code]) -> set[str]:
    """Return the texts in all code that mentions `environ`. Any of them may be a variable's name."""
    texts: set[str] = set()
    for outer, _ in codes:
        for code in recipes.nested(outer):
            if "environ" in code.co_names:
                texts.update(constant for constant in code.co_consts if type(constant) is str)
    return texts


def _libraries(graph: ObjectGraph) -> Iterator[Any]:
    """Yield the classes of the libraries' objects in the graph, and all modules of their packages."""
    classes = {node.cls for node in graph.nodes}
    named = [
        node.get() for node in graph.nodes if node.kind is Kind.NAMESPACE or node.cls is types.FunctionType
    ]
    classes.update(value for value in named if isinstance(value, type))
    bases = set(itertools.chain.from_iterable(cls.__mro__ for cls in classes))
    packages = {_module_of(value).partition(".")[0] for value in (*bases, *named)} - sys.stdlib_module_names
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages]
    for owner in (*sorted(bases, key=kinds.class_name), *filter(_is_namespace, modules)):
        name = _module_of(owner)
        if name.partition(".")[0] in packages and not kinds.has_name(_KNOWN, name) and not _is_scripts(owner):
            yield owner


def _is_namespace(value: object) -> bool:
    return issubclass(type(value), (type, types.ModuleType))


def _module_of(named: Any) -> str:
    is_module = isinstance(named, types.ModuleType)
    return str(_namespace(named).get("__name__") if is_module else named.__module__)


def _is_scripts(owner: Any) -> bool:
    if isinstance(owner, type):
        return kinds.is_of_script(owner)
    return frames.is_script_module(_module_of(owner), _namespace(owner).get("__file__"))


def _is_counter_or_generator(value: object) -> bool:
    """Return whether a library's global is state. A flag is not: it may say that this process has been set up."""
    return type(value) in (int, float, itertools.count) or _is_generator(value)


def _is_generator(value: object) -> bool:
    is_global = any(value is generator for generator in kinds.GLOBAL_GENERATORS.values())
    return issubclass(type(value), (*kinds.GENERATORS, np.random.Generator)) and not is_global


def _is_or_holds(value: object, is_wanted: Callable[[Any], bool]) -> bool:
    """Return whether a value is wanted, or holds wanted parts and otherwise only plain values."""
    if kinds.of(value).kind is not Kind.OBJECT:
        return is_wanted(value)
    parts = [*contents.attributes(value).values(), *contents.iter_items(value)]
    return any(map(is_wanted, parts)) and all(is_wanted(part) or is_atom(part) for part in parts)


# The global switches that change results, such as TF32. A loop may turn them, and no variable leads to them.

_NUMBA_STATE_BYTES = 2512
"""Its `rnd_state_t`: an index, the 624 words of a Mersenne Twister, and a spare normal number."""

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A getter and a setter."""


def _attribute(path: str) -> Switch:
    """Return the switch that is this attribute of `torch.backends`."""
    owner, _, name = path.rpartition(".")
    return (
        lambda: operator.attrgetter(path)(torch.backends),
        lambda value: setattr(operator.attrgetter(owner)(torch.backends), name, value),
    )


def _attention(kernel: str) -> Switch:
    cuda = torch.backends.cuda
    return getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")


def _autocast(device: str) -> dict[str, Switch]:
    pairs: dict[str, tuple[Any, Any]] = {
        "enabled": (torch.is_autocast_enabled, torch.set_autocast_enabled),
        "dtype": (torch.get_autocast_dtype, torch.set_autocast_dtype),
    }
    return {
        f"{device} autocast {name}": (functools.partial(get, device), functools.partial(set_to, device))
        for name, (get, set_to) in pairs.items()
    }


def _numba_generator(kind: str) -> Switch:
    """Return the switch for a generator of compiled functions, for which Numba has no public interface."""

    def address() -> int:
        return int(getattr(sys.modules.get("numba._helperlib"), f"rnd_get_{kind}_state_ptr")())

    return (
        lambda: ctypes.string_at(address(), _NUMBA_STATE_BYTES),
        lambda state: ctypes.memmove(address(), state, _NUMBA_STATE_BYTES),
    )


def _flushes_denormals() -> bool:
    """Return whether denormals are flushed. torch has no getter, but the flag holds for Python's numbers too."""
    return sys.float_info.min / 2 == 0


_ATTRIBUTES = (
    "cudnn.allow_tf32",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cudnn.enabled",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "opt_einsum.enabled",
    "quantized.engine",
)


@functools.cache
def _table() -> dict[str, Switch]:
    """Return all switches by name. The older ones for precision come first, since each also sets the newer ones."""
    return {
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly mode": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "attention's fast path": (
            torch.backends.mha.get_fastpath_enabled,
            torch.backends.mha.set_fastpath_enabled,
        ),
        "NumPy's errors": (lambda: json.dumps(np.geterr()), lambda text: np.seterr(**json.loads(text))),
        "decimal precision": (
            lambda: decimal.getcontext().prec,
            lambda digits: setattr(decimal.getcontext(), "prec", digits),
        ),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "flush denormal": (_flushes_denormals, torch.set_flush_denormal),
        **_autocast("cpu"),
        **_autocast("cuda"),
        **{path: _attribute(path) for path in _ATTRIBUTES},
        **{
            f"{kernel} attention": _attention(kernel)
            for kernel in ("flash", "mem_efficient", "math", "cudnn")
        },
        **{f"Numba's {kind} generator": _numba_generator(kind) for kind in ("np", "py")},
    }


class Switches(Scope):
    """The switches as variables, so that they are saved and put back as the script's own are."""

    def variables(self) -> dict[str, Any]:
        values = {}
        for name, (get, _) in _table().items():
            # Not every torch has each, and an older switch cannot be read once a newer one contradicts it.
            with contextlib.suppress(AttributeError, RuntimeError):
                values[name] = get()
        return values

    def assign(self, name: str, value: object) -> None:
        if value is not ABSENT:
            _, set_to = _table()[name]
            set_to(value)
