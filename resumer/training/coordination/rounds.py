"""The maximum of a small tensor over all ranks, in log2(N) rounds. gloo's own all-reduce is a ring of 2(N - 1)."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

_FIRST_TAG = 2**30
"""Above those that the training thread uses on the same group."""


class Rounds:
    """In round k each rank sends what it knows to the rank 2^k ahead. A thread of its own does the waiting."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._jobs: queue.SimpleQueue[tuple[torch.Tensor, Future[None]]] = queue.SimpleQueue()
        # Not an executor: that would refuse the votes of a final save, which is made as Python exits.
        threading.Thread(target=self._serve, name="resumer-vote", daemon=True).start()

    def start(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Reduces in place. Returns a function that waits for that."""
        self._jobs.put((tensor, done := Future[None]()))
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
        gloo, theirs = self._gloo, torch.empty_like(tensor)
        rank, size, mine, received = gloo.rank(), gloo.size(), tensor.numpy(), theirs.numpy()
        for number in range((size - 1).bit_length()):
            tag, distance = _FIRST_TAG + number, 1 << number
            works = (
                gloo.recv([theirs], (rank - distance) % size, tag),
                gloo.send([tensor], (rank + distance) % size, tag),
            )
            for work in works:
                work.wait()
            mine.clip(min=received, out=mine)
