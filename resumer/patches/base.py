"""What all patches share: the check of private names, and a replacement that can be undone."""

from __future__ import annotations

import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from resumer.errors import Refused

Undo = Callable[[], None]


def require(owner: object, *names: str) -> None:
    """Refuse, before anything is changed, a torch or Python that has moved a private name."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        torch = getattr(sys.modules.get("torch"), "__version__", "absent")
        label = getattr(owner, "__name__", type(owner).__name__)
        raise Refused(
            f"resumer needs {label}.{missing[0]}, which is missing with torch {torch}.\n"
            "Upgrade resumer, or use a version that its manual lists."
        )


def replace(owner: object, name: str, replacement: object) -> Undo:
    require(owner, name)
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return lambda: setattr(owner, name, original)


class _StandIn(functools.partial[Any]):
    """Acts as a builtin does: it is pickled by its name, and does not turn into a method where a class keeps it."""

    address: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.address,)


def replace_function(module: object, name: str, replacement: Callable[..., Any]) -> Undo:
    """Replace a module's function with one that scripts can use in the same ways."""
    plain = getattr(module, name)
    stand_in = _StandIn(replacement)
    functools.update_wrapper(stand_in, plain, updated=())
    stand_in.address = f"{getattr(module, '__name__', 'os')}:{name}"  # pathlib's accessor has no name.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if plain in able:
            able.add(stand_in)
    return replace(module, name, stand_in)
