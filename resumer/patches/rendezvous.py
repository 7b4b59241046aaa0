"""Have the ranks meet at torchrun's store, whichever address the script names.

A script that is written for `srun` works out an address and a port by itself. Under torchrun no rank serves a store,
so all would wait there in vain.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from resumer.patches import after_import, base


def install() -> None:
    """Note torchrun's address. Call it before the script has had a chance to change torchrun's variables."""
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    redirect = functools.partial(_redirect, address, int(os.environ["WORLD_SIZE"]))
    after_import.install("torch.distributed.rendezvous", redirect)


class Tally:
    """Counts the ranks that have come to a place, at torchrun's store. Nobody waits. Make it before the script runs."""

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self._size = int(os.environ["WORLD_SIZE"])
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._places: set[str] = set()

    @functools.cached_property
    def _store(self) -> Any:
        return sys.modules["torch.distributed"].TCPStore(*self._address, wait_for_workers=False)

    def count(self, place: str) -> bool:
        """Count this rank, once for each place, and return whether all have come."""
        is_new = place not in self._places
        self._places.add(place)
        return self._size == 1 or self._store.add(f"resumer/tally/{place}", int(is_new)) == self._size


def _redirect(address: tuple[str, int], job_size: int, rendezvous: Any) -> None:
    base.require(
        rendezvous,
        _create_c10d_store="hostname, port, rank, world_size, ...",
        _torchelastic_use_agent_store="",
    )
    original = rendezvous._create_c10d_store

    def connect(hostname: str, port: int, rank: int, world_size: int, *more: Any, **options: Any) -> Any:
        is_unserved = rendezvous._torchelastic_use_agent_store() and (hostname, port) != address
        if is_unserved and world_size == job_size:
            store = original(*address, rank, world_size, *more, **options)
            return sys.modules["torch.distributed"].PrefixStore(f"port {port}", store)
        return original(hostname, port, rank, world_size, *more, **options)

    base.replace(rendezvous, "_create_c10d_store", connect)
