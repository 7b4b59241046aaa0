"""Check the private names that a patch needs, and replace attributes in a way that can be undone."""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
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
