"""Move bytes between a device and the host at the hardware's speed.

A lane is a stream with a slab of pinned memory. A few threads each work one, so copying, hashing and I/O overlap.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from resumer import device as devices
from resumer.checkpoint import threads
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.rankfile import BLOCK, checksum
from resumer.log import log

LANES = 4
SLAB_BYTES = 4 * BLOCK
_MAKING = threading.Lock()

Checked = tuple[memoryview, int]
"""A block in host memory, and its checksum."""


class Lane:
    def __init__(self, device: torch.device, number: int, slab: torch.Tensor) -> None:
        self._device = devices.of(device)
        self._number = number
        self.slab = slab
        self.is_sound = True
        """Whether its copies have given what plain ones give."""

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which to begin copies. They are complete at its end."""
        return self._device.side_stream(self._number)

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if self.is_sound and self._device.torch in (source.device, target.device):
            self._device.copy(source, target)
        else:
            target.copy_(source)

    def check(self) -> None:
        sent, received = self.slab[: 2 * 4096].chunk(2)
        sent.copy_(torch.arange(len(sent), device="cpu") % 251)
        there = torch.zeros_like(sent, device=self._device.torch)
        self._device.synchronize()
        with self.working():
            self.copy(sent, there)
            self.copy(there, received)
        if not (received.equal(sent) and there.cpu().equal(sent)):
            self.is_sound = False
            log.warning("a copy on a side stream gave other bytes than a plain one, so plain ones are used.")


def _free_lanes(device: torch.device) -> queue.SimpleQueue[Lane]:
    with _MAKING:
        return _make_lanes(device)


@functools.cache
def _make_lanes(device: torch.device) -> queue.SimpleQueue[Lane]:
    memory = tensors.host_buffer(LANES * SLAB_BYTES)
    with devices.of(device).side_stream(1):
        devices.of(device).pin(memory)
    free: queue.SimpleQueue[Lane] = queue.SimpleQueue()
    for number, slab in enumerate(memory.chunk(LANES), 1):
        lane = Lane(device, number, slab)
        lane.check()
        free.put(lane)
    return free


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator[Lane]:
    """Lend a free lane.

    A side stream does not wait for the work that training has queued. Synchronize the device first.
    """
    lane = _free_lanes(device).get()
    try:
        yield lane
    finally:
        _free_lanes(device).put(lane)


def to_host(blocks: Iterable[torch.Tensor]) -> Generator[Checked, None, None]:
    """Yield a host copy of each block of flat bytes, with its checksum. A copy is good until the next is taken."""
    ahead: collections.deque[tuple[contextlib.ExitStack, Future[list[Checked]]]] = collections.deque()
    pool = ThreadPoolExecutor(LANES, "resumer-lane")
    try:
        for batch in _slabs(blocks):
            if len(ahead) == LANES:
                yield from ahead[0][1].result()
                ahead.popleft()[0].close()
            loan = contextlib.ExitStack()
            lane = loan.enter_context(borrowed(batch[0].device))
            ahead.append((loan, threads.submit(pool, functools.partial(_fetch, lane, batch))))
        for _, fetching in ahead:
            yield from fetching.result()
    finally:
        pool.shutdown()
        for loan, _ in ahead:
            loan.close()


def _slabs(blocks: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch: list[torch.Tensor] = []
    size = 0
    for block in blocks:
        if batch and (size + len(block) > SLAB_BYTES or block.device != batch[0].device):
            yield batch
            batch = []
            size = 0
        batch.append(block)
        size += len(block)
    if batch:
        yield batch


def _fetch(lane: Lane, batch: list[torch.Tensor]) -> list[Checked]:
    sizes = [len(block) for block in batch]
    places = lane.slab[: sum(sizes)].split(sizes)
    with lane.working():
        for block, place in zip(batch, places, strict=True):
            lane.copy(block, place)
    return [(view, checksum(view)) for view in map(tensors.memory, places)]
