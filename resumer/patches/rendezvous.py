"""Have the ranks meet at torchrun's store, whichever address the script names.

A script that is written for `srun` works out an address and a port by itself. Under torchrun no rank serves a store,
so all would wait there in vain.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from resumer.ipc import processes
from resumer.patches import base

_address: tuple[str, int] | None = None


def install() -> None:
    """Note torchrun's address. Call it before the script has had a chance to change torchrun's variables."""
    global _address
    _address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    redirect = functools.partial(_redirect, _address, int(os.environ["WORLD_SIZE"]))
    base.after_import("torch.distributed.rendezvous", redirect)


class Tally:
    """Counts the ranks that have come to a loop. Nobody waits. Make it before the script runs.

    It counts at torchrun's store, or under a user's own launcher at that of the script's process group.
    """

    def __init__(self) -> None:
        self.rank, self._size = processes.own_place()
        self._loops: set[str] = set()

    @functools.cached_property
    def _store(self) -> Any:
        dist = sys.modules["torch.distributed"]
        if _address:
            return dist.TCPStore(*_address, wait_for_workers=False)
        is_shared = dist.is_initialized() and dist.get_world_size() == self._size
        return dist.group.WORLD.get_group_store() if is_shared else None

    def count(self, loop: str) -> bool:
        """Count this rank, once for each loop, and return whether all have come, as far as can be told."""
        is_new = loop not in self._loops
        self._loops.add(loop)
        if self._size == 1 or self._store is None:
            return True
        return bool(self._store.add(f"resumer/tally/{loop}", int(is_new)) == self._size)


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
