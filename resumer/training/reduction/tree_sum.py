"""Sum gradients over logical ranks as one fixed binary tree, however the ranks are spread over processes.

A process merges aligned neighbours of equal size as its shares finish, so it holds a logarithmic number of
partial sums. Those that are left are exchanged once: each process finishes the tree for one slice of the
gradient, and the slices are gathered.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from resumer.checkpoint import plan

T = TypeVar("T")
Gradients = list[torch.Tensor | None]


class Tree(Generic[T]):
    def __init__(self, add: Callable[[T, T], T]) -> None:
        self.add = add
        self.nodes: list[tuple[int, int, T]] = []
        """Each partial sum's first rank, number of ranks, and value."""

    def push(self, first: int, count: int, value: T) -> None:
        while self.nodes and self.nodes[-1][1] == count and self.nodes[-1][0] % (2 * count) == 0:
            first, _, left = self.nodes.pop()
            count, value = 2 * count, self.add(left, value)
        self.nodes.append((first, count, value))

    def total(self) -> T:
        value = self.nodes.pop()[2]
        while self.nodes:
            value = self.add(self.nodes.pop()[2], value)
        return value


def spans(ranks: range) -> list[tuple[int, int]]:
    """The partial sums that a process with these ranks is left with."""
    tree: Tree[None] = Tree(lambda left, right: None)
    for rank in ranks:
        tree.push(rank, 1, None)
    return [(first, count) for first, count, _ in tree.nodes]


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    return [b if a is None else a if b is None else a.add_(b) for a, b in zip(left, right, strict=True)]


class Exchange:
    """For parameters of one dtype and device. Its buffers are used again in every step."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], logical: int, process: int, processes: int
    ) -> None:
        self.parameters, self.logical, self.processes = parameters, logical, processes
        self.spans = [spans(plan.hosted(each, processes, logical)) for each in range(processes)]
        self.size = sum(parameter.numel() for parameter in parameters)
        self.slice = -(-self.size // processes)
        model, self.mine = parameters[0], len(self.spans[process])
        self.outgoing = model.new_zeros(self.mine, processes * self.slice)
        self.incoming = model.new_empty(sum(map(len, self.spans)) if processes > 1 else 0, self.slice)
        self.slots = [self._views(row) for row in self.outgoing]

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        views, offset = [], flat.storage_offset()
        for parameter in self.parameters:
            strides = torch.empty_like(parameter, device="meta").stride()
            views.append(flat.as_strided(parameter.shape, strides, offset))
            offset += parameter.numel()
        return views

    def average(self, partial_sums: Sequence[Gradients]) -> Gradients:
        for slots, gradients in zip(self.slots, partial_sums, strict=True):
            for slot, gradient in zip(slots, gradients, strict=True):
                # Adding -0.0 changes no number. Adding 0.0 would change -0.0.
                slot.fill_(-0.0) if gradient is None else slot.copy_(gradient)
        tree: Tree[torch.Tensor] = Tree(torch.Tensor.add_)
        received = self._trade() if self.processes > 1 else self.outgoing
        for (first, count), value in zip(
            (span for each in self.spans for span in each), received, strict=True
        ):
            tree.push(first, count, value)
        total = torch.empty_like(self.outgoing[0])
        if self.processes > 1:
            dist.all_gather(list(total.view(self.processes, -1)), tree.total())
        else:
            total.copy_(tree.total())
        total[: self.size].div_(self.logical)
        return list(self._views(total))

    def _trade(self) -> torch.Tensor:
        by_receiver = self.outgoing.view(self.mine, self.processes, self.slice).transpose(0, 1).contiguous()
        counts = [len(each) for each in self.spans]
        dist.all_to_all_single(
            self.incoming, by_receiver.view(-1, self.slice), counts, [self.mine] * self.processes
        )
        return self.incoming
