"""How ranks agree to save or stop at one step, without making a step wait.

At every boundary each rank posts a vote, as an asynchronous reduction, and reads the result one boundary
later, by when it has long arrived. A rank that wants to act waits for the result at once. If all did, they
act there and then. Otherwise every rank learns of the wish at the next boundary, and all wait there.
"""

from __future__ import annotations

import enum
from typing import Any

import torch
import torch.distributed as dist

from resumer.training.coordination.group import Group


class SaveRequest(enum.IntFlag):
    NONE = 0
    SAVE = 1
    STOP = 2
    NOW = 4
    """Even in the middle of a gradient accumulation."""
    WAIT = 8
    """The next turn starts only after the commit."""


_WISHES = 15
_NOT_WAITING, _BAD_MOMENT, _ENDED, _GOING = 16, 32, 64, 128
_BITS = range(8)


class Vote:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.pending = SaveRequest.NONE
        self.uneven = False
        """Some rank has run out of data while others go on. No votes are cast for the rest of the pass."""
        self._ballot = torch.zeros(len(_BITS), dtype=torch.uint8, device="cpu")
        self._marks = self._ballot.numpy()
        self._work: Any = None

    def collect(self) -> int:
        """Take in the last vote, if it has not been."""
        if self._work is None:
            return 0
        work, self._work = self._work, None
        if self.group.gloo:
            work.wait()
        result = sum(mark << bit for bit, mark in enumerate(self._marks.tolist()))
        self.pending |= SaveRequest(result & _WISHES)
        self.uneven |= bool(result & _ENDED and result & _GOING)
        return result

    def vote(
        self, wish: SaveRequest, *, ready: bool, bad_moment: bool = False, ended: bool = False
    ) -> SaveRequest:
        """Returns what all ranks do at this boundary. Only a rank that is `ready` to save waits."""
        self.collect()
        if self.uneven:
            return SaveRequest.NONE
        ready = ready and not ended
        bits = (
            int(wish) | _NOT_WAITING * (not ready) | _BAD_MOMENT * bad_moment | (_ENDED if ended else _GOING)
        )
        self._marks[:] = [bits >> bit & 1 for bit in _BITS]
        group = self.group.gloo
        self._work = dist.all_reduce(self._ballot, dist.ReduceOp.MAX, group, async_op=True) if group else True
        if not ready:
            return SaveRequest.NONE
        result = self.collect()
        if result & _NOT_WAITING or (result & _BAD_MOMENT and not self.pending & SaveRequest.NOW):
            return SaveRequest.NONE
        agreed, self.pending = self.pending, SaveRequest.NONE
        return agreed
