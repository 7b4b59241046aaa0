"""Save and restore tracked optimizers and learning-rate schedulers."""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.trees import State
from resumer.errors import Refused
from resumer.snapshot.reader import refill
from resumer.training import extensions
from resumer.training.extensions import is_a
from resumer.training.state.base import Adapter


class Optimizer(Adapter):
    """Restores an optimizer in place: its state, its list of groups, the groups and a tensor learning rate stay."""

    def __init__(self, name: str, target: Any) -> None:
        target = _innermost(target)
        super().__init__(name, target)
        # ZeRO's own state_dict gathers everything on one rank. Each rank's inner optimizer has its shard.
        self.inner = target.optim if is_a(target, "ZeroRedundancyOptimizer") else target
        self.is_split_by_rank = self.inner is not target
        self.is_standard = _inherits_state(self.inner, torch.optim.Optimizer) and "state" in vars(self.inner)

    def parameters(self) -> list[Any]:
        return parameters_in(self.target.param_groups)

    def managed(self) -> list[Any]:
        return [self.inner.state] if self.is_standard else []

    def get(self) -> Any:
        if not self.is_standard:
            return self.inner.state_dict()
        live = self.inner.state
        trained = set(map(id, parameters_in(self.inner.param_groups)))
        others = [key for key in live if isinstance(key, torch.Tensor) and id(key) not in trained]
        left = {key: live.pop(key) for key in others}  # torch's state_dict fails on these.
        try:
            state = self.inner.state_dict()
        finally:
            live.update(left)
        if left:
            state["left"] = types.SimpleNamespace(state=left)
        if self.inner is not self.target:
            state["zero_groups"] = [settings_of(group) for group in self.target.param_groups]
        return state

    def set_groups(self, value: Any) -> None:
        """Load only the groups' plain settings, for an optimizer whose state is restored as any other object's is."""
        saved = value.get("param_groups", ()) if isinstance(value, dict) else ()
        for group, settings in zip(self.inner.param_groups, saved, strict=False):
            for key, setting in settings.items():
                if key in group and type(setting) in (bool, int, float):
                    group[key] = setting

    def set(self, value: Any) -> None:
        groups = self.inner.param_groups
        state = self.inner.state
        self._load(value)
        for group, loaded in zip(groups, self.inner.param_groups, strict=True):
            if group is not loaded:
                merged = {key: refill(group.get(key), new) for key, new in settings_of(loaded).items()}
                params = group["params"]
                group.clear()
                group.update({key: merged.get(key, params) for key in loaded})
        loaded_state = self.inner.state
        if loaded_state is not state:
            state.clear()
            state.update(loaded_state)
        state.update(getattr(value.get("left"), "state", {}))
        # A wrapper, such as Fabric's, may only pass these on from the optimizer that really has them.
        replacements = {"param_groups": (self.inner.param_groups, groups), "state": (loaded_state, state)}
        for owner in _layers(self.inner):
            for name, (new, old) in replacements.items():
                if vars(owner).get(name) is new:
                    setattr(owner, name, old)

    def _load(self, value: Any) -> None:
        """Call `load_state_dict`, and take back what it does to the saved values."""
        saved_sizes = [len(group["params"]) for group in value["param_groups"]]
        sizes = [len(group["params"]) for group in self.inner.param_groups]
        if sizes != saved_sizes:
            raise Refused(
                f"{self.name} was saved with groups of {saved_sizes} parameters, but now has {sizes}.\n"
                "Build it as before, or pass --fresh to start a new run."
            )
        for group, saved in zip(self.target.param_groups, value.pop("zero_groups", ()), strict=False):
            group.update(saved)
        self.inner.load_state_dict(value)
        # torch casts state to its parameter's dtype, which would round the fp32 moments of a bf16 model.
        for group, saved in zip(self.inner.param_groups, value["param_groups"], strict=True):
            for parameter, number in zip(group["params"], saved["params"], strict=True):
                for key, stored in value["state"].get(number, {}).items():
                    loaded = self.inner.state[parameter].get(key)
                    if not isinstance(stored, torch.Tensor):
                        if self.is_standard:  # torch would turn text into a generator's repr, too.
                            self.inner.state[parameter][key] = stored
                    elif not isinstance(loaded, torch.Tensor):
                        continue
                    elif (
                        sharded.is_dtensor(parameter)
                        and not sharded.is_dtensor(stored)
                        and stored.shape == parameter.shape
                    ):
                        # It is whole, as after an import.
                        self.inner.state[parameter][key] = sharded.cut_like(parameter, stored)
                    elif loaded.dtype != stored.dtype:
                        self.inner.state[parameter][key] = stored.to(loaded.device)

    def classify(self, state: State, added: Iterable[str]) -> None:
        if self.is_standard:
            state.writable.update(added)
            state.optimizer_owned.update(added)


def parameters_in(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    """Return the parameters of all these groups, in order."""
    return list(itertools.chain.from_iterable(group["params"] for group in groups))


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that a group has but its parameters."""
    return {key: value for key, value in group.items() if key != "params"}


def _innermost(optimizer: Any) -> Any:
    """Return the optimizer inside any wrappers of frameworks."""
    inner = extensions.inner_optimizer.ask(optimizer)
    return optimizer if inner is None else _innermost(inner)


def _inherits_state(target: Any, base: type) -> bool:
    """Return whether an object saves and loads its state with the methods of torch's base class."""
    methods = (getattr(type(target), name) for name in ("state_dict", "load_state_dict"))
    return all(method.__module__ == base.__module__ for method in methods) and "state_dict" not in vars(
        target
    )


def _layers(optimizer: Any) -> list[Any]:
    """Return an optimizer, and those that it wraps."""
    layers = [optimizer]
    for layer in layers:  # It grows meanwhile.
        known = set(map(id, layers))
        inner = (value for value in vars(layer).values() if isinstance(value, torch.optim.Optimizer))
        layers += [value for value in inner if id(value) not in known]
    return layers


class Scheduler(Adapter):
    """Saves a learning-rate scheduler."""

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self.is_standard = _inherits_state(target, LRScheduler)
