"""The ranks as a group: join it, choose each rank's device, and exchange values over a channel of resumer's own."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from resumer.device import cuda
from resumer.device.base import HOST
from resumer.errors import InputError, Refused, ResumerError, Stopping
from resumer.patches import collectives
from resumer.training.coordination import gloo, wire

T = TypeVar("T")
U = TypeVar("U")

LONGEST_RING = 8
"""Up to this many ranks, gloo's all-reduce costs less than a thread in Python."""

_NEW_NCCL = torch.__version__ >= "2.15"
_c10d: Any = dist  # Its type stubs leave some public classes out.


@dataclass(frozen=True)
class GpuReport:
    """One rank's current GPU, before resumer has chosen."""

    node: str
    gpu: int
    identity: str


def _of_own_nodes(reports: Sequence[GpuReport | None]) -> list[list[GpuReport]]:
    """Return for each rank the reports from its node."""
    by_node: dict[str, list[GpuReport]] = {}
    for report in filter(None, reports):
        by_node.setdefault(report.node, []).append(report)
    return [by_node[report.node] if report else [] for report in reports]


def has_nccl() -> bool:
    """Return whether there is a default process group, and it uses NCCL."""
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


class Group:
    """This rank's place among the others. Its methods are collective, and for the training thread.

    The gloo group is unknown to `torch.distributed`, so it outlasts the script's `destroy_process_group`.
    """

    def __init__(self, gpus: bool | None, supervised: bool, store: Any, *, will_join: bool) -> None:
        """Meet the other ranks, and choose this rank's device.

        `gpus` says whether the job has asked for any. With None, they are used if there are any. `store` is where
        the ranks meet, if torch's own variables do not say. `will_join` says that a call of `join` is to follow.
        """
        uses_gpu = gpus is not False and cuda.count() > 0
        # Ahead of the rendezvous, so that the node fails without waiting for the others.
        if gpus and not uses_gpu:
            raise cuda.missing(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), promised=True)
        atexit.register(gloo.wait_until_idle)
        self._shared_store, rank, size = _rendezvous(store)
        # Under a supervisor the watchdog judges hangs, and one rank may be busy alone for hours.
        patience = 7 * 86400.0 if supervised else 7200.0
        self.connect(self._shared_store, rank, size, patience)
        self.nodes = max(1, self.size // int(os.environ.get("LOCAL_WORLD_SIZE", self.size)))
        self.host = os.uname().nodename
        with_nccl = has_nccl() if dist.is_initialized() else will_join
        self.device = self._choose_device(uses_gpu=uses_gpu, is_promised=bool(gpus), with_nccl=with_nccl)

    def _choose_device(self, *, uses_gpu: bool, is_promised: bool, with_nccl: bool) -> torch.device:
        """Return the GPU that the script has chosen, or else that of the local rank, and make it the current one."""
        is_used_already = cuda.is_started()
        node = f"{self.host} {os.environ.get('GROUP_RANK')}"
        own = GpuReport(node, identity=cuda.identity(), gpu=cuda.current().index) if uses_gpu else None
        here = self.ask_first(own, _of_own_nodes) or []
        if not uses_gpu:
            return HOST
        is_chosen = any(report.gpu for report in here) or len({report.identity for report in here}) > 1
        if is_chosen or (is_used_already and not with_nccl):  # Over gloo, ranks may share one GPU.
            device = cuda.current()
        elif len(here) <= cuda.count():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        elif with_nccl or is_promised:
            raise cuda.missing(len(here), promised=is_promised)
        else:
            return HOST
        cuda.Cuda(device).check()
        return device

    def join(self) -> None:
        """Make torch's default process group, unless the script has."""
        if dist.is_initialized():
            return
        on_gpu = self.device.type == "cuda"
        if self.size == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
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
        """Make resumer's own gloo group, in which a rank waits up to `patience` seconds for another."""
        self.rank = rank
        self.size = size
        self.patience = patience
        self.store = _c10d.PrefixStore("resumer", store)
        self._gloo = self.subgroup("gloo", range(size))
        self._rounds = gloo.Rounds(self._gloo) if size > LONGEST_RING else None
        self._max_options = _c10d.AllreduceOptions()
        self._max_options.reduceOp = dist.ReduceOp.MAX

    def subgroup(self, name: str, ranks: Sequence[int]) -> Any:
        """Return a new gloo group of these ranks, or None for a single rank. Only those ranks call this."""
        if len(ranks) == 1:
            return None
        store = _c10d.PrefixStore(name, self.store)
        with gloo.connecting_lazily() if len(ranks) > LONGEST_RING else contextlib.nullcontext():
            return _c10d.ProcessGroupGloo(
                store, ranks.index(self.rank), len(ranks), timedelta(seconds=self.patience)
            )

    def start_maximum(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Begin to replace the tensor by its maximum over the ranks. Return a function that waits for that."""
        collectives.count_own()
        if self._rounds:
            return self._rounds.start(tensor)
        if not self._gloo:
            return lambda: None
        return self._gloo.allreduce([tensor], self._max_options).wait  # type: ignore[no-any-return]

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        """Return the maximum over the ranks of each number."""
        if not self._gloo or not numbers:
            return [int(number) for number in numbers]
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self.start_maximum(tensor)()
        return tensor.tolist()

    def same(self, digest: int) -> bool:
        """Return whether all ranks have the same 64-bit digest. Its lowest bit is dropped, to fit an int64."""
        highest, negated_lowest = self.maximum([digest >> 1, -(digest >> 1)])
        return highest == -negated_lowest

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        if not self._gloo:
            return value
        buffer = self._padded(value if self.rank == 0 else None)
        self._gloo.broadcast(buffer, 0).wait()
        return value if self.rank == 0 else wire.loads(buffer.numpy().tobytes())

    def gather_any(self, value: T | None) -> list[T]:
        """Return the ranks' values that are not None. If there are none, it costs only one small reduction."""
        if not self.maximum([value is not None])[0]:
            return []
        values = [value]
        if self._gloo:
            sent = self._padded(value)
            buffers = [torch.empty_like(sent) for _ in range(self.size)]
            self._gloo.allgather([buffers], [sent]).wait()
            values = [wire.loads(buffer.numpy().tobytes()) for buffer in buffers]
        return [gathered for gathered in values if gathered is not None]

    def ask_first(self, value: T | None, answer: Callable[[list[T | None]], list[U]]) -> U | None:
        """Send the ranks' values to rank 0, where `answer` makes a reply for each. Return this rank's reply.

        If all values are None, so is the reply. They travel along a binomial tree, so no rank talks to many.
        """
        if not self.maximum([value is not None])[0]:
            return None
        to_parent = self.rank & -self.rank
        distances = [1 << bit for bit in range(self.size.bit_length())]
        to_children = [
            far for far in distances if far < (to_parent or self.size) and self.rank + far < self.size
        ]
        values = [value]
        for distance in to_children:
            values += self._receive(self.rank + distance)
        if self.rank:
            self._send(values, self.rank - to_parent)
        replies: list[U] = self._receive(self.rank - to_parent) if self.rank else answer(values)
        for distance in reversed(to_children):
            self._send(replies[distance : 2 * distance], self.rank + distance)
        return replies[0]

    def _send(self, value: object, rank: int) -> None:
        data = torch.frombuffer(bytearray(wire.dumps(value)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            self._gloo.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        size = torch.tensor([0], device="cpu")
        self._gloo.recv([size], rank, 0).wait()
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._gloo.recv([data], rank, 0).wait()
        return wire.loads(data.numpy().tobytes())

    def pass_on(self, value: T, distance: int) -> T:
        """Send a value to the rank `distance` ahead, and return that of the rank as far behind."""
        sent = self._padded(value)
        received = torch.empty_like(sent)
        self.pass_on_tensors([sent], [received], distance)
        return wire.loads(received.numpy().tobytes())  # type: ignore[no-any-return]

    def pass_on_tensors(
        self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], distance: int
    ) -> None:
        """Send tensors to the rank `distance` ahead, and fill `received` from the rank as far behind."""
        ahead = (self.rank + distance) % self.size
        behind = (self.rank - distance) % self.size
        works = [self._gloo.recv([tensor], behind, tag) for tag, tensor in enumerate(received)]
        works += [self._gloo.send([tensor], ahead, tag) for tag, tensor in enumerate(sent)]
        for work in works:
            work.wait()

    def on_first(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone. Every rank gets its result, or raises its error."""
        result = error = None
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
        """Do the work on every rank. If one rank is refused, all raise its error."""
        result = error = None
        try:
            result = work()
        except (Refused, InputError, Stopping) as raised:
            error = _portable(raised)
        errors = self.gather_any(error)
        if errors:
            raise errors[0]
        return result  # type: ignore[return-value]

    def _padded(self, value: object) -> torch.Tensor:
        """Return the value as bytes, padded to the same length on all ranks."""
        data = bytearray(wire.dumps(value))
        return torch.frombuffer(data.ljust(self.maximum([len(data)])[0]), dtype=torch.uint8)


class Spread:
    """Broadcasts many bytes from any rank, so that they cross the network once per node.

    Making it and `send` are collective. NCCL knows the nodes by itself. With gloo, each node's first rank is its
    leader, and there is a group within each node and one between the leaders.
    """

    def __init__(self, group: Group, name: str) -> None:
        self._group = group
        self.on_device = group.device.type == "cuda" and has_nccl()
        if not self.on_device:
            ranks_by_host: dict[str, list[int]] = {}
            for rank, host in enumerate(group.gather_any(group.host)):
                ranks_by_host.setdefault(host, []).append(rank)
            self._nodes = list(ranks_by_host.values())
            self._here = ranks_by_host[group.host]
            self._within = group.subgroup(f"{name}/{self._here[0]}", self._here)
            leaders = [ranks[0] for ranks in self._nodes]
            self._between = group.subgroup(f"{name}/leaders", leaders) if group.rank in leaders else None

    def send(self, data: torch.Tensor, source: int) -> torch.Tensor:
        """Return rank `source`'s data, perhaps on the device.

        `data` is in host memory, and only its size matters on the other ranks.
        """
        if self.on_device:
            device = self._group.device
            data = data.to(device) if source == self._group.rank else torch.empty_like(data, device=device)
            dist.broadcast(data, source)
            return data
        if self._within and source in self._here:
            self._within.broadcast(data, self._here.index(source)).wait()
        if self._between:
            source_node = next(node for node, ranks in enumerate(self._nodes) if source in ranks)
            self._between.broadcast(data, source_node).wait()
        if self._within and source not in self._here:
            self._within.broadcast(data, 0).wait()
        return data


def _portable(error: Exception) -> Exception:
    """Return the error in a form that another rank can build again: any kind of refusal becomes a plain one."""
    return Refused(str(error)) if isinstance(error, Refused) else error


def _rendezvous(store: Any) -> tuple[Any, int, int]:
    """Return the store that all ranks share, this rank and their number. It makes no process group."""
    if dist.is_initialized():
        return _c10d.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()
    if store is not None:
        return store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return next(_c10d.rendezvous("env://"))  # type: ignore[no-any-return]
    return _c10d.HashStore(), 0, 1
