"""Find and patch the script's Lightning.

It is published under two names. They have the same code, but neither knows the other's classes.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from resumer.errors import InputError
from resumer.patches import base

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


def before_setup(package: Any, prepare: Callable[[Any], None]) -> None:
    """Call `prepare` with each trainer ahead of its `setup` hooks. At those, its loggers have made new folders."""
    call = package.trainer.call
    base.require(call, _call_setup_hook="trainer, ...")
    setup = call._call_setup_hook

    def prepare_and_set_up(trainer: Any, *more: Any, **options: Any) -> None:
        prepare(trainer)
        setup(trainer, *more, **options)

    base.replace(call, "_call_setup_hook", prepare_and_set_up)
