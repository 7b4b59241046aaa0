"""metrics.jsonl: one record per step, over all attempts. Rank 0 alone writes it."""

from __future__ import annotations

import json
import math
import os
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from resumer.errors import InputError

TREND_POINTS = 40


def scalar(name: str, value: Any) -> Any:
    """A number or text, or a tensor that is on its way to the CPU."""
    if name == "step":
        raise InputError("run.log adds the step by itself. Give that value another name.")
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        value = value.detach()
        return value.item() if value.is_cpu else value.to("cpu", non_blocking=value.is_cuda, copy=True)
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
        self._plotted: int | None = None
        self._records: deque[tuple[dict[str, Any], torch.cuda.Event | None]] = deque()
        self._offset = 0
        """Where the first record in memory belongs in the file."""
        self._rewound = False

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """The values have been through `scalar`."""
        event = None
        if any(isinstance(value, torch.Tensor) for value in values.values()) and torch.cuda.is_available():
            (event := torch.cuda.Event()).record()
        record, earlier = (
            self._records.pop()
            if self._records and self._records[-1][0]["step"] == step
            else ({"step": step}, None)
        )
        self._records.append(({**record, **values}, event or earlier))

    def flush(self, *, wait: bool = False) -> None:
        """Without `wait`, only what the device has already delivered."""
        lines = []
        for record, event in self._records:
            if event and wait:
                event.synchronize()
            elif event and not event.query():
                break
            record.update({k: v.item() for k, v in record.items() if isinstance(v, torch.Tensor)})
            self.latest.update(
                {k: float(v) for k, v in record.items() if k != "step" and isinstance(v, (int, float))}
            )
            lines.append(json.dumps({k: _finite(v) for k, v in record.items()}).encode() + b"\n")
            if not self.trend:
                self._plot(record["step"])
        if lines:
            self._plot(self._records[len(lines) - 1][0]["step"])
        elif self._rewound:
            return
        # At a fixed offset: were a superseded attempt to wake up, it would write the same bytes there.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with os.fdopen(descriptor, "wb") as file:
            if not self._rewound:
                self._offset = min(self._offset, os.fstat(descriptor).st_size)
                file.truncate(self._offset)
                self._rewound = True
            file.seek(self._offset)
            file.write(b"".join(lines))
            file.flush()
            if os.fstat(descriptor).st_size > file.tell() and len(lines) == len(self._records):
                file.truncate()
        for line in lines[: len(self._records) - 1]:
            self._offset += len(line)
            self._records.popleft()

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
        """Call after `flush(wait=True)`. Records that could not be written travel in the checkpoint."""
        return {
            "offset": self._offset,
            "records": [record for record, _ in self._records],
            "latest": dict(self.latest),
        }

    def set(self, saved: Mapping[str, Any]) -> None:
        self._offset, self.latest, self._rewound = saved["offset"], saved["latest"], False
        self._records = deque((record, None) for record in saved["records"])
