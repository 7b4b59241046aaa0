"""A fingerprint of a tensor's bytes that is computed where the tensor is, at a thousandth of its size.

Each 64-bit word is multiplied by an odd constant of its column, its upper half is folded into its lower, and each
row of 1,024 words is summed. The folding keeps changes from cancelling, as two flipped signs would in a plain sum.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import torch
import xxhash

_WORDS = 1024
_ROW = 8 * _WORDS
CHUNK = 8 * 1024**2
"""The size of each of the two temporaries, and about the most that is sent to the host at once."""


def of_each(raw: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """The tensors are flat bytes. The host waits for the device once per CHUNK of results, not once per tensor."""
    digests = {name: xxhash.xxh3_64() for name in raw}
    waiting: list[tuple[str, torch.Tensor]] = []

    def fetch() -> None:
        data = torch.cat([part for _, part in waiting]).cpu().split([len(part) for _, part in waiting])
        for (name, _), part in zip(waiting, data, strict=True):
            digests[name].update(part.numpy().data)
        waiting.clear()

    size = 0
    for name, tensor in raw.items():
        for part in _parts(tensor):
            if waiting and (size > CHUNK or part.device != waiting[0][1].device):
                fetch()
            size = len(part) + size * bool(waiting)
            waiting.append((name, part))
    if waiting:
        fetch()
    return {name: digest.intdigest() for name, digest in digests.items()}


def _parts(raw: torch.Tensor) -> Iterator[torch.Tensor]:
    whole = len(raw) - len(raw) % _ROW
    for start in range(0, whole, CHUNK):
        chunk = raw[start : min(start + CHUNK, whole)]
        words = (chunk.clone() if chunk.storage_offset() % 8 else chunk).view(torch.int64)
        words = words.view(-1, _WORDS) * _constants(raw.device)
        words ^= words >> 32
        yield words.sum(1).view(torch.uint8)
    if whole < len(raw):
        yield raw[whole:]


@functools.cache
def _constants(device: torch.device) -> torch.Tensor:
    numbers = [xxhash.xxh3_64_intdigest(str(column).encode()) >> 1 | 1 for column in range(_WORDS)]
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device)
