"""The ranks as a group: join it, and agree on small things over a channel that training never uses."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from resumer.errors import InputError, Refused, ResumerError, Stopping
from resumer.patches import collectives
from resumer.training.coordination import gloo_exit, wire
from resumer.training.coordination.placement import Placement
from resumer.training.coordination.rounds import Rounds

T = TypeVar("T")

LONGEST_RING = 8
"""Up to this many ranks, gloo's all-reduce costs less than a thread in Python."""

_NEW_NCCL = torch.__version__ >= "2.15"
_c10d: Any = dist  # Its type stubs leave some public classes out.


class Group:
    """This rank's place among the others. Its methods are collective, and for the training thread.

    The gloo group is unknown to `torch.distributed`, so it outlasts the script's `destroy_process_group`.
    """

    def __init__(self, gpus: bool | None, supervised: bool, store: Any, *, will_join: bool) -> None:
        """`gpus`: whether the job has asked for any. None: use them if there are any.

        `store` is where the ranks meet, if torch's own variables do not say. `will_join`: `join` is to follow.
        """
        placement = Placement(gpus, will_join=will_join)
        atexit.register(gloo_exit.wait_until_idle)
        self._shared_store, rank, size = _meet(store)
        # Under a supervisor the watchdog judges hangs, and one rank may be busy alone for hours.
        patience = 7 * 86400.0 if supervised else 7200.0
        self.connect(self._shared_store, rank, size, patience)
        self.nodes = max(1, self.size // int(os.environ.get("LOCAL_WORLD_SIZE", self.size)))
        self.host = os.uname().nodename
        self.device = placement.choose(self.gather_any(placement.report()))

    def join(self) -> None:
        """Make torch's default process group, unless the script has."""
        if dist.is_initialized():
            return
        on_gpu = self.device.type == "cuda"
        if self.size == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=self._shared_store,
            rank=self.rank,
            world_size=self.size,
            # From torch 2.15 on, NCCL takes the GPU of the local rank unless it is told. Every rank must tell it
            # then, since a mesh makes its groups in another way on those that have.
            device_id=self.device if on_gpu and _NEW_NCCL else None,
        )

    def connect(self, store: Any, rank: int, size: int, patience: float) -> None:
        """`patience`: how many seconds to wait for another rank."""
        self.rank, self.size, self.patience = rank, size, patience
        self.store = _c10d.PrefixStore("resumer", store)
        self._gloo = self.subgroup("gloo", range(size))
        self._rounds = Rounds(self._gloo) if size > LONGEST_RING else None
        self._largest = _c10d.AllreduceOptions()
        self._largest.reduceOp = dist.ReduceOp.MAX

    def subgroup(self, name: str, ranks: Sequence[int]) -> Any:
        """A new gloo group of these ranks, which alone call this. None for a single rank."""
        if len(ranks) == 1:
            return None
        store = _c10d.PrefixStore(name, self.store)
        return _c10d.ProcessGroupGloo(
            store, ranks.index(self.rank), len(ranks), timedelta(seconds=self.patience)
        )

    def start_maximum(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Begin to reduce the tensor in place. Returns a function that waits for the result."""
        collectives.count_own()
        if self._rounds:
            return self._rounds.start(tensor)
        return self._gloo.allreduce([tensor], self._largest).wait if self._gloo else lambda: None

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        if not self._gloo:
            return value
        buffer = self._padded(value if self.rank == 0 else None)
        self._gloo.broadcast(buffer, 0).wait()
        return value if self.rank == 0 else wire.loads(buffer.numpy().tobytes())

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        if not self._gloo or not numbers:
            return [int(number) for number in numbers]
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self.start_maximum(tensor)()
        return tensor.tolist()

    def _padded(self, value: object) -> torch.Tensor:
        """The value as bytes, at the same length on all ranks."""
        data = bytearray(wire.dumps(value))
        return torch.frombuffer(data.ljust(self.maximum([len(data)])[0]), dtype=torch.uint8)

    def same(self, digest: int) -> bool:
        highest, lowest = self.maximum([digest >> 1, -(digest >> 1)])
        return highest == -lowest

    def gather_any(self, value: T | None) -> list[T]:
        """All values that are not None. It costs one small reduction when there are none."""
        if not self.maximum([value is not None])[0]:
            return []
        values = [value]
        if self._gloo:
            mine = self._padded(value)
            buffers = [torch.empty_like(mine) for _ in range(self.size)]
            self._gloo.allgather([buffers], [mine]).wait()
            values = [wire.loads(buffer.numpy().tobytes()) for buffer in buffers]
        return [each for each in values if each is not None]

    def pass_on(self, value: T, distance: int) -> T:
        """Send a value to the rank that far ahead. Returns that of the rank that far behind."""
        mine = self._padded(value)
        self.pass_on_tensors([mine], [theirs := torch.empty_like(mine)], distance)
        received: T = wire.loads(theirs.numpy().tobytes())
        return received

    def pass_on_tensors(
        self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], distance: int
    ) -> None:
        ahead, behind = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        works = [self._gloo.recv([each], behind, tag) for tag, each in enumerate(received)]
        for work in [*works, *(self._gloo.send([each], ahead, tag) for tag, each in enumerate(sent))]:
            work.wait()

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
        except (Refused, InputError, Stopping) as raised:
            error = _portable(raised)
        if errors := self.gather_any(error):
            raise errors[0]
        return result  # type: ignore[return-value]


def _portable(error: Exception) -> Exception:
    return Refused(str(error)) if isinstance(error, Refused) else error


def _meet(store: Any) -> tuple[Any, int, int]:
    """Return the store that all ranks share, this rank and their number. It makes no process group."""
    if dist.is_initialized():
        return _c10d.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()
    if store is not None:
        return store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        store, rank, size = next(_c10d.rendezvous("env://"))
        return store, rank, size
    return _c10d.HashStore(), 0, 1
