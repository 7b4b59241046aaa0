"""`deterministic=True`: torch's deterministic kernels, and the cuDNN and cuBLAS settings that they need."""

from __future__ import annotations

import os

import torch

from resumer.patches import base


def install() -> base.Undo:
    cudnn, environment = torch.backends.cudnn, {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    before = torch.are_deterministic_algorithms_enabled(), cudnn.benchmark, cudnn.deterministic
    added = {name: value for name, value in environment.items() if name not in os.environ}
    os.environ.update(added)
    torch.use_deterministic_algorithms(True)
    cudnn.benchmark, cudnn.deterministic = False, True

    def undo() -> None:
        torch.use_deterministic_algorithms(before[0])
        cudnn.benchmark, cudnn.deterministic = before[1:]
        for name in added:
            os.environ.pop(name, None)

    return undo
