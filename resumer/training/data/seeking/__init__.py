"""Let torch's own iterators over map-style data go on in mid-pass, with the script's own random numbers.

Each iterator gets a `Tape`, which notes how its sampler began and the state that each batch left its worker in. To
seek, the iterator is started again in place: its sampler runs forward, and its workers begin from those states. So
it works beneath a wrapper too. Start with `iterator.py`. All private names of torch's iterators are in this package.
"""

from __future__ import annotations

import contextlib

from torch.utils.data import dataloader

from resumer.patches import base as patching
from resumer.training.data.seeking.in_process import InProcess
from resumer.training.data.seeking.iterator import MOST_AHEAD, Seeking, can_seek, is_whole, noting_use, skip
from resumer.training.data.seeking.with_workers import (
    WithWorkers,
    ahead_of_seek,
    all_at_rest,
    at_rest,
    expect,
)

__all__ = [
    "MOST_AHEAD",
    "Seeking",
    "ahead_of_seek",
    "all_at_rest",
    "at_rest",
    "can_seek",
    "expect",
    "install",
    "is_whole",
    "noting_use",
    "skip",
]


def install() -> patching.Undo:
    """Have every DataLoader give these iterators in place of torch's."""
    undo = contextlib.ExitStack()
    if dataloader._SingleProcessDataLoaderIter is not InProcess:
        patching.require(
            WithWorkers, _reset="self, loader, first_iter", _get_data="self", _try_put_index="self"
        )
        patching.require(WithWorkers, _next_index="self", _shutdown_workers="self")
        undo.callback(patching.replace(dataloader, "_SingleProcessDataLoaderIter", InProcess))
        undo.callback(patching.replace(dataloader, "_MultiProcessingDataLoaderIter", WithWorkers))
    return undo.close
