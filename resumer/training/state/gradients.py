"""Gradients that are still needed at an iteration's end, as in the middle of an accumulation."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from resumer.checkpoint.format import sharded, tensors
from resumer.patches.ddp import hook_states, rebuild
from resumer.training.extensions import is_a
from resumer.training.state import adapters, fsdp
from resumer.training.state.registry import Registry


class Gradients:
    """Tells gradients that an optimizer has used from those that are still pending, and saves the latter."""

    def __init__(self, tracked: Registry, wrappers: Iterable[Any]) -> None:
        self.tracked, self.wrappers = tracked, wrappers
        self.stepped = False
        """Whether an optimizer has stepped in this iteration."""
        self.steps = 0
        """How many times any optimizer has stepped in this attempt."""
        self._used: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.stepped, self.steps = True, self.steps + 1
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (grad := parameter.grad) is not None:
                    self._used[id(parameter)] = (weakref.ref(grad), grad._version)

    def _unused(self, parameter: torch.Tensor) -> bool:
        """Whether the gradient holds something that no optimizer's step has taken in."""
        if (grad := parameter.grad) is None:
            return False
        used, version = self._used.get(id(parameter), (None, 0))
        if used is not None and used() is grad and version == grad._version:
            return False
        return grad.is_sparse or bool((sharded.local(grad) if sharded.is_dtensor(grad) else grad).any())

    def accumulating(self) -> bool:
        if self.stepped or not self.tracked.targets(adapters.Optimizer):
            return False
        return any(self._unused(parameter) for parameter in self.tracked.parameters().values())

    def out_of_sight(self) -> bool:
        """Whether FSDP2 holds gradients that it has not yet reduced. Those cannot be stored, so a save has to wait."""
        return any(map(fsdp.holds_gradients, self.tracked.targets(adapters.Model).values()))

    def get(self) -> dict[str, Any]:
        # To an optimizer a zero gradient is not an absent one, so a spent gradient is noted, but not stored.
        present: dict[str, Any] = {
            name: p for name, p in self.tracked.parameters().items() if p.grad is not None
        }
        return {
            "gradients": {
                name: p.grad if p.grad.is_sparse or self._unused(p) else None for name, p in present.items()
            },
            "views": [name for name, p in present.items() if p.grad._is_view()],
            "ddp": [
                [ddp.require_forward_param_sync, [adapter.get() for adapter in _hook_states(ddp)]]
                for ddp in self.wrappers
            ],
        }

    def set(self, saved: Mapping[str, Any]) -> None:
        """Collective."""
        parameters, views = self.tracked.parameters(), set(saved["views"])
        restored = {
            name: tensors.zeros_like(parameter) if grad is None else grad.to(parameter.device)
            for name, grad in saved["gradients"].items()
            if (parameter := parameters.get(name)) is not None and parameter.requires_grad
        }
        # DDP divides a gradient that is a view of its bucket, but multiplies any other by the inverse.
        for name, parameter in parameters.items():
            parameter.grad = restored.pop(name, None) if name in views else None
        for ddp in self.wrappers:
            if ddp.gradient_as_bucket_view:
                rebuild(ddp)
        for name, grad in restored.items():
            parameters[name].grad = grad
        for ddp, (sync_buffers, states) in zip(self.wrappers, saved["ddp"], strict=False):
            ddp.require_forward_param_sync = sync_buffers
            for adapter, state in zip(_hook_states(ddp), states, strict=False):
                adapter.set(state)


def _hook_states(ddp: Any) -> list[adapters.Adapter]:
    return [adapters.adapt("hook", s) for s in hook_states(ddp) if is_a(s, "PowerSGDState")]


@contextlib.contextmanager
def recording(
    parameters: Mapping[str, torch.Tensor], record: Callable[[str, torch.Tensor], None]
) -> Iterator[None]:
    """Call `record` with each gradient once it has been accumulated, before DDP's own hook reduces it."""

    def hook(name: str, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        record(name, parameter.grad)

    with contextlib.ExitStack() as stack:
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                stack.callback(
                    parameter.register_post_accumulate_grad_hook(functools.partial(hook, name)).remove
                )
        yield
