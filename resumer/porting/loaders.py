"""Have DataLoaders give iterators that a checkpoint can hold. `training/data/taken.py` has those."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from resumer.cpython import exits, frames
from resumer.patches import after_import, base


def install(is_wanted: Callable[[], bool]) -> None:
    def replace(owner: Any, name: str) -> None:
        base.require(owner, **{name: "self"})
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def begin(loader: Any) -> Any:
            # Persistent workers remember earlier passes, which no position holds.
            if loader.persistent_workers or not is_wanted() or not _may_be_kept():
                return plain(loader)
            return importlib.import_module("resumer.training.data.taken").LoaderIterator(loader)

        base.replace(owner, name, begin)

    def patch_torch(module: ModuleType) -> None:
        replace(module.DataLoader, "_get_iterator")

    def patch_torchdata(module: ModuleType) -> None:
        replace(module.StatefulDataLoader, "__iter__")

    after_import.install("torch.utils.data.dataloader", patch_torch)
    after_import.install("torchdata.stateful_dataloader.stateful_dataloader", patch_torchdata)


def _may_be_kept() -> bool:
    """Return whether the script is asking, and not for a `for` statement that ends before the next step."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "torch.utils.data.dataloader"):
        frame = frame.f_back
    if frame is None or not frames.is_script(frame):
        return False
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or not exits.is_beginning_for(frame)
