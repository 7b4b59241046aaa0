"""Lightning is published under two names. They have the same code, but neither knows the other's classes."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

from resumer.errors import InputError

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def imported() -> list[Any]:
    """Return those that the script has imported, less any of version 1, whose loops are built otherwise."""
    packages = (sys.modules[name] for name in _NAMES if name in sys.modules)
    return [package for package in packages if not package.__version__.startswith("1.")]


def of(trainer: object) -> Any:
    """Return the package that a Trainer comes from."""
    for package in imported():
        if isinstance(trainer, package.Trainer):
            return package
    raise InputError("the trainer is not one of Lightning 2, so resumer cannot follow it. Upgrade to 2.6.")


def first() -> Any:
    """Return the package for resumer's classes to inherit from. One is imported if the script has none yet."""
    for name in _NAMES:
        if not imported() and importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    if not imported():
        raise InputError("resumer needs lightning or pytorch-lightning 2.6. Install one, or upgrade it.")
    return imported()[0]
