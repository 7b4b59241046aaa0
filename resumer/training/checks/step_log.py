"""Keep the log of fingerprints, and compare each step that was made before with its fingerprint there."""

from __future__ import annotations

import collections
import functools
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash

from resumer import device as devices
from resumer.checkpoint.format import sharded, tensors
from resumer.exactness import fingerprints
from resumer.exactness.fingerprints import Fingerprint
from resumer.snapshot import digests
from resumer.training.base.component import Capture
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.data.batches import leaves
from resumer.training.records.reporter import Reporter

WRITE_SECONDS = 1.0
_BATCH_BYTES = 32 * 1024
_BATCH_PARTS = 8
_SAMPLE_SIZE = 256
_MOST_SAMPLES = 6


class StepLog(Observer):
    """Never waits for a device: a step's record is made once its samples have arrived.

    `on_compared` is called at the first step that differs from `expected`, or else at the last one that is in it.
    """

    def __init__(
        self,
        reporter: Reporter,
        rank: int,
        expected: Mapping[int, Fingerprint],
        on_compared: Callable[[int, bool], None],
    ) -> None:
        self._reporter = reporter
        self._file = fingerprints.file_of(reporter.attempt, rank)
        self._expected = dict(expected)
        self._on_compared = on_compared
        self._batch = 0
        self._samples: list[torch.Tensor] = []
        self._devices: set[torch.device] = set()
        self._in_transit: collections.deque[tuple[int, int, list[torch.Tensor], list[Any]]] = (
            collections.deque()
        )
        self._unwritten = bytearray()
        self._written_at = time.monotonic()

    def iteration_begins(self, position: LoopPosition, batch: Any) -> None:
        self._samples = []  # A resume may skip what has stepped between two iterations.
        digest = xxhash.xxh32()
        for _, leaf in itertools.islice(leaves(batch), _BATCH_PARTS):
            is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested
            if is_plain and leaf.is_cpu and leaf.is_contiguous():
                digest.update(tensors.memory(leaf)[:_BATCH_BYTES])
        self._batch = digest.intdigest()

    def any_optimizer_stepped(self, optimizer: Any) -> None:
        """Sample the first weight that has stepped, and the last two. Any other difference soon reaches them."""
        if len(self._samples) >= _MOST_SAMPLES or not optimizer.param_groups:
            return
        first = filter(_has_stepped, optimizer.param_groups[0]["params"])
        last = filter(_has_stepped, reversed(list(optimizer.param_groups[-1]["params"])))
        for weight in (*itertools.islice(first, 1), *itertools.islice(last, 2)):
            shard = sharded.local(weight).detach()
            if type(shard) is torch.Tensor and shard.layout == torch.strided and shard.is_contiguous():
                sample = shard.view(-1)[:: shard.numel() // _SAMPLE_SIZE | 1].clone()
                self._samples.append(sample.to("cpu", non_blocking=shard.is_cuda))
                self._devices.add(shard.device)

    def iteration_ended(self, position: LoopPosition) -> None:
        events = [devices.of(device).event() for device in self._devices if device.type != "cpu"]
        if self._reporter.live:
            self._in_transit.append((position.step, self._batch, self._samples, events))
        self._samples = []
        while self._in_transit and all(event.query() for event in self._in_transit[0][3] if event):
            self._record()
        if time.monotonic() - self._written_at > WRITE_SECONDS:
            self._write()

    def saving(self, capture: Capture) -> None:
        while self._in_transit:  # The capture has waited for the devices.
            self._record()
        self._write()

    def _record(self) -> None:
        step, batch, samples, _ = self._in_transit.popleft()
        weights = xxhash.xxh32_intdigest(b"".join(map(tensors.memory, samples)))
        self._unwritten += fingerprints.RECORD.pack(step % 2**32, batch, weights)
        expected = self._expected.pop(step, None)
        if expected and (expected.weights != weights or not self._expected):
            self._expected = {}
            self._on_compared(step, expected.weights == weights)

    def exiting(self) -> None:
        self._write()

    def _write(self) -> None:
        if self._unwritten:
            self._reporter.writer.submit(functools.partial(self._append, bytes(self._unwritten)))
        self._unwritten.clear()
        self._written_at = time.monotonic()

    def _append(self, data: bytes) -> None:
        with self._file.open("ab") as file:
            file.write(data)


def _has_stepped(weight: torch.Tensor) -> bool:
    return weight.grad is not None and digests.size_of(weight) > 0
