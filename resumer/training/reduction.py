"""The DDP hook of `reduction: ordered`, in which the network only copies, and gradients are added as a fixed tree.

Each rank receives one slice of the bucket from every other, adds them, and shares the result. An aligned block of 2, 4
or 8 ranks is a branch of the tree. So if a node's ranks form such blocks, they sum among themselves first, and the same
bits come out with fewer bytes between nodes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from resumer import device as devices
from resumer.checkpoint.format import sharded
from resumer.errors import InputError
from resumer.patches import ddp as wrappers
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter
from resumer.training.state.registry import Registry
from resumer.training.tree_sum import Tree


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
