"""Call functions before and after every optimizer's step, outside any compiled graph."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from resumer.patches import base


def install(function: Callable[[torch.optim.Optimizer], object], *, before: bool = False) -> base.Undo:
    """Call `function` with the optimizer after each of its steps, or with `before` ahead of it."""
    register = register_optimizer_step_pre_hook if before else register_optimizer_step_post_hook

    def hook(optimizer: torch.optim.Optimizer, *_: object) -> None:
        function(optimizer)

    return register(torch.compiler.disable(hook)).remove
