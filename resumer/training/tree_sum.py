"""Sum gradients as one fixed tree over the ranks, so that the bits depend neither on the backend nor on the nodes.

`Exchange` sums over logical ranks. A process merges aligned neighbours of equal size as its shares finish, so it holds
a logarithmic number of partial sums. Those that are left are exchanged once: each process finishes the tree for one
slice of the gradient, and the slices are gathered.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from resumer.checkpoint.format import rankfile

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
