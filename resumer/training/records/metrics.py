"""metrics.jsonl: one record per step, over all attempts. Rank 0 alone writes it."""

from __future__ import annotations

import functools
import itertools
import json
import math
import os
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from resumer import device as devices
from resumer.errors import InputError
from resumer.rundir import files

TREND_POINTS = 40


class _OnItsWay:
    """A number on a device. It is copied to the host without making training wait."""

    def __init__(self, value: torch.Tensor) -> None:
        self.copy = value.to("cpu", non_blocking=value.is_cuda, copy=True)
        self.event = devices.of(value.device).event()

    def has_arrived(self, *, wait: bool) -> bool:
        if self.event and wait:
            self.event.synchronize()
        return self.event is None or self.event.query()


def scalar(name: str, value: Any) -> Any:
    """A number or text, or a tensor that is on its way to the CPU."""
    if name == "step":
        raise InputError("run.log adds the step by itself. Give that value another name.")
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return value.item() if value.is_cpu else _OnItsWay(value.detach())
    if isinstance(value, (np.generic, np.ndarray)) and value.size == 1:
        value = value.item()
    if not isinstance(value, (int, float, str)) and value is not None:
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise InputError(
            f"run.log got a {type(value).__name__}{shape} for {name}. Log a single number, or text."
        )
    return value


def _finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Metrics:
    """The newest record stays in memory, since code between two iterations may still add to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: dict[str, float] = {}
        self.trend: deque[float] = deque(maxlen=TREND_POINTS)
        self.on_record: Callable[[dict[str, Any]], None] = lambda record: None
        """Gets each step's values once they are on the host, and perhaps again."""
        self._plotted: int | None = None
        self._records: deque[dict[str, Any]] = deque()
        self._offset = 0
        """Where the first record in memory belongs in the file."""
        self._rewound = False
        self._ready = 0
        """How many of the records in memory have all their values."""
        self._written: list[bytes] = []

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """The values have been through `scalar`."""
        same_step = self._records and self._records[-1]["step"] == step
        self._records.append({**(self._records.pop() if same_step else {"step": step}), **values})

    def names_at(self, step: int) -> list[str]:
        """Of the values that were logged at this step, if it is the newest."""
        newest = self._records[-1] if self._records else {}
        return [name for name in newest if name != "step"] if newest.get("step") == step else []

    def take_in(self, *, wait: bool) -> None:
        """Update `latest` and `trend`. Without `wait`, only by what the device has already delivered."""
        self._ready = max(0, self._ready - 1)  # The last may have grown.
        for record in itertools.islice(self._records, self._ready, None):
            coming = {name: value for name, value in record.items() if isinstance(value, _OnItsWay)}
            if not all(each.has_arrived(wait=wait) for each in coming.values()):
                break
            record.update({name: each.copy.item() for name, each in coming.items()})
            self.latest.update(
                {k: float(v) for k, v in record.items() if k != "step" and isinstance(v, (int, float))}
            )
            self._ready += 1
            self.on_record(record)
            if not self.trend:
                self._plot(record["step"])
        if self._ready:
            self._plot(self._records[self._ready - 1]["step"])

    def next_write(self) -> Callable[[], None]:
        """A function for another thread. The one before must have returned."""
        self.forget_written()
        ready = itertools.islice(self._records, self._ready)
        lines = [json.dumps({k: _finite(v) for k, v in each.items()}).encode() + b"\n" for each in ready]
        return functools.partial(self._write, lines, len(self._records))

    def forget_written(self) -> None:
        """Call while no write is under way."""
        for line in self._written:
            self._offset, self._ready = self._offset + len(line), self._ready - 1
            self._records.popleft()
        self._written = []

    def _write(self, lines: list[bytes], known: int) -> None:
        if not lines and self._rewound:
            return
        # At a fixed offset: were a superseded attempt to wake up, it would write the same bytes there.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with os.fdopen(descriptor, "wb") as file:
            if not self._rewound:
                files.refresh(descriptor)
                self._offset = min(self._offset, os.fstat(descriptor).st_size)
                file.truncate(self._offset)
                self._rewound = True
            file.seek(self._offset)
            file.write(b"".join(lines))
            file.flush()
            if os.fstat(descriptor).st_size > file.tell() and len(lines) == known:
                file.truncate()
        self._written = lines[: known - 1]

    def _plot(self, step: int) -> None:
        point = self.latest.get("loss", next(iter(self.latest.values()), math.nan))
        if step != self._plotted and math.isfinite(point):
            self.trend.append(point)
            self._plotted = step

    def sync(self) -> None:
        if self.path.exists():
            with self.path.open("rb") as file:
                os.fsync(file.fileno())

    def get(self) -> dict[str, Any]:
        """Call after the reporter's `flush(wait=True)`. Records that could not be written travel in the checkpoint."""
        return {
            "offset": self._offset,
            "records": list(self._records),
            "latest": dict(self.latest),
        }

    def set(self, saved: Mapping[str, Any]) -> None:
        """Call while no write is under way."""
        self._offset, self.latest, self._rewound = saved["offset"], saved["latest"], False
        self._records, self._ready, self._written = deque(saved["records"]), 0, []
