"""Find NaN and infinity in the trained tensors of a checkpoint, so that pruning can spare the last good one."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from resumer.checkpoint.format import tensors
from resumer.checkpoint.writer import FilePlan

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def first_not_finite(files: Iterable[FilePlan]) -> str | None:
    """Name the first tensor with NaN or plus infinity. Minus infinity may be a mask: the watch judges that.

    Buffers are left out, and so are weights that never change.
    """
    for file in files:
        offset = 0
        for piece in file.pieces if not file.frozen else ():
            size = piece.stop - piece.start
            if piece.optimizer_owned and size and piece.tensor.dtype in _FLOATS:
                if file.copy is None:
                    data = tensors.as_bytes(piece.tensor)[piece.start : piece.stop]
                else:
                    data = torch.frombuffer(file.copy[offset : offset + size], dtype=torch.uint8)
                if not data.view(piece.tensor.dtype).max().item() < math.inf:
                    return piece.entry
            offset += size
    return None
