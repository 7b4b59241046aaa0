"""Barriers through the process group's store. They are no collectives, so a thread can use them beside
training, and when one times out it can say which ranks are absent."""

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


class Verdict(enum.Enum):
    """How a meeting of the ranks turned out."""

    MET = "met"
    LATE = "late"
    """A rank gave up waiting."""
    ABANDONED = "abandoned"
    """A rank said that it will not come."""


class Barrier:
    """Each use has a serial number, the same on all ranks. The keys are used again, so the store stays small."""

    def __init__(self, group: Group, name: str) -> None:
        self.group, self.name = group, name

    def arrive(self, serial: int, receipt: object = None) -> int:
        """Returns how many ranks have arrived."""
        collectives.count_own()
        self.group.store.set(f"{self.name}/{self.group.rank}", json.dumps([serial, receipt], default=vars))
        return int(self.group.store.add(f"{self.name}/count/{serial}", 1))

    def wait(self, serial: int, timeout: float, doing: str) -> None:
        deadline, pause = time.monotonic() + timeout, 0.0005
        while self.group.store.add(f"{self.name}/count/{serial}", 0) < self.group.size:
            if time.monotonic() > deadline:
                self.require_all(serial, f"{doing} within {timeout:.0f} s")
            time.sleep(pause := min(1.5 * pause, 0.01))

    def require_all(self, serial: int, doing: str) -> None:
        if absent := [rank for rank in range(self.group.size) if not self._arrived(rank, serial)]:
            more = f" and {len(absent) - 16} more" if len(absent) > 16 else ""
            listed = ", ".join(map(str, absent[:16])) + more
            raise ResumerError(f"rank{'s' * (len(absent) > 1)} {listed} did not {doing}.")

    def meet(self, serial: int, timeout: float) -> Verdict:
        """Arrive, and wait for the others. All ranks get the same verdict, however late they come."""
        if self.arrive(serial) == self.group.size:
            return self.decide(serial, Verdict.MET)
        with contextlib.suppress(RuntimeError):  # the timeout
            self.group.store.wait([f"{self.name}/verdict/{serial}"], timedelta(seconds=timeout))
        return self.decide(serial, Verdict.LATE)

    def decide(self, serial: int, verdict: Verdict) -> Verdict:
        """The first verdict stands."""
        return Verdict(
            self.group.store.compare_set(f"{self.name}/verdict/{serial}", "", verdict.value).decode()
        )

    def receipts(self, serial: int) -> list[Any]:
        """For one rank only, after `wait`."""
        keys = [f"{self.name}/{rank}" for rank in range(self.group.size)]
        batches = (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))
        self.group.store.delete_key(f"{self.name}/count/{serial}")
        return [json.loads(raw)[1] for batch in batches for raw in self.group.store.multi_get(batch)]

    def _arrived(self, rank: int, serial: int) -> bool:
        key = f"{self.name}/{rank}"
        return bool(self.group.store.check([key]) and json.loads(self.group.store.get(key))[0] == serial)
