"""`deterministic=True`: torch's deterministic kernels, and the settings of cuDNN, cuBLAS and flash-attn."""

from __future__ import annotations

import os

import torch
import torch.utils.deterministic

from resumer.patches import base


def install() -> base.Undo:
    cudnn = torch.backends.cudnn
    environment = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "FLASH_ATTENTION_DETERMINISTIC": "1"}
    # Filling every new tensor only helps a script that reads memory before writing it, and slows all others.
    refill = base.replace(torch.utils.deterministic, "fill_uninitialized_memory", False)
    before = torch.are_deterministic_algorithms_enabled(), cudnn.benchmark, cudnn.deterministic
    added = {name: value for name, value in environment.items() if name not in os.environ}
    os.environ.update(added)
    torch.use_deterministic_algorithms(True)
    cudnn.benchmark, cudnn.deterministic = False, True

    def undo() -> None:
        refill()
        torch.use_deterministic_algorithms(before[0])
        cudnn.benchmark, cudnn.deterministic = before[1:]
        for name in added:
            os.environ.pop(name, None)

    return undo
