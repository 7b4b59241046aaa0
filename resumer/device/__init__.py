"""Put the CPU and CUDA behind one interface.

Start with `base.py`, which is both that interface and the CPU. `cuda.py` is the only file that calls torch's CUDA
functions.
"""

from __future__ import annotations

import functools

import torch

from resumer.device.base import Device
from resumer.device.cuda import Cuda


@functools.cache
def of(device: torch.device) -> Device:
    return Cuda(device) if device.type == "cuda" else Device(device)
