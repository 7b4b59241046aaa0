"""Split the replicated tensors evenly over the ranks, by bytes. Every rank computes the same split."""

from __future__ import annotations

from collections.abc import Mapping

from resumer.checkpoint.format.rankfile import BLOCK

Part = tuple[int, int, int]
"""A rank, and the start and stop of the tensor's bytes that its file holds."""


def split(sizes: Mapping[str, int], ranks: int) -> dict[str, list[Part]]:
    """Lay the tensors end to end, and give each block to the rank in whose share its middle lies."""
    total = max(1, sum(sizes.values()))
    offset = 0
    plan: dict[str, list[Part]] = {}
    for name, size in sizes.items():
        parts = plan[name] = []
        for start in range(0, size, BLOCK):
            stop = min(start + BLOCK, size)
            rank = (offset + (start + stop) // 2) * ranks // total
            joined = parts.pop()[1] if parts and parts[-1][0] == rank else start
            parts.append((rank, joined, stop))
        offset += size
    return plan


def hosted(process: int, processes: int, ranks: int) -> range:
    """Return the ranks whose files a process writes and reads. With logical ranks there may be several."""
    return range(-(-process * ranks // processes), -(-(process + 1) * ranks // processes))


def host_of(rank: int, processes: int, ranks: int) -> int:
    return rank * processes // ranks
