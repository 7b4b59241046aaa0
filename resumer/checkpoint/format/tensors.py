"""Contiguous tensors as bytes, on any device."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Iterable, Sequence

import torch

from resumer.checkpoint.format.rankfile import blocks_of, checksum
from resumer.device import fingerprint

SAFETENSORS_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint8: "U8", torch.bool: "BOOL", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip

_ANY_LENGTH = ctypes.c_ubyte * 2**46
_LARGE = 2 * 1024**2


def memory(tensor: torch.Tensor) -> memoryview:
    """Return a CPU tensor's own bytes, several times faster than `numpy()`. The caller keeps the tensor alive."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    return memoryview(_ANY_LENGTH.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def blocks(tensor: torch.Tensor, start: int, stop: int) -> Iterable[memoryview]:
    """Return this range of a CPU tensor's bytes, in blocks."""
    return blocks_of(memory(tensor)[start:stop])


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _LARGE:
        # Most of the time to fill fresh memory goes on page faults, and large pages need far fewer.
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        address = ctypes.c_void_p(tensor.data_ptr() + skip)
        length = ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_HUGEPAGE)
    return tensor


def host_buffer(size: int) -> torch.Tensor:
    """Return bytes in pages of their own, which a driver may lock, and which go back to the system when freed.

    A forked child does not have them: Linux would copy locked pages for each loader worker.
    """
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_DONTFORK)
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return zeros like the tensor. In host memory, a large one takes neither time nor memory until it is used."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not (plain and tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= _LARGE):
        return torch.zeros_like(tensor)
    pages = torch.frombuffer(mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    return tensor.new_empty(0).set_(pages.untyped_storage(), 0, tensor.shape, tensor.stride())


def fingerprint_all(tensors: dict[str, torch.Tensor]) -> dict[str, list[int]]:
    """Return numbers that change when a tensor does. On the CPU they are its blocks' checksums."""
    on_device = fingerprint.of_each(
        {name: as_bytes(tensor) for name, tensor in tensors.items() if not tensor.is_cpu}
    )
    return {
        name: [on_device[name]]
        if name in on_device
        else [checksum(block) for block in blocks_of(memory(tensor))]
        for name, tensor in tensors.items()
    }
