"""State in the script's variables that looks as if it should have been tracked."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch

import resumer
from resumer.checkpoint.format.encode import GENERATORS
from resumer.training import extensions
from resumer.training.state import adapters, randomness
from resumer.training.state.registry import Registry

_PACKAGE = os.path.dirname(resumer.__file__)
_FRAMES = 4


def _variables() -> dict[str, Any]:
    found: dict[str, Any] = {}
    frame, left = inspect.currentframe(), _FRAMES
    while frame and left:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            found, left = {**frame.f_globals, **frame.f_locals, **found}, left - 1
        frame = frame.f_back
    return found


def _reachable(tracked: Registry) -> set[int]:
    """A scheduler inside a tracked SequentialLR, say, is tracked."""
    layer = [adapter.target for adapter in tracked.all.values()]
    seen = set(map(id, layer))
    for _ in range(4):
        children = (
            each if isinstance(each, (list, tuple, dict)) else getattr(each, "__dict__", {}) for each in layer
        )
        values = (v for c in children if len(c) < 200 for v in (c.values() if isinstance(c, dict) else c))
        layer = [value for value in values if id(value) not in seen]
        seen.update(map(id, layer))
    return seen


def stateful(tracked: Registry) -> dict[str, str]:
    """Each suspect's variable, and what it is."""
    known, found = _reachable(tracked), {}
    optimizers = {id(each) for each in tracked.targets(adapters.Optimizer).values()}
    for name, value in _variables().items():
        kind = type(value)
        if issubclass(kind, torch.optim.Optimizer):
            missing = id(adapters.Optimizer(name, value).target) not in optimizers and id(value) not in known
        elif issubclass(kind, torch.amp.GradScaler):
            missing = value.is_enabled() and id(value) not in known
        else:
            scheduler = issubclass(kind, torch.optim.lr_scheduler.LRScheduler)
            missing = id(value) not in known and bool(scheduler or extensions.needs_tracking.ask(value))
        if missing:
            found[name] = kind.__name__
    return found


def generators(tracked: Registry) -> dict[str, Any]:
    """Most of these serve only the set-up, so they are suspects only once a difference has shown."""
    known = _reachable(tracked) | set(map(id, randomness.GLOBAL.values()))
    return {name: v for name, v in _variables().items() if type(v) in GENERATORS and id(v) not in known}


def warn(tracked: Registry, say: Callable[[str], None]) -> None:
    for name, kind in stateful(tracked).items():
        say(f"{name} ({kind}) is not tracked, so a resume would reset it. Add run.track({name}={name}).")
    if not tracked.all:
        say("nothing is tracked, so a resume would lose the model. Call run.track before the loop.")
