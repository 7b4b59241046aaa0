"""Notice when a resumed script builds its optimizers and schedulers with other settings, which a restore overwrites.

A checkpoint holds the settings as they were built, beside their present values. If a resumed script builds others,
either the checkpoint's win, or the new ones are applied. Only those that have changed are.
"""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from resumer.errors import Refused
from resumer.training.base.component import Capture, SavedState
from resumer.training.base.observer import Observer
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters
from resumer.training.state.changes import Changes
from resumer.training.state.optimizers import settings_of

BUILT = ".built"
IGNORED = ".ignored"
Settings = dict[str, Any]
"""Each setting as text, under a key such as `0 lr` or `scheduler0 StepLR.gamma`."""
_DERIVED = ("params", "param_names", "initial_lr", "base_lrs", "last_epoch")


@dataclass
class _Built:
    """One optimizer with its schedulers, as they were before any restore."""

    optimizer: weakref.ref[Any]
    groups: list[dict[str, Any]]
    schedulers: list[tuple[Any, type, dict[str, Any]]]
    """Each scheduler, with its class and its state."""
    settings: Settings
    """The settings in force: the script's own, or the checkpoint's."""
    ignored: Settings = field(default_factory=dict)
    """The script's own settings, where the checkpoint's won."""


class Hyperparameters(Observer):
    """The `Component` for the settings of optimizers and schedulers. It is restored last."""

    def __init__(self, changes: Changes, reporter: Reporter) -> None:
        self._changes = changes
        self._tracked = changes.tracked
        self._reporter = reporter
        self._built: dict[str, _Built] = {}

    def loop_entered(self) -> None:
        """Record how the script has built each new optimizer and its schedulers."""
        schedulers = self._outer_schedulers()
        for name, optimizer in self._tracked.targets(adapters.Optimizer).items():
            if name in self._built and self._built[name].optimizer() is optimizer:
                continue
            groups = [copy.deepcopy(settings_of(group)) for group in optimizer.param_groups]
            own = [
                (scheduler, type(scheduler), copy.deepcopy(scheduler.state_dict()))
                for scheduler in schedulers
                if scheduler.optimizer.param_groups is optimizer.param_groups
            ]
            self._built[name] = _Built(weakref.ref(optimizer), groups, own, _settings(groups, own))

    objects_named = loop_entered

    def _outer_schedulers(self) -> list[LRScheduler]:
        """Return each of the script's schedulers once, without those that are part of another."""
        candidates = []
        for part in self._tracked.parts():
            candidates += [part.target, getattr(part.target, "scheduler", None)]
        candidates += self._changes.of_class(LRScheduler).values()  # They may have no name.
        by_id = {id(candidate): candidate for candidate in candidates if isinstance(candidate, LRScheduler)}
        inner: set[int] = set()
        for scheduler in by_id.values():
            inner.update(map(id, getattr(scheduler, "_schedulers", ())))
        return [scheduler for key, scheduler in by_id.items() if key not in inner]

    def collect(self, capture: Capture) -> None:
        capture.common.add(BUILT, {name: built.settings for name, built in self._built.items()})
        capture.common.add(
            IGNORED, {name: built.ignored for name, built in self._built.items() if built.ignored}
        )

    def restore(self, saved: SavedState) -> None:
        """Apply or report each setting that the script now gives otherwise.

        A checkpoint of format 1 does not say how things were built, so it takes changed inputs too.
        """
        origin = saved.identity.forked_from
        if not saved.has(BUILT) and (saved.is_import or not saved.has_new_inputs):
            return
        allowed = "hyperparameters" in saved.allow_changes
        # A fork takes the values that are new in it, and not those that its parent has ignored.
        ignored = {} if allowed else saved.get(IGNORED) or {}
        apply = allowed or (origin is not None and origin.changed)
        for change, applied in self._settle(saved.get(BUILT), ignored, apply=apply).items():
            if applied:
                self._reporter.changed(
                    f"{change}. The script's value holds from step {saved.manifest.step} on."
                )
            elif self._reporter.first:
                self._reporter.warn(
                    f"{change}. The checkpoint's value wins, unless allow_changes has hyperparameters."
                )

    def _settle(
        self, saved: Mapping[str, Settings] | None, ignored: Mapping[str, Settings], *, apply: bool
    ) -> dict[str, bool]:
        """Return a sentence for each difference, and whether the script's value was applied.

        With no `saved`, the restored values stand in for it. Values in `ignored` are never applied.
        """
        differences = {}
        for name, built in self._built.items():
            optimizer = built.optimizer()
            if optimizer is None:
                continue
            then = saved.get(name, {}) if saved is not None else _restored(optimizer, built)
            now = dict(built.settings)
            changed = [key for key, value in now.items() if then.get(key, value) != value]
            applied = [key for key in changed if apply and ignored.get(name, {}).get(key) != now[key]]
            for key in changed:
                _, _, setting = key.partition(" ")
                sentence = f"{name}'s {setting} was {then[key]}, and the script now gives {now[key]}"
                differences[sentence] = key in applied
                if key not in applied:
                    built.ignored[key] = now[key]
                    built.settings[key] = then[key]
            if applied:
                _apply(name, optimizer, built, applied, then)
        return differences


