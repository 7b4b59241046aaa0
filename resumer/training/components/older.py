"""Restore a checkpoint of format 1 or 2, which has no table of objects: only the named objects are in it.

Format 2 has a record, `.lineage`, of what their `state_dict` leaves out:
- `kept`: for the start of the "loop" and of the "pass", the paths that still had the object of that moment.
  Any other object may be in use elsewhere, and must not be overwritten.
- `changed`: frozen parameters, modules' modes, buffers' shapes, added parameter groups, schedulers' classes.
- `groups`: how many parameter groups each optimizer had when the epoch began.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.encode import GENERATORS
from resumer.errors import Refused
from resumer.snapshot.kinds import class_name, find_class
from resumer.training.state import adapters, containers, modules
from resumer.training.state.base import Adapter, has_state
from resumer.training.state.registry import Registry
from resumer.training.state.variables import Variables

LINEAGE = ".lineage"


class Older:
    """Made when the loop is entered, ahead of any restore."""

    def __init__(self, tracked: Registry, lineage: dict[str, Any] | None) -> None:
        self._tracked = tracked
        self._lineage = lineage
        self._original = {name: _modes(model) for name, model in tracked.targets(adapters.Model).items()}
        self._kept: set[str] = set()
        self._groups: dict[str, int] = {}
        self.incomplete: set[str] = set()
        """The objects that have to be restored again, after the code at the start of the epoch has run."""

    def prepare(self, *, in_pass: bool, last: bool) -> None:
        """Ahead of reading, which fills the live tensors."""
        if self._lineage is None:
            return
        kept = self._lineage["kept"]
        self._kept = set(kept.get("pass" if in_pass else "loop", kept["loop"]))
        self._groups = {} if in_pass or last else self._lineage["groups"]
        for part in self._tracked.parts():
            if isinstance(part, adapters.Model):
                self._prepare_model(part)
            elif isinstance(part, adapters.Optimizer):
                for number, group in enumerate(part.inner.param_groups):
                    held = {key: each for key, each in group.items() if isinstance(each, torch.Tensor)}
                    group.update(
                        {k: self._own(v, f"{part.name}/param_groups/{number}/{k}") for k, v in held.items()}
                    )
            elif isinstance(part, Variables):
                part.rebind(self._own)
            elif isinstance(part, adapters.Container):
                self._own_children(part.target, part.name)

    def _changes(self, name: str) -> dict[str, Any]:
        return self._lineage["changed"].get(name, {}) if self._lineage else {}

    def _prepare_model(self, part: Adapter) -> None:
        wanted = self._original.get(part.name, {}) | self._changes(part.name)
        for key, parameter in modules.parameters(part.target).items():
            parameter.requires_grad_(wanted.get(f"requires_grad {key}", parameter.requires_grad))
        for key, module in modules.bare(part.target):
            module.training = wanted.get(f"training {key}", module.training)
        for key, module, name in _buffers(part.target):
            module._buffers[name] = self._own(module._buffers[name], f"{part.name}/{key}")

    def _own(self, value: Any, path: str) -> Any:
        """The object itself if the script had kept it, and else a copy that may be overwritten."""
        if self._lineage is None or has_state(value) or sharded.is_dtensor(value):
            return value
        if path not in self._kept and isinstance(value, torch.Tensor):
            return copy.deepcopy(value) if value.is_leaf else value.detach().clone()
        if path not in self._kept and isinstance(value, (np.ndarray, *GENERATORS)):
            return copy.deepcopy(value)
        if not containers.can_hold(value):
            return value
        return self._own_children(value if path in self._kept else copy.copy(value), path)

    def _own_children(self, value: Any, path: str) -> Any:
        owned = {key: self._own(child, f"{path}/{key}") for key, child in containers.children(value)}
        if type(value) is tuple:
            return containers.with_items(value, owned)
        for key, child in owned.items():
            object.__setattr__(value, key, child) if containers.is_record(value) else value.__setitem__(
                key, child
            )
        return value

    def restore(self, adapter: Adapter, value: Any) -> None:
        for part in adapter.parts():
            saved = _below(value, part.name.split("/")[1:])
            if saved is None:
                continue
            if isinstance(part, adapters.Model):
                self._grow_buffers(part, saved)
            elif isinstance(part, adapters.Optimizer):
                self._add_groups(part, saved)
            elif isinstance(part, adapters.Scheduler) and not self._swap_class(part, saved):
                self.incomplete.add(adapter.name)
                return
        adapter.set_merged(value, self._own) if isinstance(adapter, Variables) else adapter.restore(value)

    def _grow_buffers(self, part: Adapter, saved: Any) -> None:
        for key, module, name in _buffers(part.target):
            live, new = module._buffers[name], saved.get(key)
            if f"shape {key}" in self._changes(part.name) and modules.form(new) != modules.form(live):
                module._buffers[name] = new if live is None or new is None else new.to(live.device)

    def _add_groups(self, part: adapters.Optimizer, value: Any) -> None:
        """Those that the script had added. Any that it will add again are left out of `value`."""
        added = self._changes(part.name).get("added")
        if not added:
            return
        saved, groups, parameters = value["param_groups"], part.inner.param_groups, self._tracked.parameters()
        built = len(saved) - len(added)
        for names in added[max(0, len(groups) - built) : self._groups.get(part.name, len(saved)) - built]:
            if part.inner is part.target and parameters.keys() >= set(names):
                part.inner.add_param_group({"params": [parameters[name] for name in names]})
        if self._groups and len(groups) < len(saved):
            self.incomplete.add(part.name.partition("/")[0])
            del saved[len(groups) :]
            numbers = {number for group in saved for number in group["params"]}
            value["state"] = {number: each for number, each in value["state"].items() if number in numbers}

    def _swap_class(self, part: Adapter, value: Any) -> bool:
        """If the script had replaced its scheduler, turn the one that it has now into that."""
        wanted, target = self._changes(part.name).get("class"), part.target
        if not wanted or wanted == class_name(type(target)):
            return True
        holds_code = not {"lr_lambdas", "_schedulers"}.isdisjoint(value)
        kind = None if holds_code else find_class(LRScheduler, wanted)
        if kind is None and self._groups:  # The code at the start of the epoch may yet make it.
            return False
        if kind is None:
            raise Refused(
                f"{part.name} had been replaced by a {wanted}, which this checkpoint cannot rebuild. "
                "Make that scheduler before the loop, and track it under this name."
            )
        target.__dict__, target.__class__ = {"optimizer": target.optimizer}, kind
        return True


def _below(value: Any, keys: list[str]) -> Any:
    for key in keys:
        pairs = value.items() if isinstance(value, dict) else enumerate(value or ())
        value = next((each for name, each in pairs if str(name) == key), None)
    return value


def _modes(model: nn.Module) -> dict[str, bool]:
    found = {f"requires_grad {key}": each.requires_grad for key, each in modules.parameters(model).items()}
    return found | {f"training {key}": module.training for key, module in modules.bare(model)}


def _buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each persistent buffer's key, module and name in that module."""
    for path, module in modules.bare(model):
        for name in module._buffers.keys() - module._non_persistent_buffers_set:
            yield f"{path}.{name}".lstrip("."), module, name
