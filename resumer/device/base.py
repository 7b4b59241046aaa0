"""What resumer asks of a device. This base class is the CPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch

HOST = torch.device("cpu")


class Event(Protocol):
    """A point in a device's queue of work."""

    def query(self) -> bool:
        """Return whether the device has got there."""

    def synchronize(self) -> None:
        """Wait until it has."""


class Device:
    """One device of this process. Any thread may call it."""

    def __init__(self, device: torch.device) -> None:
        self.torch = device

    def bind_thread(self) -> None:
        """Make it the calling thread's current device."""

    def pin(self, buffer: torch.Tensor) -> Callable[[], object]:
        """Make copies into this host memory fast. Returns the function to call before the memory is freed."""
        return lambda: None

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Copy to or from the host, as part of the thread's work: see `synchronize`, `event` and `side_stream`."""
        target.copy_(source)

    def synchronize(self) -> None:
        """Wait for all work that has been queued."""

    def event(self) -> Event | None:
        """Return the present end of the calling thread's queue, or None if all its work is done."""
        return None

    @contextlib.contextmanager
    def side_stream(self, number: int = 0) -> Iterator[None]:
        """Run the block's work beside training, and beside other numbers'. The end of the block waits for it."""
        yield

    def in_background(self, work: Callable[[], torch.Tensor]) -> torch.futures.Future[torch.Tensor]:
        """Do the work beside the backward pass, after all that was given before. Does not wait."""
        future: torch.futures.Future[Callable[[], torch.Tensor]] = torch.futures.Future()
        self._worker.submit(work).add_done_callback(lambda done: future.set_result(done.result))
        return future.then(lambda done: done.value()())  # Only an error that is raised here reaches DDP.

    def describe(self) -> dict[str, str]:
        """Return the facts of its hardware and libraries that decide its results, by a name that users understand."""
        return {}

    @property
    def name(self) -> str:
        return f"cpu ({torch.backends.cpu.get_cpu_capability()})"

    @functools.cached_property
    def _worker(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "resumer-reduce")
