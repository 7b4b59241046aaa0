"""The settings with which the script builds its optimizers and schedulers, which a restore would overwrite.

A checkpoint holds them as they were built, beside their present values. If a resumed script builds others, either
the checkpoint's win, or the new ones are applied: a scheduler is then run forward to where the old one had got.
"""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from resumer.errors import Refused
from resumer.training.state import adapters
from resumer.training.state.registry import Registry

Settings = dict[str, Any]
_DERIVED = ("params", "param_names", "initial_lr", "base_lrs", "last_epoch")


@dataclass
class _Built:
    """One optimizer with its schedulers, as they were before any restore."""

    optimizer: weakref.ref[Any]
    groups: list[dict[str, Any]]
    schedulers: list[tuple[Any, type, dict[str, Any]]]
    settings: Settings
    """In force: the script's own, or the checkpoint's."""


class Hyperparameters:
    """For one rank, on the training thread."""

    def __init__(self, tracked: Registry) -> None:
        self._tracked = tracked
        self._built: dict[str, _Built] = {}

    def note(self, restored_too: Iterable[Any]) -> None:
        """On entering a loop. `restored_too` has a framework's schedulers."""
        parts = self._tracked.parts()
        objects = (each for part in parts for each in (part.target, getattr(part.target, "scheduler", None)))
        schedulers = {id(each): each for each in (*objects, *restored_too) if isinstance(each, LRScheduler)}
        inner = {id(each) for outer in schedulers.values() for each in getattr(outer, "_schedulers", ())}
        for name, optimizer in self._tracked.targets(adapters.Optimizer).items():
            if name in self._built and self._built[name].optimizer() is optimizer:
                continue
            groups = [
                copy.deepcopy({k: v for k, v in each.items() if k != "params"})
                for each in optimizer.param_groups
            ]
            own = [
                (each, type(each), copy.deepcopy(each.state_dict()))
                for key, each in schedulers.items()
                if key not in inner and each.optimizer.param_groups is optimizer.param_groups
            ]
            self._built[name] = _Built(weakref.ref(optimizer), groups, own, _settings(groups, own))

    def get(self) -> dict[str, Settings]:
        return {name: built.settings for name, built in self._built.items()}

    def settle(self, saved: Mapping[str, Settings] | None, *, apply: bool) -> list[str]:
        """After the restore. Returns each difference. With no `saved`, the restored values stand in for it."""
        found = []
        for name, built in self._built.items():
            if (optimizer := built.optimizer()) is None:
                continue
            then = saved.get(name, {}) if saved is not None else _restored(optimizer, built)
            changed = [key for key, value in built.settings.items() if then.get(key, value) != value]
            found += [
                f"{name}'s {_shown(key)} was {then[key]}, and the script now gives {built.settings[key]}"
                for key in changed
            ]
            if changed and apply:
                _apply(name, optimizer, built, changed)
            elif changed:
                built.settings = dict(then)
        return list(dict.fromkeys(found))


def _settings(groups: list[dict[str, Any]], schedulers: list[tuple[Any, type, dict[str, Any]]]) -> Settings:
    found: Settings = {}
    for number, group in enumerate(groups):
        _add(found, f"{number} ", {**group, "lr": group.get("initial_lr", group.get("lr"))})
    for number, (_, kind, state) in enumerate(schedulers):
        _add(found, f"scheduler{number} {kind.__name__}.", state)
    return found


def _add(found: Settings, prefix: str, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key == "_schedulers":
            for number, each in enumerate(value):
                _add(found, f"{prefix}{number}.", each)
        elif key not in _DERIVED and (key[0] != "_" or key == "_milestones") and (text := _text(value)):
            found[prefix + key] = text


def _text(value: Any) -> str | None:
    """None for anything whose text could differ between two processes."""
    if isinstance(value, torch.Tensor):
        value = value.tolist() if value.numel() <= 16 else ()
    if isinstance(value, (list, tuple, dict)):
        items = [_text(each) for each in (value.items() if isinstance(value, dict) else value)]
        return f"({', '.join(filter(None, items))})" if all(items) else None
    return str(value) if value is None or isinstance(value, (int, float, str)) else None


def _shown(key: str) -> str:
    return key.partition(" ")[2]


def _restored(optimizer: Any, built: _Built) -> Settings:
    now = [(each, kind, each.state_dict()) for each, kind, _ in built.schedulers]
    return _settings(optimizer.param_groups, now)


def _apply(name: str, optimizer: Any, built: _Built, changed: list[str]) -> None:
    timed = [
        (each, kind, state)
        for each, kind, state in built.schedulers
        if not isinstance(each, ReduceLROnPlateau)
    ]
    if any(type(each) is not kind for each, kind, _ in built.schedulers):
        raise Refused(
            f"the scheduler of {name} was replaced during training, so new settings cannot be applied to it."
        )
    for number, (group, fresh) in enumerate(zip(optimizer.param_groups, built.groups, strict=False)):
        for key in (key for key in fresh if timed or f"{number} {key}" in changed):
            if isinstance(group.get(key), torch.Tensor):
                group[key].copy_(fresh[key])
            else:
                group[key] = copy.deepcopy(fresh[key])
    for number, (scheduler, kind, state) in enumerate(built.schedulers):
        if isinstance(scheduler, ReduceLROnPlateau):
            vars(scheduler).update(
                {k: v for k, v in state.items() if f"scheduler{number} {kind.__name__}.{k}" in changed}
            )
            continue
        reached = _position(scheduler)
        scheduler.load_state_dict(copy.deepcopy(state))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it steps before its optimizer
            for _ in range(reached - _position(scheduler)):
                scheduler.step()


def _position(scheduler: Any) -> int:
    return (
        int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else _position(scheduler._schedulers[0])
    )
