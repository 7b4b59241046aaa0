"""The values that the script logs: write them to metrics.jsonl, and notice when one spikes.

The file has one record per step, over all attempts. Rank 0 alone has the values, and writes it.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import os
import statistics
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
SPIKE_HISTORY = 100
LEAST_SPIKE_HISTORY = 10


class _InTransit:
    """A number that is being copied from a device to the host, without making training wait."""

    def __init__(self, value: torch.Tensor) -> None:
        self.copy = value.to("cpu", non_blocking=value.is_cuda, copy=True)
        self.event = devices.of(value.device).event()

    def has_arrived(self, *, wait: bool) -> bool:
        if self.event and wait:
            self.event.synchronize()
        return self.event is None or self.event.query()


def scalar(name: str, value: Any) -> Any:
    """Return a logged value as a number, text or None. For a tensor on a device, only start its copy to the host."""
    if name == "step":
        raise InputError("run.log adds the step by itself. Give that value another name.")
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return value.item() if value.is_cpu else _InTransit(value.detach())
    if isinstance(value, (np.generic, np.ndarray)) and value.size == 1:
        value = value.item()
    if not isinstance(value, (int, float, str)) and value is not None:
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise InputError(
            f"run.log got a {type(value).__name__}{shape} for {name}. Log a single number, or text."
        )
    return value


def numbers_among(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return those of a tracker's or a trainer's values that are single numbers, by names that `run.log` takes."""
    return {str(name): value for name, value in values.items() if name != "step" and is_number(value)}


def is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    if isinstance(value, (np.generic, np.ndarray)):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, (int, float))


def _json_line(record: Mapping[str, object]) -> bytes:
    """Return a record as a line of the file. JSON has neither NaN nor infinity, so those become null."""
    lost = [name for name, value in record.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps({**record, **dict.fromkeys(lost)}).encode() + b"\n"


class Metrics:
    """Holds the records that are not yet in the file, and the latest value of each name.

    The newest record stays in memory even once written, since code between two iterations may still add to it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: dict[str, float] = {}
        self.trend: deque[float] = deque(maxlen=TREND_POINTS)
        self.on_record: Callable[[dict[str, Any]], None] = lambda record: None
        """Gets each step's values once they are on the host, and perhaps again."""
        self._plotted_step: int | None = None
        self._records: deque[dict[str, Any]] = deque()
        self._offset = 0
        """Where the first record in memory belongs in the file."""
        self._rewound = False
        self._ready = 0
        """How many of the records in memory have all their values."""
        self._written: list[bytes] = []

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """Add values to a step's record. They must have been through `scalar`."""
        if self._records and self._records[-1]["step"] == step:
            self._records[-1] = {**self._records[-1], **values}
        else:
            self._records.append({"step": step, **values})

    def names_at(self, step: int) -> list[str]:
        """Return the names that were logged at this step, or none if it is not the newest."""
        if not self._records or self._records[-1]["step"] != step:
            return []
        return [name for name in self._records[-1] if name != "step"]

    def take_in(self, *, wait: bool) -> None:
        """Update `latest` and `trend`. Without `wait`, use only what the device has already delivered."""
        self._ready = max(0, self._ready - 1)  # The last may have grown.
        for record in itertools.islice(self._records, self._ready, None):
            in_transit = {name: value for name, value in record.items() if isinstance(value, _InTransit)}
            if not all(value.has_arrived(wait=wait) for value in in_transit.values()):
                break
            record.update({name: value.copy.item() for name, value in in_transit.items()})
            for name, value in record.items():
                if name != "step" and isinstance(value, (int, float)):
                    self.latest[name] = float(value)
            self._ready += 1
            self.on_record(record)
            if not self.trend:
                self._plot(record["step"])
        if self._ready:
            self._plot(self._records[self._ready - 1]["step"])

    def _plot(self, step: int) -> None:
        """Add the loss to `trend`, or else the first value that was logged."""
        point = self.latest.get("loss", next(iter(self.latest.values()), math.nan))
        if step != self._plotted_step and math.isfinite(point):
            self.trend.append(point)
            self._plotted_step = step

    def next_write(self) -> Callable[[], None]:
        """Return a function that writes the complete records, for another thread. The last one must have returned."""
        self.forget_written()
        lines = [_json_line(record) for record in itertools.islice(self._records, self._ready)]
        return functools.partial(self._write, lines, len(self._records))

    def forget_written(self) -> None:
        """Drop the records that are in the file for good. Call this while no write is under way."""
        for line in self._written:
            self._offset += len(line)
            self._ready -= 1
            self._records.popleft()
        self._written = []

    def _write(self, lines: list[bytes], records_in_memory: int) -> None:
        """Write the lines. The first write after a start or a restore cuts off what came after the checkpoint."""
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
            if os.fstat(descriptor).st_size > file.tell() and len(lines) == records_in_memory:
                file.truncate()
        self._written = lines[: records_in_memory - 1]

    def sync(self) -> None:
        if self.path.exists():
            with self.path.open("rb") as file:
                os.fsync(file.fileno())

    def get(self) -> dict[str, Any]:
        """Return the state for a checkpoint, with the records that could not be written.

        Call this after the reporter's `flush(wait=True)`.
        """
        return {"offset": self._offset, "records": list(self._records), "latest": dict(self.latest)}

    def set(self, saved: Mapping[str, Any]) -> None:
        """Go back to what `get` returned. Call this while no write is under way."""
        self._offset = saved["offset"]
        self.latest = saved["latest"]
        self._records = deque(saved["records"])
        self._rewound = False
        self._ready = 0
        self._written = []


class Spikes:
    """Notices when the value called `name` spikes, and stays up for `patience` records.

    A spike is a value of over `factor` times the median of those before.
    """

    def __init__(self, name: str | None, factor: float, patience: int) -> None:
        self.name = name
        self._factor = factor
        self._patience = patience
        self._history: deque[float] = deque(maxlen=SPIKE_HISTORY)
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
        usual = statistics.median(self._history) if len(self._history) >= LEAST_SPIKE_HISTORY else math.inf
        if not math.isfinite(value) or value - usual > (self._factor - 1) * abs(usual):
            self.since = record["step"] if self.since is None else self.since
            self._high_values += 1
        else:
            self._history.append(value)
            self.since = None
            self._high_values = 0

    def get(self) -> dict[str, Any]:
        return {"name": self.name, "history": list(self._history), "step": self._last_step}

    def set(self, saved: Mapping[str, Any] | None) -> None:
        if saved and saved["name"] == self.name:
            self._history.extend(saved["history"])
            self._last_step = saved["step"]
