"""Save the gradients that are still needed at an iteration's end, as in the middle of an accumulation."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from resumer.checkpoint.format import sharded, tensors
from resumer.cpython import garbage
from resumer.patches.ddp import Wrappers, hook_states, rebuild
from resumer.training.base.component import Capture, SavedState
from resumer.training.extensions import is_a
from resumer.training.state import adapters, fsdp
from resumer.training.state.registry import Registry

GRADIENTS = ".gradients"


class Gradients:
    """The `Component` for gradients. It tells those that an optimizer has used from those that are still pending.

    Both kinds are stored, since the next iteration may read a used gradient before it clears it.
    """

    def __init__(self, tracked: Registry, wrappers: Wrappers) -> None:
        self.tracked = tracked
        self.wrappers = wrappers
        self.stepped = False
        """True if an optimizer has stepped in this iteration."""
        self.steps = 0
        """How many times any optimizer has stepped in this attempt."""
        self.were_lost = False
        """True if the restored checkpoint is of a loop that ended with gradients out of sight."""
        self._used: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        """By a parameter's id: the gradient that the last step took in, and its version then."""

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.stepped = True
        self.steps += 1
        for group in optimizer.param_groups:
            self._mark_spent(group["params"])

    def _mark_spent(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            grad = parameter.grad
            if grad is not None:
                self._used[id(parameter)] = (weakref.ref(grad), grad._version)

    def _is_spent(self, parameter: Any) -> bool:
        """Return whether a step has taken in the gradient, and it has not changed since."""
        used, version = self._used.get(id(parameter), (None, 0))
        return bool(
            used and used() is parameter.grad and version == getattr(parameter.grad, "_version", None)
        )

    def unused(self, parameter: torch.Tensor) -> bool:
        """Return whether the gradient holds something that no optimizer's step has taken in."""
        grad = parameter.grad
        if grad is None or self._is_spent(parameter):
            return False
        return grad.is_sparse or bool(sharded.local(grad).any())

    def accumulating(self) -> bool:
        """Return whether this iteration has ended in the middle of an accumulation."""
        if self.stepped or not (self.steps or self.tracked.has_optimizer()):
            return False
        return any(self.unused(parameter) for parameter in self.tracked.parameters().values())

    def may_be_held_by_library(self) -> bool:
        """Return whether a library may hold gradients that no parameter leads to. A save then has to wait."""
        parts = self.tracked.parts()
        if not self.stepped and any(part.is_flat for part in parts):
            return True
        return any(fsdp.holds_gradients(part.target) for part in parts if isinstance(part, adapters.Model))

    def collect(self, capture: Capture) -> None:
        capture.common.add(GRADIENTS, self._get())
        capture.has_stepped = self.stepped

    @garbage.paused()
    def restore(self, saved: SavedState) -> None:
        if saved.has(GRADIENTS):
            self._set(saved.loader.load(GRADIENTS, saved.live))

    def _get(self) -> dict[str, Any]:
        # To an optimizer a zero gradient is not an absent one, so one that is not stored is still noted.
        gradients = {}
        spent = []
        views = []
        for name, parameter in self.tracked.parameters().items():
            grad = parameter.grad
            if grad is None:
                continue
            is_spent = self._is_spent(parameter)
            gradients[name] = grad if is_spent or self.unused(parameter) else None
            if is_spent:
                spent.append(name)
            if grad._is_view():
                views.append(name)
        return {
            "gradients": gradients,
            "out of sight": self.may_be_held_by_library() and self.steps > 0,
            "spent": spent,
            "views": views,
            "ddp": [_ddp_state(ddp) for ddp in self.wrappers],
        }

    def _set(self, saved: Mapping[str, Any]) -> None:
        parameters = self.tracked.parameters()
        views = set(saved["views"])
        restored = {
            name: tensors.zeros_like(parameters[name]) if grad is None else grad.to(parameters[name].device)
            for name, grad in saved["gradients"].items()
            if name in parameters and parameters[name].requires_grad
        }
        # DDP divides a gradient that is a view of its bucket, but multiplies any other by the inverse.
        for name, parameter in parameters.items():
            parameter.grad = restored.pop(name, None) if name in views else None
        for ddp in self.wrappers:
            if ddp.gradient_as_bucket_view:
                rebuild(ddp)
        for name, grad in restored.items():
            parameters[name].grad = grad
        self._mark_spent(parameters[name] for name in saved.get("spent", ()) if name in parameters)
        self.were_lost = saved.get("out of sight", False)
        # From the newest on, since a wrapper that the script has dropped may not be collected yet.
        for ddp, (sync_buffers, states) in zip([*self.wrappers][::-1], saved["ddp"][::-1], strict=False):
            ddp.require_forward_param_sync = sync_buffers
            for adapter, state in zip(_hook_states(ddp), states, strict=False):
                adapter.set(state)


def _ddp_state(ddp: Any) -> list[Any]:
    return [ddp.require_forward_param_sync, [adapter.get() for adapter in _hook_states(ddp)]]


def _hook_states(ddp: Any) -> list[adapters.Adapter]:
    return [adapters.adapt("hook", state) for state in hook_states(ddp) if is_a(state, "PowerSGDState")]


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
                handle = parameter.register_post_accumulate_grad_hook(functools.partial(hook, name))
                stack.callback(handle.remove)
        yield
