"""Take back the seed that a loader's persistent workers draw anew after a restart.

They draw it once per process, so a restarted run would draw once more than an uninterrupted one.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader

from resumer.patches import base


class Draws:
    """Decide which draws are taken back: all, or in a run that keeps the script's numbers only repeated ones."""

    def __init__(self, *, always: bool) -> None:
        self.always = always
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()

    def get(self) -> list[str]:
        """Return the labels of the loaders that have drawn, for a checkpoint."""
        return [] if self.always else sorted(map(label_of, self._started))

    def set(self, labels: Collection[str]) -> None:
        """Count the loaders that have drawn in an earlier attempt as started."""
        if not labels:
            return
        for value in gc.get_objects():
            is_persistent = issubclass(type(value), DataLoader) and vars(value).get("persistent_workers")
            if is_persistent and label_of(value) in labels:
                self._started.add(value)

    def is_extra(self, loader: Any) -> bool:
        """Note that a loader is about to draw, and return whether that draw is to be taken back."""
        extra = self.always or loader in self._started
        self._started.add(loader)
        return extra


def label_of(loader: Any) -> str:
    """Describe a loader so that a later attempt can find it again. Checkpoints hold this text."""
    size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    return f"{type(loader.dataset).__name__} {size} {loader.batch_size} {type(loader.sampler).__name__}"


def install(draws: Draws) -> base.Undo:
    """Put the generator back after an extra draw."""
    base.require(dataloader, "_BaseDataLoaderIter", "_DatasetKind")
    base.require(dataloader._BaseDataLoaderIter, __init__="self, loader")
    construct = dataloader._BaseDataLoaderIter.__init__

    @functools.wraps(construct)
    def construct_aside(iterator: Any, loader: Any, *more: Any, **options: Any) -> None:
        generator = loader.generator or torch.default_generator
        before = generator.get_state() if loader.persistent_workers and draws.is_extra(loader) else None
        construct(iterator, loader, *more, **options)
        if before is not None:
            generator.set_state(before)

    return base.replace(dataloader._BaseDataLoaderIter, "__init__", construct_aside)


def install_in_worker(before_pass: Callable[[], None]) -> base.Undo:
    """Call a function in this worker before each pass, for which torch has no hook."""
    base.require(dataloader._DatasetKind, create_fetcher="kind, ...")
    create: Any = dataloader._DatasetKind.create_fetcher

    def create_after(*arguments: Any, **options: Any) -> Any:
        before_pass()
        return create(*arguments, **options)

    return base.replace(dataloader._DatasetKind, "create_fetcher", staticmethod(create_after))
