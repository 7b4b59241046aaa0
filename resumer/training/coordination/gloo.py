"""Workarounds for gloo: few sockets and a quick all-reduce on many ranks, and an exit that does not abort."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from resumer.ipc.processes import wait_until

PATIENCE_SECONDS = 5.0

_LAZY = "TORCH_GLOO_LAZY_INIT"
_FIRST_TAG = 2**30
"""Above the tags that the training thread uses on the same group."""


@contextlib.contextmanager
def connecting_lazily() -> Iterator[None]:
    """Have a group that is made in the block connect only the ranks that talk. A full mesh fails on many nodes."""
    if _LAZY in os.environ:
        yield
        return
    os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY]


class Rounds:
    """Takes the maximum of a small tensor over N ranks in log2(N) rounds, where gloo's own ring needs 2(N - 1).

    In round k each rank sends what it knows to the rank 2^k ahead. A thread of its own does the waiting.
    """

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._jobs: queue.SimpleQueue[tuple[torch.Tensor, Future[None]]] = queue.SimpleQueue()
        # Not an executor: that would refuse the votes of a final save, which is made as Python exits.
        threading.Thread(target=self._serve, name="resumer-vote", daemon=True).start()

    def start(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Begin to reduce the tensor in place. Return a function that waits for the result."""
        done = Future[None]()
        self._jobs.put((tensor, done))
        return done.result

    def _serve(self) -> None:
        while True:
            tensor, done = self._jobs.get()
            try:
                self._reduce(tensor)
            except RuntimeError as error:
                done.set_exception(error)
            else:
                done.set_result(None)

    def _reduce(self, tensor: torch.Tensor) -> None:
        rank = self._gloo.rank()
        size = self._gloo.size()
        received = torch.empty_like(tensor)
        own_values = tensor.numpy()
        received_values = received.numpy()
        for number in range((size - 1).bit_length()):
            distance = 1 << number
            works = (
                self._gloo.recv([received], (rank - distance) % size, _FIRST_TAG + number),
                self._gloo.send([tensor], (rank + distance) % size, _FIRST_TAG + number),
            )
            for work in works:
                work.wait()
            own_values.clip(min=received_values, out=own_values)


def wait_until_idle() -> None:
    """Wait until none of gloo's threads is running, so that they cannot abort a rank that has ended well.

    Call this at exit. After a collective has returned, the thread that ran it frees its tensors, and needs the GIL
    for that. If it still waits for the GIL when Python shuts down, the process dies with "terminate called without
    an active exception". Closing the groups would join those threads, but it would also wait for any collective
    that a peer never enters.
    """
    # Reading a file lets go of the GIL, so a thread that waits for it shows as running.
    wait_until(
        lambda: not any(map(_is_busy, Path("/proc/self/task").glob("*/stat"))), PATIENCE_SECONDS, pause=0.001
    )


def _is_busy(stat: Path) -> bool:
    with contextlib.suppress(OSError):  # The thread has ended.
        return b"(pt_gloo_runloop) R" in stat.read_bytes()
    return False
