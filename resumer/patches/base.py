"""What all patches share: the check of private names, and a replacement that can be undone."""

from __future__ import annotations

import sys
from collections.abc import Callable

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
