"""Choose the adapter for a tracked object."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from resumer.checkpoint.format.encode import GENERATORS, generator_state, set_generator_state
from resumer.errors import InputError, Refused
from resumer.snapshot.graph import is_atom
from resumer.training import extensions
from resumer.training.extensions import is_a
from resumer.training.state import fsdp
from resumer.training.state.base import Adapter, has_state
from resumer.training.state.containers import Container, can_hold
from resumer.training.state.modules import Model
from resumer.training.state.optimizers import Optimizer, Scheduler, by_number

__all__ = ["Adapter", "Container", "Generator", "Model", "Optimizer", "Scheduler", "adapt", "by_number"]


class Generator(Adapter):
    """A random generator of Python, NumPy or torch."""

    def get(self) -> Any:
        return generator_state(self.target)

    def set(self, value: Any) -> None:
        set_generator_state(self.target, value)


class Attributes(Adapter):
    """A well-known object that has no `state_dict`."""

    def __init__(self, name: str, target: Any, names: Iterable[str]) -> None:
        super().__init__(name, target)
        self.names = list(names)

    def get(self) -> Any:
        return {name: getattr(self.target, name) for name in self.names}

    def set(self, value: Any) -> None:
        for name in self.names:
            setattr(self.target, name, value[name])


class Whole(Adapter):
    """Any other object. The table of objects holds it, and restores it in place."""

    def get(self) -> Any:
        return self.target

    def set(self, value: Any) -> None:
        if value is not self.target:
            raise Refused(f"{self.name} was saved as another kind of object. Undo that, or pass --fresh.")


def adapt(name: str, target: Any) -> Adapter:
    """Return the adapter that saves and restores this object under this name."""
    known = extensions.adapter.ask(target, name)
    if isinstance(known, Adapter):
        return known
    if isinstance(target, nn.Module):
        return fsdp.FirstVersion(name, target) if fsdp.is_first_version(target) else Model(name, target)
    if isinstance(target, torch.optim.Optimizer):
        return Optimizer(name, target)
    if isinstance(target, GENERATORS):
        return Generator(name, target)
    if isinstance(target, torch.optim.lr_scheduler.LRScheduler):
        return Scheduler(name, target)
    if has_state(target):
        return Adapter(name, target)
    if can_hold(target):
        return Container(name, target, adapt)
    if is_a(target, "PowerSGDState"):
        return Attributes(name, target, (slot for slot in target.__slots__ if slot != "process_group"))
    if is_atom(target):
        raise InputError(
            f"{name} is a plain {type(target).__qualname__}, which cannot be restored in place.\n"
            "Leave it out: a variable that the loop changes is saved without being tracked."
        )
    return Whole(name, target)
