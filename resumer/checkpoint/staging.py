"""Copy a process's part out of live memory, so that it can be written while training goes on.

Most bytes are weights and optimizer state, which nothing should change before the optimizer's next step.
Those are copied late, beside the next forward and backward pass. Each late copy is compared with the
fingerprint taken at the checkpoint's step, so a script that changes them sooner cannot spoil a checkpoint.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.direct_io import PAGE
from resumer.checkpoint.format.rankfile import BLOCK, blocks_of, checksum
from resumer.checkpoint.writer import Changed, FilePlan, Piece

LEAST_LATE_BYTES = 64 * 1024


class Staging:
    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._late: list[tuple[Piece, int]] = []
        self._placed: list[tuple[Piece, int]] = []
        self._stream: torch.cuda.Stream | None = None

    def begin(self, files: Sequence[FilePlan], *, late: bool) -> None:
        """On the training thread: copy all that cannot wait, and take the checksums of the rest."""
        pieces = [piece for file in files for piece in file.pieces]
        device = next((piece.tensor.device for piece in pieces if piece.tensor.is_cuda), None)
        self._reserve(sum(piece.stop - piece.start for piece in pieces) + PAGE * len(files), bool(device))
        view, offset = tensors.memory(self._buffer), 0
        self._late, self._placed = [], []
        for file in files:
            offset = start = offset + -(self._buffer.data_ptr() + offset) % PAGE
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
        if device:
            torch.cuda.current_stream(device).synchronize()
            self._stream = self._stream or torch.cuda.Stream(device)

    def finish(self) -> None:
        """On the saving thread: copy the rest, and give every piece its checksums. Raises Changed."""
        on_device = [(piece, offset) for piece, offset in self._late if not piece.tensor.is_cpu]
        if on_device and self._stream:
            with torch.cuda.stream(self._stream):
                for piece, offset in on_device:
                    self._from_device(piece, offset)
                now = tensors.fingerprint_all({piece.entry: piece.tensor for piece, _ in on_device})
            self._stream.synchronize()
            for piece, _ in on_device:
                if now[piece.entry] != piece.fingerprint:
                    raise Changed(piece.entry)
        for piece, offset in self._late:
            if piece.tensor.is_cpu:
                self._from_memory(piece, offset)
        for piece, offset in self._placed:
            if piece.sums is None:
                piece.sums = [checksum(block) for block in blocks_of(self._copy_of(piece, offset))]

    def _copy_of(self, piece: Piece, offset: int) -> memoryview:
        return tensors.memory(self._buffer)[offset : offset + piece.stop - piece.start]

    def _reserve(self, size: int, pinned: bool) -> None:
        if len(self._buffer) < size:
            self._buffer = torch.empty(0, dtype=torch.uint8)
            size += 64 * 1024  # so that a slowly growing list does not cost a new buffer every time
            self._buffer = (
                torch.empty(size, dtype=torch.uint8, pin_memory=True)
                if pinned
                else tensors.allocate([size], torch.uint8, torch.device("cpu"))
            )

    def _put_off(self, piece: Piece, offset: int) -> None:
        if piece.sums is None and piece.tensor.is_cpu:
            piece.sums = [checksum(block) for block in tensors.blocks(piece.tensor, piece.start, piece.stop)]
        self._late.append((piece, offset))

    def _from_device(self, piece: Piece, offset: int) -> None:
        source = tensors.as_bytes(piece.tensor)[piece.start : piece.stop]
        self._buffer[offset : offset + len(source)].copy_(source, non_blocking=piece.tensor.is_cuda)

    def _from_memory(self, piece: Piece, offset: int) -> None:
        assert piece.sums is not None
        copy = self._copy_of(piece, offset)
        source, target = piece.tensor.data_ptr() + piece.start, self._buffer.data_ptr() + offset
        for start, expected in zip(range(0, len(copy), BLOCK), piece.sums, strict=True):
            block = copy[start : start + BLOCK]
            ctypes.memmove(target + start, source + start, len(block))  # It releases the interpreter's lock.
            if checksum(block) != expected:
                raise Changed(piece.entry)


def _can_be_checked(piece: Piece) -> bool:
    return piece.tensor.is_cpu or (piece.tensor.is_cuda and piece.fingerprint is not None)
