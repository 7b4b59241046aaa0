"""How ranks agree to save or stop at one step, without making a step wait.

At every boundary each rank posts a vote, as an asynchronous reduction, and reads the result one boundary
later, by when it has long arrived. A rank that wants to act waits for the result at once. If all did, they
act there and then. Otherwise every rank learns of the request at the next boundary, and all wait there.
"""

from __future__ import annotations

import enum
from collections.abc import Callable

import torch

from resumer.training.coordination.group import Group


class SaveRequest(enum.IntFlag):
    """What a rank asks the others to do at a boundary."""

    NONE = 0
    SAVE = 1
    STOP = 2
    NOW = 4
    """Even in the middle of a gradient accumulation."""
    WAIT = 8
    """The next iteration starts only after the commit."""
    MEMORY = 16
    """A save to the nodes' memory. Any other save takes its place."""
    DIVERGED = 32
    """Nothing is saved, and the attempt ends."""


_REQUESTS = 63
_NOT_WAITING = 64
_MID_ACCUMULATION = 128
_ENDED = 256
_GOING = 512
_WITH_REASON = 1024
_WITHOUT_REASON = 2048
_BITS = range(12)


class Vote:
    """One rank's side of the vote at each boundary. Only the training thread calls it."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.pending = SaveRequest.NONE
        """What some rank has asked for, and the ranks have yet to do."""
        self.uneven = False
        """Some rank has run out of data while others go on. No votes are cast for the rest of the pass."""
        self.all_take_part = False
        """Whether every rank has had a reason for each extra vote so far. Then only those with one call for it."""
        self._some_stay_out = False
        self._has_voted = False
        self._ballot = torch.zeros(len(_BITS), dtype=torch.uint8, device="cpu")
        self._bits = self._ballot.numpy()
        self._wait: Callable[[], object] | None = None

    def collect(self) -> int:
        """Take in the last vote, if it has not been."""
        if self._wait is None:
            return 0
        wait, self._wait = self._wait, None
        wait()
        result = sum(value << bit for bit, value in enumerate(self._bits.tolist()))
        self.pending |= SaveRequest(result & _REQUESTS)
        self.uneven |= bool(result & _ENDED and result & _GOING)
        if result & _WITH_REASON:
            self._some_stay_out |= bool(result & _WITHOUT_REASON)
            self.all_take_part = not self._some_stay_out
        return result

    def ask_now(self, request: SaveRequest, *, has_reason: bool) -> bool:
        """An extra vote, for which this rank waits. What any has asked for is then `pending`.

        Returns whether all ranks came. If not, the others have taken this for the boundary's one vote.
        """
        was_optional = self.all_take_part
        if not self.uneven:
            self._post(
                int(request) | _NOT_WAITING | _GOING | (_WITH_REASON if has_reason else _WITHOUT_REASON)
            )
        self._has_voted = bool(self.collect() & _WITHOUT_REASON) and was_optional
        return not self._has_voted

    def _post(self, bits: int) -> None:
        self._bits[:] = [bits >> bit & 1 for bit in _BITS]
        self._wait = self.group.start_maximum(self._ballot)

    def cast(
        self, request: SaveRequest, *, ready: bool, mid_accumulation: bool = False, ended: bool = False
    ) -> SaveRequest:
        """Returns what all ranks do at this boundary. Only a rank that is `ready` to save waits."""
        self.collect()
        has_voted = self._has_voted
        self._has_voted = False
        if self.uneven or has_voted:
            return SaveRequest.NONE
        ready = ready and not ended
        bits = int(request) | _NOT_WAITING * (not ready) | _MID_ACCUMULATION * mid_accumulation
        bits |= _ENDED if ended else _GOING
        self._post(bits | _WITHOUT_REASON)
        if not ready:
            return SaveRequest.NONE
        result = self.collect()
        if result & _NOT_WAITING or (result & _MID_ACCUMULATION and not self.pending & SaveRequest.NOW):
            return SaveRequest.NONE
        agreed, self.pending = self.pending, SaveRequest.NONE
        return agreed
