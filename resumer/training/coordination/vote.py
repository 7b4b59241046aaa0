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
    """Act even in the middle of a gradient accumulation."""
    WAIT = 8
    """Start the next iteration only after the commit."""
    MEMORY = 16
    """Save to the nodes' memory. Any other save takes its place."""
    DIVERGED = 32
    """Save nothing, and end the attempt."""


# A vote is a SaveRequest in the low bits, and these flags above it. A bit of the result is set if any rank set it.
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
        """Every rank has had a reason for each extra vote so far. While so, only ranks with a reason call one."""
        self._some_stay_out = False
        self._has_voted = False
        self._ballot = torch.zeros(len(_BITS), dtype=torch.uint8, device="cpu")
        self._bits = self._ballot.numpy()
        self._wait: Callable[[], object] | None = None

    def cast(
        self, request: SaveRequest, *, ready: bool, mid_accumulation: bool = False, ended: bool = False
    ) -> SaveRequest:
        """Post this boundary's vote, and return what all ranks do here. Only a rank that is `ready` to save waits."""
        self.collect()
        has_voted = self._has_voted
        self._has_voted = False
        if self.uneven or has_voted:
            return SaveRequest.NONE
        bits = int(request) | _WITHOUT_REASON
        bits |= _ENDED if ended else _GOING
        if mid_accumulation:
            bits |= _MID_ACCUMULATION
        if ended or not ready:
            self._post(bits | _NOT_WAITING)
            return SaveRequest.NONE
        self._post(bits)
        result = self.collect()
        if result & _NOT_WAITING or (result & _MID_ACCUMULATION and not self.pending & SaveRequest.NOW):
            return SaveRequest.NONE
        agreed = self.pending
        self.pending = SaveRequest.NONE
        return agreed

    def ask_now(self, request: SaveRequest, *, has_reason: bool) -> bool:
        """Hold an extra vote, and wait for it. What any rank has asked for is then `pending`.

        Return whether all ranks came. If not, the others have taken this for the boundary's one vote.
        """
        was_optional = self.all_take_part
        if not self.uneven:
            reason = _WITH_REASON if has_reason else _WITHOUT_REASON
            self._post(int(request) | _NOT_WAITING | _GOING | reason)
        self._has_voted = bool(self.collect() & _WITHOUT_REASON) and was_optional
        return not self._has_voted

    def collect(self) -> int:
        """Wait for the last vote, take in its result, and return its bits. Return 0 if that has been done."""
        wait = self._wait
        if wait is None:
            return 0
        self._wait = None
        wait()
        result = sum(value << bit for bit, value in enumerate(self._bits.tolist()))
        self.pending |= SaveRequest(result & _REQUESTS)
        self.uneven |= bool(result & _ENDED and result & _GOING)
        if result & _WITH_REASON:
            self._some_stay_out |= bool(result & _WITHOUT_REASON)
            self.all_take_part = not self._some_stay_out
        return result

    def _post(self, bits: int) -> None:
        self._bits[:] = [bits >> bit & 1 for bit in _BITS]
        self._wait = self.group.start_maximum(self._ballot)
