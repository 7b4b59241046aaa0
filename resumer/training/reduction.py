"""Sum gradients as one fixed tree over the ranks, so that the bits depend neither on the backend nor on the nodes.

`Exchange` sums over logical ranks. A process merges aligned neighbours of equal size as its shares finish, so it holds
a logarithmic number of partial sums. Those that are left are exchanged once: each process finishes the tree for one
slice of the gradient, and the slices are gathered.

`OrderedReduction` is the DDP hook of `reduction: ordered`, in which the network only copies. Each rank receives one
slice of the bucket from every other, adds them, and shares the result. An aligned block of 2, 4 or 8 ranks is a branch
of the tree. So if a node's ranks form such blocks, they sum among themselves first, and the same bits come out with
fewer bytes between nodes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from resumer import device as devices
from resumer.checkpoint.format import rankfile, sharded
from resumer.errors import InputError
from resumer.patches import ddp as wrappers
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter
from resumer.training.state.registry import Registry

T = TypeVar("T")
Gradients = list[torch.Tensor | None]


class Tree(Generic[T]):
    """Adds values that arrive in the order of their ranks, always in the same pairs."""

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self.add = add
        self.nodes: list[tuple[int, int, T]] = []
        """Each partial sum's first rank, number of ranks, and value."""

    def push(self, first: int, count: int, value: T) -> None:
        """Take the sum over `count` ranks from `first` on, and merge it with each sibling that is complete."""
        while self.nodes and self.nodes[-1][1] == count and self.nodes[-1][0] % (2 * count) == 0:
            first, _, left = self.nodes.pop()
            value = self.add(left, value)
            count *= 2
        self.nodes.append((first, count, value))

    def total(self) -> T:
        """Return the sum of the partial sums, from right to left. That empties the tree."""
        value = self.nodes.pop()[2]
        while self.nodes:
            value = self.add(self.nodes.pop()[2], value)
        return value


