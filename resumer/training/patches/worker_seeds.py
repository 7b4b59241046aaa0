"""Persistent workers draw their seed once per process, so a restarted run would draw once more."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils.data import dataloader

from resumer.training.patches import base


def install() -> base.Undo:
    """Put the generator back after that draw."""
    base.require(dataloader, "_BaseDataLoaderIter")
    construct = dataloader._BaseDataLoaderIter.__init__

    @functools.wraps(construct)
    def construct_aside(iterator: Any, loader: Any) -> None:
        generator = loader.generator or torch.default_generator
        before = generator.get_state() if loader.persistent_workers else None
        construct(iterator, loader)
        if before is not None:
            generator.set_state(before)

    return base.replace(dataloader._BaseDataLoaderIter, "__init__", construct_aside)
