"""State in the script's variables that looks as if it should have been tracked."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from resumer.checkpoint.format.encode import GENERATORS
from resumer.exactness import frames, parts
from resumer.exactness.digests import SCALARS
from resumer.training import extensions
from resumer.training.state import adapters, randomness
from resumer.training.state.registry import Registry


def _variables() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for frame in frames.script_frames():
        found = {**frame.f_globals, **frames.variables(frame), **found}
    return found


def _reachable(tracked: Registry) -> set[int]:
    return reachable([part.target for part in tracked.parts()])


def reachable(layer: list[Any]) -> set[int]:
    """The ids of these objects and of what they hold. A scheduler inside a tracked SequentialLR, say, is tracked."""
    seen = set(map(id, layer))
    for _ in range(4):
        children = (
            each if type(each) in (list, tuple, dict) else parts.fields(each, parts.kind_of(type(each)))
            for each in layer
        )
        values = (v for c in children if len(c) < 200 for v in (c.values() if isinstance(c, dict) else c))
        layer = [
            value
            for value in values
            if id(value) not in seen and not isinstance(value, (torch.nn.Module, type, ModuleType))
        ]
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
        elif kind in SCALARS:
            continue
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
