"""`reduction: ordered`: a DDP hook in which the network only copies, and the sum is a fixed tree over ranks.

Each rank receives one slice of the bucket from every other, adds neighbours pairwise, and shares the result. An
aligned block of 2, 4 or 8 ranks is a branch of that tree. So if a node's ranks form such blocks, they sum among
themselves first, and the same bits come out with fewer bytes between nodes.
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


def tree_sum(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    """It adds in place, so the rows are used up."""
    while len(rows) > 1:
        rows = [rows[i].add_(rows[i + 1]) if i + 1 < len(rows) else rows[i] for i in range(0, len(rows), 2)]
    return rows[0]


def stages(size: int, per_node: int) -> list[list[range]]:
    """For each stage, the groups of ranks that sum in it."""
    block = per_node & -per_node
    if block in (1, size) or size % block:
        return [[range(size)]] if size > 1 else []
    within = [range(first, first + block) for first in range(0, size, block)]
    return [within, [range(first, size, block) for first in range(block)]]


class Ordered:
    """Attaches the hook to every DDP wrapper, if it is `wanted`."""

    def __init__(self, group: Group, reporter: Reporter, *, wanted: bool) -> None:
        self._group, self._reporter, self.wanted = group, reporter, wanted
        self._attached = False
        self._stages: list[Any] | None = None

    def attach(self, ddp: Any) -> None:
        """Collective."""
        if not self.wanted:
            return
        if dist.get_world_size(ddp.process_group) != self._group.size:
            raise InputError(
                "`reduction: ordered` sums over all ranks, but this DDP has a group of some. Remove it."
            )
        if self._stages is None:
            # Groups of its own: the script may start collectives during the backward pass, as SyncBatchNorm does.
            size, backend = self._group.size, dist.get_backend_config(ddp.process_group)
            plan = stages(size, self._group.broadcast(size // self._group.nodes))
            self._stages = [
                dist.new_subgroups_by_enumeration(list(map(list, groups)), backend=backend)[0]
                for groups in plan
            ]

        def hook(state, bucket):  # type: ignore[no-untyped-def]  # DDP refuses annotations that are text.
            return self._start(bucket.buffer())

        wrappers.register_only_hook(ddp, hook, _refuse_hook)
        self._attached = True

    def is_in_charge(self, tracked: Registry) -> bool:
        """Whether all gradients go through the hook. If they should and do not, it says so."""
        in_charge = self._attached and not any(map(sharded.is_dtensor, tracked.parameters().values()))
        if self.wanted and not in_charge and self._group.size > 1:
            self._reporter.warn(
                "`reduction: ordered` covers only DDP. Other gradients are summed by the backend."
            )
        return in_charge

    def _start(self, flat: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        if flat.is_sparse:
            raise InputError("`reduction: ordered` cannot sum sparse gradients. Set sparse=False.")
        return devices.of(flat.device).in_background(functools.partial(self._average, flat))

    @torch.no_grad()
    def _average(self, flat: torch.Tensor) -> torch.Tensor:
        size = self._group.size
        whole = len(flat) - len(flat) % size
        if whole:
            self._reduce(flat[:whole], flat[:whole], self._stages or [])
        if whole < len(flat):  # Padding the whole bucket would copy it twice.
            rest = flat.new_zeros(size)
            rest[: len(flat) - whole] = flat[whole:]
            self._reduce(rest, rest, self._stages or [])
            flat[whole:] = rest[: len(flat) - whole]
        return flat

    def _reduce(self, partial: torch.Tensor, result: torch.Tensor, groups: Sequence[Any]) -> None:
        """`partial` is the sum over the earlier stages. Its mean over all ranks goes to `result`."""
        if not groups:
            torch.div(partial, self._group.size, out=result)
            return
        group, count = groups[0], groups[0].size()
        received = torch.empty_like(partial)
        _wait(dist.all_to_all_single(received, partial, group=group, async_op=True))
        rows = received.view(count, -1).to(torch.promote_types(partial.dtype, torch.float32))
        slices = result.view(count, -1).unbind()
        self._reduce(tree_sum(rows.unbind()), mine := slices[group.rank()], groups[1:])
        if result.is_cpu:  # gloo's all-gather copies everything twice more.
            others = [rank for rank in range(count) if rank != group.rank()]
            _wait(
                *(group.recv([slices[r]], r, 0) for r in others), *(group.send([mine], r, 0) for r in others)
            )
        else:
            _wait(dist.all_gather(list(slices), mine, group=group, async_op=True))


def _wait(*works: Any) -> None:
    """With NCCL only the stream waits."""
    for work in works:
        work.wait()


def _refuse_hook(*_: object, **__: object) -> None:
    raise InputError(
        "the script registers a communication hook, but `reduction: ordered` is one itself, and DDP takes only "
        "one.\nRemove the script's hook, or start the run with `reduction: backend`."
    )
