"""Barriers through the process group's store.

They are not collectives, so a thread can use them beside training, and one that times out can name the absent ranks.
"""

from __future__ import annotations

import contextlib
import enum
import json
import time
from datetime import timedelta
from typing import Any

from resumer.errors import ResumerError
from resumer.patches import collectives
from resumer.training.coordination.group import Group

_KEYS_AT_ONCE = 1024
_MAX_RANKS_NAMED = 16


class Meeting(enum.Enum):
    """The outcome of a meeting of the ranks."""

    MET = "met"
    LATE = "late"
    """A rank gave up waiting."""
    ABANDONED = "abandoned"
    """A rank said that it will not come."""


class Barrier:
    """A named barrier that can be used many times.

    Each use has a serial number, the same on all ranks. A rank's key is used again, so the store stays small.
    """

    def __init__(self, group: Group, name: str) -> None:
        self.group = group
        self.name = name

    def arrive(self, serial: int, receipt: object = None) -> int:
        """Mark this rank as arrived and leave its receipt, without waiting. Return how many ranks have arrived."""
        collectives.count_own()
        self.group.store.set(f"{self.name}/{self.group.rank}", json.dumps([serial, receipt], default=vars))
        return int(self.group.store.add(f"{self.name}/count/{serial}", 1))

    def wait(self, serial: int, timeout: float, doing: str) -> None:
        """Block until all ranks have arrived. After `timeout` seconds, raise as `require_all` does."""
        deadline = time.monotonic() + timeout
        pause = 0.0005
        while self.group.store.add(f"{self.name}/count/{serial}", 0) < self.group.size:
            if time.monotonic() > deadline:
                self.require_all(serial, f"{doing} within {timeout:.0f} s")
            pause = min(1.5 * pause, 0.01)
            time.sleep(pause)

    def require_all(self, serial: int, doing: str) -> None:
        """Raise an error such as "ranks 2, 5 did not `doing`" if any rank is absent."""
        absent = [str(rank) for rank in range(self.group.size) if not self._has_arrived(rank, serial)]
        if not absent:
            return
        listed = ", ".join(absent[:_MAX_RANKS_NAMED])
        if len(absent) > _MAX_RANKS_NAMED:
            listed += f" and {len(absent) - _MAX_RANKS_NAMED} more"
        noun = "ranks" if len(absent) > 1 else "rank"
        raise ResumerError(f"{noun} {listed} did not {doing}.")

    def meet(self, serial: int, timeout: float) -> Meeting:
        """Arrive, and wait for the others. All ranks get the same verdict, however late they come."""
        if self.arrive(serial) == self.group.size:
            return self.decide(serial, Meeting.MET)
        with contextlib.suppress(RuntimeError):  # the timeout
            self.group.store.wait([f"{self.name}/verdict/{serial}"], timedelta(seconds=timeout))
        return self.decide(serial, Meeting.LATE)

    def decide(self, serial: int, verdict: Meeting) -> Meeting:
        """Propose a verdict, and return the first one that any rank has proposed."""
        first = self.group.store.compare_set(f"{self.name}/verdict/{serial}", "", verdict.value)
        return Meeting(first.decode())

    def receipts(self, serial: int) -> list[Any]:
        """Return every rank's receipt, and delete the count. Only one rank may call this, after `wait`."""
        keys = [f"{self.name}/{rank}" for rank in range(self.group.size)]
        self.group.store.delete_key(f"{self.name}/count/{serial}")
        arrivals = []
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            arrivals += self.group.store.multi_get(keys[start : start + _KEYS_AT_ONCE])
        return [json.loads(arrival)[1] for arrival in arrivals]

    def _has_arrived(self, rank: int, serial: int) -> bool:
        key = f"{self.name}/{rank}"
        return bool(self.group.store.check([key]) and json.loads(self.group.store.get(key))[0] == serial)
