"""Copy a process's part out of live memory, so that it can be written while training goes on.

Most bytes are weights and optimizer state, which nothing should change before the optimizer's next step.
Those are copied late, beside the next forward and backward pass. Each late copy is compared with the
fingerprint taken at the checkpoint's step, so a script that changes them sooner cannot spoil a checkpoint.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import torch

from resumer import device as devices
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.direct_io import PAGE
from resumer.checkpoint.format.rankfile import BLOCK, blocks_of, checksum
from resumer.checkpoint.writer import Changed, FilePlan, Piece
from resumer.device import fingerprint
from resumer.device.base import Device

LEAST_LATE_BYTES = 64 * 1024


class Staging:
    """One buffer in host memory, which every background save of an attempt uses."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._unpin: Callable[[], object] = lambda: None
        self._late: list[tuple[Piece, int]] = []
        self._expected: dict[str, int] = {}
        """The fingerprints that the late copies from devices must have."""
        self._placed: list[tuple[Piece, int]] = []

    def begin(self, files: Sequence[FilePlan], *, late: bool) -> None:
        """Copy all that cannot wait, and take the checksums of the rest. Call it on the training thread."""
        pieces = [piece for file in files for piece in file.pieces]
        used = [
            devices.of(device)
            for device in {piece.tensor.device for piece in pieces if not piece.tensor.is_cpu}
        ]
        self._reserve(sum(piece.stop - piece.start for piece in pieces) + PAGE * len(files), used)
        view = tensors.memory(self._buffer)
        offset = 0
        self._late = []
        self._placed = []
        for file in files:
            offset += -(self._buffer.data_ptr() + offset) % PAGE  # Each file's copy begins on a page.
            start = offset
            for piece in file.pieces:
                length = piece.stop - piece.start
                if late and piece.optimizer_owned and length >= LEAST_LATE_BYTES and _can_be_checked(piece):
                    self._put_off(piece, offset)
                elif piece.tensor.is_cpu:
                    view[offset : offset + length] = tensors.memory(piece.tensor)[piece.start : piece.stop]
                else:
                    self._from_device(piece, offset)
                self._placed.append((piece, offset))
                offset += length
            file.copy = view[start:offset]
        on_devices = [piece for piece, _ in self._late if not piece.tensor.is_cpu]
        self._expected = {piece.entry: (piece.fingerprint or [0])[0] for piece in on_devices}
        partial = {
            piece.entry: tensors.as_bytes(piece.tensor)[piece.start : piece.stop]
            for piece in on_devices
            if piece.stop - piece.start < piece.tensor.nbytes
        }
        self._expected |= fingerprint.of_each(partial)
        for device in used:
            device.synchronize()

    def finish(self, copied: Callable[[], object] = bool) -> None:
        """Copy the rest on the saving thread, call `copied`, and give every piece its checksums. Raises Changed."""
        on_devices = [(piece, offset) for piece, offset in self._late if not piece.tensor.is_cpu]
        for device in {piece.tensor.device for piece, _ in on_devices}:
            with devices.of(device).side_stream():
                for piece, offset in on_devices:
                    if piece.tensor.device == device:
                        self._from_device(piece, offset)
        for piece, offset in self._late:
            if piece.tensor.is_cpu:
                self._from_memory(piece, offset)
        copied()
        copies = {piece.entry: self._buffer[at : at + piece.stop - piece.start] for piece, at in on_devices}
        for entry, found in fingerprint.of_each(copies).items():
            if found != self._expected[entry]:
                raise Changed(entry)
        for piece, offset in self._placed:
            if piece.sums is None:
                piece.sums = [checksum(block) for block in blocks_of(self._copy_of(piece, offset))]

    def _copy_of(self, piece: Piece, offset: int) -> memoryview:
        return tensors.memory(self._buffer)[offset : offset + piece.stop - piece.start]

    def _reserve(self, size: int, used: Sequence[Device]) -> None:
        if len(self._buffer) < size:
            self._unpin()
            self._buffer = self._buffer.new_empty(0)
            # A little more, so that a slowly growing list does not cost a new buffer every time.
            self._buffer = tensors.host_buffer(size + 64 * 1024)
            self._unpin = used[0].pin(self._buffer) if used else lambda: None

    def _put_off(self, piece: Piece, offset: int) -> None:
        if piece.sums is None and piece.tensor.is_cpu:
            piece.sums = [checksum(block) for block in tensors.blocks(piece.tensor, piece.start, piece.stop)]
        self._late.append((piece, offset))

    def _from_device(self, piece: Piece, offset: int) -> None:
        source = tensors.as_bytes(piece.tensor)[piece.start : piece.stop]
        devices.of(source.device).copy(source, self._buffer[offset : offset + len(source)])

    def _from_memory(self, piece: Piece, offset: int) -> None:
        assert piece.sums is not None
        copy = self._copy_of(piece, offset)
        source = piece.tensor.data_ptr() + piece.start
        target = self._buffer.data_ptr() + offset
        for start, expected in zip(range(0, len(copy), BLOCK), piece.sums, strict=True):
            block = copy[start : start + BLOCK]
            ctypes.memmove(target + start, source + start, len(block))  # It releases the interpreter's lock.
            if checksum(block) != expected:
                raise Changed(piece.entry)


def _can_be_checked(piece: Piece) -> bool:
    return piece.tensor.is_cpu or piece.fingerprint is not None
