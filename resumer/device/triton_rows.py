"""The row sums of `fingerprint.py` as one Triton kernel, over any number of tensors."""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(addresses, constants, sums, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0)
    columns = tl.arange(0, WORDS)
    start = tl.load(addresses + row).to(tl.pointer_type(tl.int64))
    words = tl.load(start + columns) * tl.load(constants + columns)
    tl.store(sums + row, tl.sum(words ^ (words >> 32), 0))


def row_sums(addresses: torch.Tensor, constants: torch.Tensor) -> torch.Tensor:
    """Return a weighted sum for each row, given the address of its start."""
    sums = torch.empty_like(addresses)
    _kernel[(len(addresses),)](addresses, constants, sums, WORDS=len(constants))
    return sums
