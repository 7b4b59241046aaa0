"""The tools of every patch: check the private names that it needs, wait for an import, and replace an attribute."""

from __future__ import annotations

import functools
import importlib.machinery
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NoReturn

from resumer.errors import Refused

Undo = Callable[[], None]


def require(owner: object, *names: str, **functions: str) -> None:
    """Refuse, before anything is changed, a torch or Python that has moved a private name or changed its signature.

    Each keyword names a function, and gives the arguments that we pass to it or take in its place. See `accepts`.
    """
    for name in (*names, *functions):
        if not hasattr(owner, name):
            _refuse(owner, f"{name}, which is missing")
        if name in functions and not accepts(getattr(owner, name), functions[name]):
            _refuse(owner, f"{name}({functions[name]}), which has other parameters")


def _refuse(owner: object, problem: str) -> NoReturn:
    torch = getattr(sys.modules.get("torch"), "__version__", "absent")
    label = getattr(owner, "__name__", type(owner).__name__)
    raise Refused(
        f"resumer needs {label}.{problem} with torch {torch}.\n"
        "Upgrade resumer, or use a version that its manual lists."
    )


def accepts(function: Callable[..., object], arguments: str) -> bool:
    """Return whether a call with these positional arguments, such as "self, loader", still means what it did.

    A parameter may have got a new name, and more may follow if they have defaults. But none may have moved. A last
    "..." stands for any further arguments, which our replacement only passes on.
    """
    names = re.findall(r"\w+", arguments)
    try:
        signature = inspect.signature(function)
        bind = signature.bind_partial if arguments.endswith("...") else signature.bind
        given = bind(*names).arguments
    except TypeError:
        return False
    except ValueError:  # A function in C++ has its signature only in its docstring, if at all.
        declared = re.findall(r"\w+: (.*?)(?=, \w+: |\) -> )", (function.__doc__ or "").partition("\n")[0])
        required = [parameter for parameter in declared if " = " not in parameter]
        return not declared or len(required) <= len(names) <= len(declared)
    return all(name == parameter or name not in signature.parameters for parameter, name in given.items())


def replace(owner: object, name: str, replacement: object) -> Undo:
    """Set an attribute that exists, and return a function that puts the original back."""
    require(owner, name)
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return lambda: setattr(owner, name, original)


class _StandIn(functools.partial[Any]):
    """Act as a builtin does: be pickled by name, and do not turn into a method where a class keeps it."""

    address: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.address,)


def replace_function(module: object, name: str, replacement: Callable[..., Any]) -> Undo:
    """Replace a module's function with one that scripts can use in the same ways."""
    plain = getattr(module, name)
    stand_in = _StandIn(replacement)
    functools.update_wrapper(stand_in, plain, updated=())
    stand_in.address = f"{getattr(module, '__name__', 'os')}:{name}"  # pathlib's accessor has no name.
    for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if plain in supporting:
            supporting.add(stand_in)
    return replace(module, name, stand_in)


def after_import(name: str, patch: Callable[[ModuleType], object]) -> Undo:
    """Call `patch` with the module of this name: now if it is imported, or else as soon as it is.

    Importing it for the script would take time, and change the order of the script's imports.
    """
    if name in sys.modules:
        patch(sys.modules[name])
        return lambda: None
    finder = _Finder(name, patch)
    sys.meta_path.insert(0, finder)
    return lambda: sys.meta_path.remove(finder)


class _Finder:
    """Find one module through the finders that follow, and have its loader call the patch after the module has run."""

    def __init__(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._patch = patch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        following = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in following if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader and not isinstance(spec.loader, type):  # A class loads all built-in modules.
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                self._patch(module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec
