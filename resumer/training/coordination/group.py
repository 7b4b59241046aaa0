"""The ranks as a group: join it, and agree on small things over a channel that training never uses."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from resumer.errors import InputError, Refused, ResumerError

T = TypeVar("T")

_stores: Any = dist  # Its type stubs leave these public classes out.


class Group:
    def __init__(self, gpus: bool | None, supervised: bool) -> None:
        self.device = _device(gpus)
        if not dist.is_initialized():
            _join(self.device)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.nodes = max(1, self.size // int(os.environ.get("LOCAL_WORLD_SIZE", self.size)))
        # Under a supervisor the watchdog judges hangs, and one rank may be busy alone for hours.
        patience = timedelta(days=7) if supervised else timedelta(hours=2)
        self.gloo: Any = dist.new_group(backend="gloo", timeout=patience) if self.size > 1 else None
        # Private, but the only way to the store that the ranks already share.
        self.store = _stores.PrefixStore("resumer", dist.distributed_c10d._get_default_store())
        self.host = os.uname().nodename

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.gloo:
            dist.broadcast_object_list(box, src=0, group=self.gloo)
        return box[0]

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        if not self.gloo or not numbers:
            return [int(number) for number in numbers]
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.gloo)
        return tensor.tolist()

    def same(self, digest: int) -> bool:
        highest, lowest = self.maximum([digest >> 1, -(digest >> 1)])
        return highest == -lowest

    def gather_any(self, value: T | None) -> list[T]:
        """All values that are not None. It costs one small reduction when there are none."""
        if not self.maximum([value is not None])[0]:
            return []
        values = [value] * self.size
        if self.gloo:
            dist.all_gather_object(values, value, group=self.gloo)
        return [each for each in values if each is not None]

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or raises its error."""
        result, error = None, None
        if self.rank == 0:
            try:
                result = work()
            except (ResumerError, OSError) as raised:
                error = _portable(raised)
        result, error = self.broadcast((result, error))
        if error:
            raise error
        return result  # type: ignore[return-value]

    def together(self, work: Callable[[], T]) -> T:
        """Every rank does the work. If one is refused, all are, with its reason."""
        result, error = None, None
        try:
            result = work()
        except (Refused, InputError) as raised:
            error = _portable(raised)
        if errors := self.gather_any(error):
            raise errors[0]
        return result  # type: ignore[return-value]


def _portable(error: Exception) -> Exception:
    return Refused(str(error)) if isinstance(error, Refused) else error


def _device(gpus: bool | None) -> torch.device:
    if gpus is False or (gpus is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        if gpus is None and dist.is_initialized() and "nccl" not in dist.get_backend():
            return torch.device("cpu")
        raise InputError(
            f"local rank {index} needs a GPU, but torch {torch.__version__} sees {count} on {os.uname().nodename}.\n"
            "Check gpus_per_node and procs_per_node, and that this torch was built for CUDA."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _join(device: torch.device) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:  # A group of one, so that a script written for DDP also runs under bare `python`.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group(backend, store=_stores.HashStore(), rank=0, world_size=1)
