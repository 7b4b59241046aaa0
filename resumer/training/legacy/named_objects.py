"""Restore a checkpoint that has only the named objects, and no table of objects: format 1 or 2, or an import.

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
from resumer.checkpoint.format.trees import GENERATORS, State
from resumer.cpython import garbage
from resumer.errors import Refused
from resumer.snapshot.kinds import class_name, find_class
from resumer.snapshot.reader import NOT_STORED
from resumer.training.base import replicas
from resumer.training.base.component import SavedState
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, modules, variables
from resumer.training.state.base import Adapter, has_state
from resumer.training.state.changes import Changes
from resumer.training.state.named_restore import NamedRestore
from resumer.training.state.optimizers import parameters_in
from resumer.training.state.waypoints import Moment, Point


class NamedObjectRestore(NamedRestore):
    """Restores a checkpoint that has only the named objects."""

    def __init__(self, saved: SavedState, changes: Changes, reporter: Reporter) -> None:
        super().__init__(saved, changes, reporter)
        self._lineage: dict[str, Any] | None = saved.get(".lineage")
        self._modes_at_entry = {
            name: _modes(model) for name, model in self._tracked.targets(adapters.Model).items()
        }
        self._kept_paths: set[str] = set()
        self._groups_at_epoch: dict[str, int] = {}

    @garbage.paused()
    def apply(self, moment: Moment | None) -> tuple[State, replicas.Fingerprints | None]:
        in_pass = not self._at_end and (moment is None or moment.point is Point.START)
        self._prepare(in_pass=in_pass, last=moment is None)
        return self._restore_named({}, lambda _: [NOT_STORED], last=moment is None)

    def _prepare(self, *, in_pass: bool, last: bool) -> None:
        """Make the live objects safe to overwrite. Call it ahead of reading, which fills the live tensors."""
        if self._lineage is None:
            return
        kept = self._lineage["kept"]
        self._kept_paths = set(kept.get("pass" if in_pass else "loop", kept["loop"]))
        self._groups_at_epoch = {} if in_pass or last else self._lineage["groups"]
        for part in self._tracked.parts():
            if isinstance(part, adapters.Model):
                self._prepare_model(part)
            elif isinstance(part, adapters.Optimizer):
                self._prepare_optimizer(part)
            elif isinstance(part, variables.Variables):
                self._prepare_variables(part)
            elif isinstance(part, adapters.Container):
                self._make_children_writable(part.target, part.name)

    def _changes_of(self, name: str) -> dict[str, Any]:
        return self._lineage["changed"].get(name, {}) if self._lineage else {}

    def _prepare_model(self, part: Adapter) -> None:
        modes = self._modes_at_entry.get(part.name, {}) | self._changes_of(part.name)
        for key, parameter in modules.parameters(part.target).items():
            parameter.requires_grad_(modes.get(f"requires_grad {key}", parameter.requires_grad))
        for key, module in modules.bare(part.target):
            module.training = modes.get(f"training {key}", module.training)
        for key, module, name in _buffers(part.target):
            module._buffers[name] = self._writable(module._buffers[name], f"{part.name}/{key}")

    def _prepare_optimizer(self, part: adapters.Optimizer) -> None:
        for number, group in enumerate(part.inner.param_groups):
            for key, option in list(group.items()):
                if isinstance(option, torch.Tensor):
                    group[key] = self._writable(option, f"{part.name}/param_groups/{number}/{key}")

    def _prepare_variables(self, part: variables.Variables) -> None:
        for key, caller in part.callers.items():
            live = caller.values()
            caller.assign({name: self._writable(live[name], f"{part.name}/{key}/{name}") for name in live})

    def _writable(self, value: Any, path: str) -> Any:
        """Return the object itself if the script had kept it, and else a copy that may be overwritten."""
        if self._lineage is None or has_state(value) or sharded.is_dtensor(value):
            return value
        is_kept = path in self._kept_paths
        if not is_kept and isinstance(value, torch.Tensor):
            return copy.deepcopy(value) if value.is_leaf else value.detach().clone()
        if not is_kept and isinstance(value, (np.ndarray, *GENERATORS)):
            return copy.deepcopy(value)
        if not adapters.can_hold(value):
            return value
        return self._make_children_writable(value if is_kept else copy.copy(value), path)

    def _make_children_writable(self, value: Any, path: str) -> Any:
        children = {key: self._writable(child, f"{path}/{key}") for key, child in adapters.children(value)}
        if type(value) is tuple:
            return adapters.with_items(value, children)
        for key, child in children.items():
            if adapters.is_record(value):
                object.__setattr__(value, key, child)
            else:
                value[key] = child
        return value

    def _set(self, adapter: Adapter, value: Any) -> None:
        """Give one named object its saved value, after rebuilding what the script had changed in its structure."""
        if self._saved.is_import and isinstance(adapter, adapters.Optimizer):
            value = _by_number(adapter.name, value, self._tracked.layout()["optimizers"][adapter.name])
        for part in adapter.parts():
            saved = _value_at(value, part.name.split("/")[1:])
            if saved is None:
                continue
            if isinstance(part, adapters.Model):
                self._reshape_buffers(part, saved)
            elif isinstance(part, adapters.Optimizer):
                self._add_groups(part, saved)
            elif isinstance(part, adapters.Scheduler) and not self._swap_class(part, saved):
                self._incomplete.add(adapter.name)
                return
        if isinstance(adapter, variables.Variables):
            adapter.set(value, self._writable)
        else:
            adapter.restore(value)

    def _reshape_buffers(self, part: Adapter, saved: Any) -> None:
        for key, module, name in _buffers(part.target):
            live = module._buffers[name]
            new = saved.get(key)
            if f"shape {key}" in self._changes_of(part.name) and modules.form(new) != modules.form(live):
                module._buffers[name] = new if live is None or new is None else new.to(live.device)

    def _add_groups(self, part: adapters.Optimizer, value: Any) -> None:
        """Add the parameter groups that the script had added. Any that it will add again are cut from `value`."""
        added = self._changes_of(part.name).get("added")
        if not added:
            return
        saved_groups = value["param_groups"]
        live_groups = part.inner.param_groups
        parameters = self._tracked.parameters()
        built = len(saved_groups) - len(added)
        wanted = self._groups_at_epoch.get(part.name, len(saved_groups))
        for names in added[max(0, len(live_groups) - built) : wanted - built]:
            if part.inner is part.target and parameters.keys() >= set(names):
                part.inner.add_param_group({"params": [parameters[name] for name in names]})
        if self._groups_at_epoch and len(live_groups) < len(saved_groups):
            self._incomplete.add(part.name.partition("/")[0])
            del saved_groups[len(live_groups) :]
            numbers = set().union(*(group["params"] for group in saved_groups))
            value["state"] = {number: state for number, state in value["state"].items() if number in numbers}

    def _swap_class(self, part: Adapter, value: Any) -> bool:
        """Turn the live scheduler into the one that the script had replaced it by. Return False if it is too early."""
        wanted = self._changes_of(part.name).get("class")
        scheduler = part.target
        if not wanted or wanted == class_name(type(scheduler)):
            return True
        holds_code = not {"lr_lambdas", "_schedulers"}.isdisjoint(value)
        cls = None if holds_code else find_class(LRScheduler, wanted)
        if cls is None and self._groups_at_epoch:  # The code at the start of the epoch may yet make it.
            return False
        if cls is None:
            raise Refused(
                f"{part.name} had been replaced by a {wanted}, which this checkpoint cannot rebuild. "
                "Make that scheduler before the loop, and track it under this name."
            )
        scheduler.__dict__ = {"optimizer": scheduler.optimizer}
        scheduler.__class__ = cls
        return True


def _by_number(name: str, imported: Any, keys: list[str | None]) -> Any:
    """Convert an optimizer's state from torch.distributed.checkpoint, which has names or text in place of numbers."""
    if not isinstance(imported.get("param_groups"), list):
        raise Refused(f"the imported {name} is not the state of an optimizer.")
    known = {key: number for number, key in enumerate(keys)}
    numbers = {
        str(key): key if isinstance(key, int) else known.get(key.removeprefix("module."), known.get(key))
        for key in parameters_in(imported["param_groups"])
    }
    unknown = [key for key, number in numbers.items() if number is None]
    if unknown:
        raise Refused(f"the imported {name} has state for {unknown[0]}, which the script's does not train.")
    return {
        "state": {numbers[str(key)]: value for key, value in imported.get("state", {}).items()},
        "param_groups": [
            {**group, "params": sorted(numbers[str(key)] for key in group["params"])}
            for group in imported["param_groups"]
        ],
    }


def _value_at(value: Any, keys: list[str]) -> Any:
    """Follow the keys through nested dicts and lists. Return None if they lead nowhere."""
    for key in keys:
        pairs = value.items() if isinstance(value, dict) else enumerate(value or ())
        value = next((child for name, child in pairs if str(name) == key), None)
    return value


def _modes(model: nn.Module) -> dict[str, bool]:
    """Return each parameter's `requires_grad` and each module's `training`, under the keys of `.lineage`."""
    parameters = modules.parameters(model)
    modes = {f"requires_grad {key}": parameter.requires_grad for key, parameter in parameters.items()}
    return modes | {f"training {key}": module.training for key, module in modules.bare(model)}


def _buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield each persistent buffer's key, its module, and its name in that module."""
    for path, module in modules.bare(model):
        for name in module._buffers.keys() - module._non_persistent_buffers_set:
            yield f"{path}.{name}".lstrip("."), module, name
