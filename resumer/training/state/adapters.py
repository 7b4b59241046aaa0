"""Choose the adapter for a tracked object."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from resumer.checkpoint.format.encode import GENERATORS, generator_state, set_generator_state
from resumer.errors import InputError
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


def adapt(name: str, target: Any) -> Adapter:
    if isinstance(target, nn.Module):
        fsdp.refuse_first_version(name, target)
        return Model(name, target)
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
    if isinstance(known := extensions.adapter.ask(target, name), Adapter):
        return known
    raise InputError(
        f"{name} is a {type(target).__qualname__}, which cannot be restored in place.\n"
        f'For a plain variable, use run.track_variables("{name}"). Give an object state_dict and load_state_dict.'
    )
