"""Call a function before Lightning's `setup` hooks. At those, its loggers have already made new folders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from resumer.patches import base


def install(package: Any, prepare: Callable[[Any], None]) -> base.Undo:
    """Patch `lightning.pytorch` or `pytorch_lightning`."""
    call = package.trainer.call
    base.require(call, "_call_setup_hook")
    setup = call._call_setup_hook

    def prepare_and_set_up(trainer: Any) -> None:
        prepare(trainer)
        setup(trainer)

    return base.replace(call, "_call_setup_hook", prepare_and_set_up)
