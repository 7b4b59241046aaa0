"""Pass over a step: it runs, so the data and all counters move on, but it changes no weight and no buffer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook


@contextlib.contextmanager
def dropped(models: Iterable[nn.Module]) -> Iterator[None]:
    buffers = [(each, each.clone()) for model in models for each in model.buffers()]
    handle = register_optimizer_step_pre_hook(torch.compiler.disable(_without_gradients))
    try:
        yield
    finally:
        handle.remove()
    with torch.no_grad():
        for live, before in buffers:
            if live.shape == before.shape and not live.equal(before):
                live.copy_(before)


def _without_gradients(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An optimizer leaves a parameter alone that has no gradient. A closure makes them inside the step."""
    closure: Any = kwargs.get("closure") or next(iter(args[1:]), None)

    def clear() -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def run_and_clear() -> Any:
        loss = closure()
        clear()
        return loss

    clear()
    if not callable(closure):
        return args, kwargs
    return args[:1], {**kwargs, "closure": run_and_clear}
