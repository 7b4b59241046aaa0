"""Have DataLoaders give iterators that a checkpoint can hold. `training/data/taken.py` has those."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from resumer.cpython import exits, frames
from resumer.patches import base


def install(is_wanted: Callable[[], bool]) -> None:
    """Patch `iter(loader)`. It stays as it is while `is_wanted` returns False."""

    def replace(owner: Any) -> None:
        plain = owner.__iter__

        @functools.wraps(plain)
        def begin(loader: Any) -> Any:
            if not is_wanted() or not _may_be_kept():
                return plain(loader)
            taken = importlib.import_module("resumer.training.data.taken")
            return taken.LoaderIterator(loader) if taken.can_hold(loader) else plain(loader)

        base.replace(owner, "__iter__", begin)

    base.after_import("torch.utils.data.dataloader", lambda module: replace(module.DataLoader))
    base.after_import(
        "torchdata.stateful_dataloader.stateful_dataloader", lambda module: replace(module.StatefulDataLoader)
    )


def _may_be_kept() -> bool:
    """Return whether the script is asking, and not for a `for` statement that ends before the next step."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    if frame is None or not frames.is_script(frame):
        return False
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or not exits.is_beginning_for(frame)
