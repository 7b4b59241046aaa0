"""Notice when a trainer of Lightning or Transformers begins to train, whoever has built it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from resumer.patches import after_import, base

_METHODS = {
    "lightning.pytorch.trainer.trainer": "fit",
    "pytorch_lightning.trainer.trainer": "fit",
    "transformers.trainer": "train",
}

Around = Callable[[Any, Callable[..., Any]], Callable[..., Any]]
"""Given a trainer and its bound method, it returns the function to call instead."""


def install(around: Around) -> None:
    def patch(module: ModuleType) -> None:
        name = _METHODS[module.__name__]
        plain = getattr(module.Trainer, name)

        @functools.wraps(plain)
        def method(trainer: Any, *args: Any, **options: Any) -> Any:
            return around(trainer, functools.partial(plain, trainer))(*args, **options)

        base.replace(module.Trainer, name, method)

    for module in _METHODS:
        after_import.install(module, patch)
