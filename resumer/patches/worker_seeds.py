"""Persistent workers draw their seed once per process, so a restarted run would draw once more."""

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
    """Which loaders' draws are taken back: all, or in a run that keeps the script's numbers only repeated ones."""

    def __init__(self, *, always: bool) -> None:
        self.always = always
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()

    def get(self) -> list[str]:
        return [] if self.always else sorted(map(_label, self._started))

    def set(self, labels: Collection[str]) -> None:
        """The loaders that have drawn in an earlier attempt count as started."""
        for each in gc.get_objects() if labels else ():
            if (
                issubclass(type(each), DataLoader)
                and vars(each).get("persistent_workers")
                and _label(each) in labels
            ):
                self._started.add(each)

    def is_extra(self, loader: Any) -> bool:
        extra = self.always or loader in self._started
        self._started.add(loader)
        return extra


def _label(loader: Any) -> str:
    size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    return f"{type(loader.dataset).__name__} {size} {loader.batch_size} {type(loader.sampler).__name__}"


def install(draws: Draws) -> base.Undo:
    """Put the generator back after an extra draw."""
    base.require(dataloader, "_BaseDataLoaderIter", "_DatasetKind")
    construct = dataloader._BaseDataLoaderIter.__init__

    @functools.wraps(construct)
    def construct_aside(iterator: Any, loader: Any) -> None:
        generator = loader.generator or torch.default_generator
        before = generator.get_state() if loader.persistent_workers and draws.is_extra(loader) else None
        construct(iterator, loader)
        if before is not None:
            generator.set_state(before)

    return base.replace(dataloader._BaseDataLoaderIter, "__init__", construct_aside)


def install_in_worker(before_pass: Callable[[], None]) -> base.Undo:
    """In a worker: call a function before each pass, for which torch has no hook."""
    base.require(dataloader._DatasetKind, "create_fetcher")
    create: Any = dataloader._DatasetKind.create_fetcher

    def create_after(*arguments: Any) -> Any:
        before_pass()
        return create(*arguments)

    return base.replace(dataloader._DatasetKind, "create_fetcher", staticmethod(create_after))
