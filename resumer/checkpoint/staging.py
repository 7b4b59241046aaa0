"""Copy a process's part out of live memory, so that it can be written while training goes on.

Most bytes are weights and optimizer state, which nothing should change before the optimizer's next step.
Those are copied late, beside the next forward and backward pass. Each late copy is compared with the
fingerprint taken at the checkpoint's step, so a script that changes them sooner cannot spoil a checkpoint.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from resumer.checkpoint import tensors
from resumer.checkpoint.rankfile import BLOCK, checksum
from resumer.checkpoint.write import Changed, Piece

LEAST_LATE_BYTES = 64 * 1024


class Staging:
    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._late: list[tuple[Piece, int]] = []
        self._stream: torch.cuda.Stream | None = None

    def begin(self, pieces: Sequence[Piece], *, late: bool) -> None:
        """On the training thread: copy all that cannot wait."""
        size = sum(piece.stop - piece.start for piece in pieces)
        device = next((piece.tensor.device for piece in pieces if piece.tensor.is_cuda), None)
        if len(self._buffer) < size:
            self._buffer = torch.empty(0, dtype=torch.uint8)
            size += 64 * 1024  # so that a slowly growing list does not cost a new buffer every time
            cpu = torch.device("cpu")
            self._buffer = (
                torch.empty(size, dtype=torch.uint8, pin_memory=True)
                if device
                else tensors.allocate([size], torch.uint8, cpu)
            )
        view, offset = tensors.memory(self._buffer), 0
        self._late = []
        for piece in pieces:
            length = piece.stop - piece.start
            piece.copy = copy = view[offset : offset + length]
            if (
                late
                and piece.steady
                and length >= LEAST_LATE_BYTES
                and (piece.tensor.is_cpu or piece.tensor.is_cuda)
            ):
                self._late.append((piece, offset))
            elif piece.tensor.is_cpu:
                copy[:] = tensors.memory(piece.tensor)[piece.start : piece.stop]
            else:
                self._from_device(piece, offset)
            offset += length
        if device:
            torch.cuda.current_stream(device).synchronize()
            self._stream = self._stream or torch.cuda.Stream(device)

    def finish(self) -> None:
        """On the saving thread: copy the rest. Raises Changed."""
        on_device = [(piece, offset) for piece, offset in self._late if not piece.tensor.is_cpu]
        if on_device and self._stream:
            with torch.cuda.stream(self._stream):
                for piece, offset in on_device:
                    self._from_device(piece, offset)
                now = tensors.fingerprints({piece.entry: piece.tensor for piece, _ in on_device})
            self._stream.synchronize()
            for piece, _ in on_device:
                if now[piece.entry] != piece.fingerprint:
                    raise Changed(piece.entry)
        for piece, offset in self._late:
            if piece.tensor.is_cpu:
                self._from_memory(piece, offset)

    def _from_device(self, piece: Piece, offset: int) -> None:
        source = tensors.as_bytes(piece.tensor)[piece.start : piece.stop]
        self._buffer[offset : offset + len(source)].copy_(source, non_blocking=piece.tensor.is_cuda)

    def _from_memory(self, piece: Piece, offset: int) -> None:
        assert piece.copy is not None and piece.sums is not None
        source, target = piece.tensor.data_ptr() + piece.start, self._buffer.data_ptr() + offset
        for start, expected in zip(range(0, len(piece.copy), BLOCK), piece.sums, strict=True):
            block = piece.copy[start : start + BLOCK]
            ctypes.memmove(target + start, source + start, len(block))  # It releases the interpreter's lock.
            if checksum(block) != expected:
                raise Changed(piece.entry)
