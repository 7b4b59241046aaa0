"""How the core learns about other packages' objects without knowing their classes.

A module in `resumer.integrations` registers functions here. It is imported when the script first hands
resumer an object of its package.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_INTEGRATIONS = {
    "accelerate": "accelerate",
    "datasets": "datasets",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
    "torchdata": "torchdata",
}


class Extension(Generic[T]):
    """One question about an object. Each registered function answers it, or returns None to pass."""

    def __init__(self) -> None:
        self._functions: list[Callable[..., T | None]] = []

    def register(self, function: Callable[..., T | None]) -> Callable[..., T | None]:
        self._functions.append(function)
        return function

    def ask(self, value: object, *arguments: object) -> T | None:
        """Return the first answer about the value, or None if every function passes."""
        cls: type = type(value)
        _import_integrations(cls)
        if "deepspeed.runtime.engine" in sys.modules:  # It changes the script's own models and optimizers.
            importlib.import_module("resumer.integrations.deepspeed")
        answers = (function(value, *arguments) for function in self._functions)
        return next((answer for answer in answers if answer is not None), None)


@functools.cache
def _import_integrations(cls: type) -> None:
    """Import the integration of each package that defines this class or one of its bases."""
    for package in {base.__module__.partition(".")[0] for base in cls.__mro__} & _INTEGRATIONS.keys():
        importlib.import_module(f"resumer.integrations.{_INTEGRATIONS[package]}")


def is_a(value: object, class_name: str) -> bool:
    """Return `isinstance` by name, for a class whose module is slow to import or may not be installed."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


adapter: Extension[Any] = Extension()
"""Given an object and its tracked name, returns the adapter that saves and restores it."""

inner_optimizer: Extension[Any] = Extension()
"""Given a wrapper of an optimizer, returns what it wraps."""

source: Extension[Any] = Extension()
"""Given a loader, returns the source that resumes a pass over it."""


exact_state: Extension[bool] = Extension()
"""Given a library's dataset, says whether its `state_dict` holds all of its position."""

own_position: Extension[Any] = Extension()
"""Given a library's stream, returns the `OwnPosition` from which a pass with the script's random numbers goes on."""

own_state: Extension[dict[str, Any]] = Extension()
"""Given None when a loop is entered, returns by name what a library holds that has to be tracked."""

lost_state: Extension[str] = Extension()
"""Given None when a resumed run enters a loop, describes what a library holds that no restore brings back."""