def spans(ranks: range) -> list[tuple[int, int]]:
    """Return the first rank and the number of ranks of each partial sum that a process with these is left with."""
    tree: Tree[None] = Tree(lambda left, right: None)
    for rank in ranks:
        tree.push(rank, 1, None)
    return [(first, count) for first, count, _ in tree.nodes]


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Return the sum for each parameter, in place in `left` where that has a gradient."""
    return [_add(first, second) for first, second in zip(left, right, strict=True)]


def _add(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    if first is None:
        return second
    return first if second is None else first.add_(second)


class Exchange:
    """Finishes the tree across processes, for parameters of one dtype and device.

    Its buffers are used again in every step.
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], logical_ranks: int, process: int, processes: int
    ) -> None:
        self._parameters = parameters
        self._logical_ranks = logical_ranks
        self._processes = processes
        self._spans = [
            spans(rankfile.hosted(number, processes, logical_ranks)) for number in range(processes)
        ]
        self._size = sum(parameter.numel() for parameter in parameters)
        self._slice_size = -(-self._size // processes)
        # Each buffer has one row for each partial sum: this process's whole, and a slice of every process's.
        self._outgoing = parameters[0].new_zeros(len(self._spans[process]), processes * self._slice_size)
        incoming_rows = sum(map(len, self._spans)) if processes > 1 else 0
        self._incoming = parameters[0].new_empty(incoming_rows, self._slice_size)
        self._slots = [self._views(row) for row in self._outgoing]

    def average(self, partial_sums: Sequence[Gradients]) -> Gradients:
        """Return each parameter's mean gradient over all logical ranks, given this process's sums. Collective."""
        for slots, gradients in zip(self._slots, partial_sums, strict=True):
            for slot, gradient in zip(slots, gradients, strict=True):
                if gradient is None:
                    slot.fill_(-0.0)  # Adding -0.0 changes no number. Adding 0.0 would change -0.0.
                else:
                    slot.copy_(gradient)
        tree: Tree[torch.Tensor] = Tree(torch.Tensor.add_)
        received = self._trade_slices() if self._processes > 1 else self._outgoing
        for (first, count), value in zip(itertools.chain.from_iterable(self._spans), received, strict=True):
            tree.push(first, count, value)
        total = torch.empty_like(self._outgoing[0])
        if self._processes > 1:
            dist.all_gather(list(total.view(self._processes, -1)), tree.total())
        else:
            total.copy_(tree.total())
        total[: self._size].div_(self._logical_ranks)
        return list(self._views(total))

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Cut a flat tensor into one view for each parameter, with that parameter's shape and memory format."""
        views = []
        offset = flat.storage_offset()
        for parameter in self._parameters:
            strides = torch.empty_like(parameter, device="meta").stride()
            views.append(flat.as_strided(parameter.shape, strides, offset))
            offset += parameter.numel()
        return views

    def _trade_slices(self) -> torch.Tensor:
        """Send each process its slice of this one's partial sums. Return this process's slice of all of them."""
        own_sums = len(self._outgoing)
        by_receiver = self._outgoing.view(own_sums, self._processes, self._slice_size).transpose(0, 1)
        dist.all_to_all_single(
            self._incoming,
            by_receiver.contiguous().view(-1, self._slice_size),
            [len(of_process) for of_process in self._spans],
            [own_sums] * self._processes,
        )
        return self._incoming


# `reduction: ordered`


def rounds(size: int, per_node: int) -> list[list[range]]:
    """Return, for each round of the sum, the groups of ranks that add in it."""
    block = per_node & -per_node  # the largest power of two that divides it
    if block in (1, size) or size % block:
        return [[range(size)]] if size > 1 else []
    within_blocks = [range(first, first + block) for first in range(0, size, block)]
    across_blocks = [range(first, size, block) for first in range(block)]
    return [within_blocks, across_blocks]


class OrderedReduction:
    """Attaches the hook to every DDP wrapper, if it is `wanted`."""

    def __init__(self, group: Group, reporter: Reporter, *, wanted: bool) -> None:
        self._group = group
        self._reporter = reporter
        self.wanted = wanted
        self._attached = False
        self._groups: list[Any] | None = None
        """This rank's process group in each round of the sum."""

    def attach(self, ddp: torch.nn.parallel.DistributedDataParallel) -> None:
        """Register the hook on a wrapper. Collective."""
        if not self.wanted:
            return
        size = self._group.size
        if dist.get_world_size(ddp.process_group) != size:
            raise InputError(
                "`reduction: ordered` sums over all ranks, but this DDP has a group of some. Remove it."
            )
        if self._groups is None:
            # Groups of its own: the script may start collectives during the backward pass, as SyncBatchNorm does.
            backend = dist.get_backend_config(ddp.process_group)
            per_node = self._group.broadcast(size // self._group.nodes)
            self._groups = [
                dist.new_subgroups_by_enumeration(list(map(list, groups)), backend=backend)[0]
                for groups in rounds(size, per_node)
            ]

        def hook(state, bucket):  # type: ignore[no-untyped-def]  # DDP refuses annotations that are text.
            return self._start_average(bucket.buffer())

        wrappers.register_only_hook(ddp, hook, _refuse_hook)
        self._attached = True

    def is_in_charge(self, tracked: Registry) -> bool:
        """Return whether all gradients go through the hook. Warn if they should and do not."""
        in_charge = self._attached and not any(map(sharded.is_dtensor, tracked.parameters().values()))
        if self.wanted and not in_charge and self._group.size > 1:
            self._reporter.warn(
                "`reduction: ordered` covers only DDP. Other gradients are summed by the backend."
            )
        return in_charge

    def _start_average(self, bucket: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        if bucket.is_sparse:
            raise InputError("`reduction: ordered` cannot sum sparse gradients. Set sparse=False.")
        return devices.of(bucket.device).in_background(functools.partial(self._average, bucket))

    @torch.no_grad()
    def _average(self, bucket: torch.Tensor) -> torch.Tensor:
        """Replace the bucket by its mean over all ranks, and return it."""
        left_over = len(bucket) % self._group.size
        divisible = len(bucket) - left_over
        if divisible:
            self._reduce(bucket[:divisible], bucket[:divisible], self._groups or [])
        if left_over:  # Padding the whole bucket would copy it twice.
            padded = bucket.new_zeros(self._group.size)
            padded[:left_over] = bucket[divisible:]
            self._reduce(padded, padded, self._groups or [])
            bucket[divisible:] = padded[:left_over]
        return bucket

    def _reduce(self, partial: torch.Tensor, result: torch.Tensor, groups: Sequence[Any]) -> None:
        """Write the mean over all ranks to `result`.

        `partial` is the sum over the earlier rounds, and `groups` are those of the rounds that remain.
        """
        if not groups:
            torch.div(partial, self._group.size, out=result)
            return
        group = groups[0]
        received = torch.empty_like(partial)
        _wait(dist.all_to_all_single(received, partial, group=group, async_op=True))
        rows = received.view(group.size(), -1).to(torch.promote_types(partial.dtype, torch.float32))
        slices = result.view(group.size(), -1).unbind()
        own_slice = slices[group.rank()]
        tree: Tree[torch.Tensor] = Tree(torch.Tensor.add_)
        for rank, row in enumerate(rows.unbind()):
            tree.push(rank, 1, row)
        self._reduce(tree.total(), own_slice, groups[1:])
        if result.is_cpu:  # gloo's all-gather copies everything twice more.
            others = [rank for rank in range(group.size()) if rank != group.rank()]
            receives = [group.recv([slices[rank]], rank, 0) for rank in others]
            sends = [group.send([own_slice], rank, 0) for rank in others]
            _wait(*receives, *sends)
        else:
            _wait(dist.all_gather(list(slices), own_slice, group=group, async_op=True))


def _wait(*works: Any) -> None:
    """Wait for the collectives. With NCCL only the stream waits."""
    for work in works:
        work.wait()


def _refuse_hook(*_: object, **__: object) -> None:
    raise InputError(
        "the script registers a communication hook, but `reduction: ordered` is one itself, and DDP takes only "
        "one.\nRemove the script's hook, or start the run with `reduction: backend`."
    )