def _settings(groups: list[dict[str, Any]], schedulers: list[tuple[Any, type, dict[str, Any]]]) -> Settings:
    settings: Settings = {}
    for number, group in enumerate(groups):
        _add(settings, f"{number} ", {**group, "lr": group.get("initial_lr", group.get("lr"))})
    for number, (_, kind, state) in enumerate(schedulers):
        _add(settings, f"scheduler{number} {kind.__name__}.", state)
    return settings


def _add(settings: Settings, prefix: str, values: Mapping[str, Any]) -> None:
    """Add those of the values that the script has chosen, and that can be compared as text."""
    for key, value in values.items():
        if key == "_schedulers":
            for number, inner in enumerate(value):
                _add(settings, f"{prefix}{number}.", inner)
        elif key not in _DERIVED and (key[0] != "_" or key == "_milestones"):
            text = _text(value)
            if text:
                settings[prefix + key] = text


def _text(value: Any) -> str | None:
    """Return a setting as text, or None if its text could differ between two processes."""
    if isinstance(value, torch.Tensor):
        value = value.tolist() if value.numel() <= 16 else ()
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        items = [_text(item) for item in value]
        return f"({', '.join(filter(None, items))})" if all(items) else None
    return str(value) if value is None or isinstance(value, (int, float, str)) else None


def _restored(optimizer: Any, built: _Built) -> Settings:
    """Return the settings that the optimizer and its schedulers have after the restore."""
    now = [(scheduler, kind, scheduler.state_dict()) for scheduler, kind, _ in built.schedulers]
    return _settings(optimizer.param_groups, now)


def _apply(name: str, optimizer: Any, built: _Built, changed: list[str], then: Settings) -> None:
    """Give a restored optimizer and its schedulers the script's values for the `changed` settings."""
    if any(type(scheduler) is not kind for scheduler, kind, _ in built.schedulers):
        raise Refused(
            f"the scheduler of {name} was replaced during training, so new settings cannot be applied to it."
        )
    groups = list(zip(optimizer.param_groups, built.groups, strict=False))
    new_rates = [number for number in range(len(groups)) if f"{number} lr" in changed]
    for number, (group, fresh) in enumerate(groups):
        for key in fresh:
            if f"{number} {key}" in changed and key != "lr":
                _put(group, key, fresh[key])
    timed = [
        scheduler for scheduler, _, _ in built.schedulers if not isinstance(scheduler, ReduceLROnPlateau)
    ]
    new_schedule = any(key.startswith("scheduler") for key in changed)
    if len(timed) == len(built.schedulers) == 1 and (new_rates or new_schedule):
        _run_forward(optimizer, built, range(len(groups)) if new_schedule else new_rates)
        return
    # The order in which the script has stepped several schedulers is not known, so those go on from here.
    for number, (scheduler, kind, state) in enumerate(built.schedulers):
        prefix = f"scheduler{number} {kind.__name__}."
        vars(scheduler).update({key: value for key, value in state.items() if prefix + key in changed})
    for number in new_rates:
        group, fresh = groups[number]
        rate = fresh.get("initial_lr", fresh["lr"])
        if timed:
            _put(group, "initial_lr", rate)
            for scheduler in timed:
                scheduler.base_lrs[number] = rate
            old_rate = float(then[f"{number} lr"])
            if old_rate:
                rate = rate * (group["lr"] / old_rate)
        _put(group, "lr", rate)


def _run_forward(optimizer: Any, built: _Built, numbers: Container[int]) -> None:
    """Take the one scheduler from its new start to where the old one had got. Only these groups follow it."""
    scheduler, _, state = built.schedulers[0]
    before = [copy.deepcopy(group["lr"]) for group in optimizer.param_groups]
    for number, (group, fresh) in enumerate(zip(optimizer.param_groups, built.groups, strict=False)):
        for key in fresh.keys() & {"lr", "initial_lr"}:
            if number in numbers:
                _put(group, key, fresh[key])
    reached = _position(scheduler)
    scheduler.load_state_dict(copy.deepcopy(state))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it steps before its optimizer
        for _ in range(reached - _position(scheduler)):
            scheduler.step()
    for number, group in enumerate(optimizer.param_groups):
        if number not in numbers:
            _put(group, "lr", before[number])


def _put(group: dict[str, Any], key: str, value: Any) -> None:
    """Set one setting of a group. A tensor is filled in place."""
    if isinstance(group.get(key), torch.Tensor):
        group[key].copy_(value)
    else:
        group[key] = copy.deepcopy(value)


def _position(scheduler: Any) -> int:
    """Return how many steps a scheduler has taken."""
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return _position(scheduler._schedulers[0])
