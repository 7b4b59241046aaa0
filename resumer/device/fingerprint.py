"""A fingerprint of a tensor's bytes that is computed where the tensor is, at a thousandth of its size.

Each 64-bit word is multiplied by an odd constant of its column, its upper half is folded into its lower, and each
row of 1,024 words is summed. The folding keeps changes from cancelling, as two flipped signs would in a plain sum.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Iterator, Mapping

import torch
import xxhash

from resumer.device import cuda
from resumer.log import log

_WORDS = 1024
_ROW = 8 * _WORDS
CHUNK = 8 * 1024**2
"""The size of each of the two temporaries, and about the most that is sent to the host at once."""


def of_each(raw: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Return a fingerprint for each tensor of flat bytes."""
    used = {tensor.device for tensor in raw.values()}
    device = used.pop() if len(used) == 1 else None
    if device and device.type == "cuda" and device == cuda.current() and has_kernel(device):
        return in_one_launch(raw)
    return reference(raw)


@functools.cache
def has_kernel(device: torch.device) -> bool:
    """Return whether Triton is there, and its kernel gives what the reference gives."""
    if not importlib.util.find_spec("triton"):
        return False
    data = (torch.arange(3 * _WORDS + 1, device=device) * 0x2545F4914F6CDD1D).view(torch.uint8)
    sample = {"whole": data, "unaligned": data[3:], "short": data[:9]}
    try:
        problem = None if in_one_launch(sample) == reference(sample) else "it gave another result"
    except Exception as error:  # It needs a C compiler, among other things.
        problem = repr(error)[:200]
    if problem:
        log.warning(f"the Triton kernel for fingerprints is not used, so saves block for longer: {problem}")
    return problem is None


def in_one_launch(raw: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Fingerprint tensors that are all on one device. One kernel reads them, and the host waits once."""
    from resumer.device.triton_rows import row_sums

    aligned = [tensor.clone() if tensor.data_ptr() % 8 else tensor for tensor in raw.values()]
    rows = [len(tensor) // _ROW for tensor in aligned]
    if not any(rows):
        return reference(raw)
    device = aligned[0].device
    *firsts, total = itertools.accumulate(rows, initial=0)
    bases = [tensor.data_ptr() - first * _ROW for tensor, first in zip(aligned, firsts, strict=True)]
    table = torch.tensor([bases, rows], device="cpu").to(device)
    addresses = table[0].repeat_interleave(table[1], output_size=total)
    addresses += torch.arange(0, total * _ROW, _ROW, device=device)
    tails = [tensor[count * _ROW :] for tensor, count in zip(aligned, rows, strict=True)]
    results = torch.cat([row_sums(addresses, _constants(device)).view(torch.uint8), *tails]).cpu().numpy()
    found = {}
    end = 8 * total
    for name, first, count, tail in zip(raw, firsts, rows, tails, strict=True):
        digest = xxhash.xxh3_64(results[8 * first : 8 * (first + count)].data)
        digest.update(results[end : end + len(tail)].data)
        end += len(tail)
        found[name] = digest.intdigest()
    return found


def reference(raw: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Fingerprint with torch's own kernels. The host waits for the device once per CHUNK of results."""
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
