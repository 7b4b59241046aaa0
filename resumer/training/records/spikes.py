"""Whether a logged value has spiked, and stays up."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

HISTORY, LEAST_HISTORY = 100, 10


class Spikes:
    """A spike is a value of over `factor` times the median of those before. Rank 0 alone has the values."""

    def __init__(self, name: str | None, factor: float, patience: int) -> None:
        self.name = name
        self._factor = factor
        self._patience = patience
        self._history: deque[float] = deque(maxlen=HISTORY)
        self._last_step = -1
        self._high_values = 0
        self.since: int | None = None
        """The step of the spike that has not yet recovered."""

    @property
    def is_confirmed(self) -> bool:
        return self._high_values >= self._patience

    def add(self, record: Mapping[str, Any]) -> None:
        value = record.get(self.name or "")
        if not isinstance(value, (int, float)) or record["step"] <= self._last_step or self.is_confirmed:
            return
        self._last_step = record["step"]
        usual = statistics.median(self._history) if len(self._history) >= LEAST_HISTORY else math.inf
        if math.isfinite(value) and not value - usual > (self._factor - 1) * abs(usual):
            self._history.append(value)
            self.since, self._high_values = None, 0
        else:
            self.since = record["step"] if self.since is None else self.since
            self._high_values += 1

    def get(self) -> dict[str, Any]:
        return {"name": self.name, "history": list(self._history), "step": self._last_step}

    def set(self, saved: Mapping[str, Any] | None) -> None:
        if saved and saved["name"] == self.name:
            self._history.extend(saved["history"])
            self._last_step = saved["step"]
