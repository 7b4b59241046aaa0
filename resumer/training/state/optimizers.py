"""Optimizers and learning-rate schedulers as tracked objects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.encode import State
from resumer.errors import Refused
from resumer.training import extensions
from resumer.training.extensions import is_a
from resumer.training.state.base import Adapter, Guide, Structure, class_name, find_class


class Optimizer(Adapter):
    """Its list of groups, the groups and a tensor learning rate all stay the objects that they are."""

    def __init__(self, name: str, target: Any) -> None:
        while (inner := extensions.inner_optimizer.ask(target)) is not None:
            target = inner
        super().__init__(name, target)
        # ZeRO's own state_dict gathers everything on one rank. Each rank's inner optimizer has its shard.
        self.inner = target.optim if is_a(target, "ZeroRedundancyOptimizer") else target

    def get(self) -> Any:
        state = self.inner.state_dict()
        if self.inner is not self.target:
            state["zero_groups"] = [
                {k: v for k, v in g.items() if k != "params"} for g in self.target.param_groups
            ]
        return state

    def holdings(self) -> Iterator[tuple[str, Any]]:
        for number, group in enumerate(self.inner.param_groups):
            yield from (
                (f"{self.name}/param_groups/{number}/{k}", v)
                for k, v in group.items()
                if isinstance(v, torch.Tensor)
            )

    def structure(self) -> Structure:
        return {"groups": len(self.inner.param_groups)}

    def restore(self, value: Any, guide: Guide) -> None:
        if added := guide.changes(self.name).get("added"):
            value = self._with_added_groups(value, added, guide)
        groups, held = self.inner.param_groups, dict(self.holdings())
        self.set(value)
        for number, (group, loaded) in enumerate(zip(groups, self.inner.param_groups, strict=True)):
            for key, each in list(loaded.items()):
                path = f"{self.name}/param_groups/{number}/{key}"
                if path in held and isinstance(each, torch.Tensor) and not guide.was_replaced(path):
                    loaded[key] = held[path].copy_(each) if held[path].shape == each.shape else each
            if group is not loaded:
                group.clear()
                group.update(loaded)
        # A wrapper, such as Fabric's, may only pass `param_groups` on from the optimizer that really has them.
        replacement = self.inner.param_groups
        for owner in _layers(self.inner):
            if vars(owner).get("param_groups") is replacement:
                owner.param_groups = groups

    def _with_added_groups(self, value: Any, added: list[list[str]], guide: Guide) -> Any:
        """Add the groups that the script had added. Returns the state, less that of any which it will add again."""
        saved, parameters = value["param_groups"], guide.parameters()
        built = len(saved) - len(added)
        for names in added[: guide.groups.get(self.name, len(saved)) - built][
            max(0, len(self.inner.param_groups) - built) :
        ]:
            if self.inner is self.target and parameters.keys() >= set(names):
                self.inner.add_param_group({"params": [parameters[name] for name in names]})
        if not guide.groups or (count := len(self.inner.param_groups)) >= len(saved):
            return value
        guide.incomplete.add(self.name)
        numbers = {number for group in saved[:count] for number in group["params"]}
        return {
            **value,
            "param_groups": saved[:count],
            "state": {k: v for k, v in value["state"].items() if k in numbers},
        }

    def set(self, value: Any) -> None:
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
                    if not isinstance(loaded, torch.Tensor) or not isinstance(stored, torch.Tensor):
                        continue
                    if (
                        sharded.is_dtensor(parameter)
                        and not sharded.is_dtensor(stored)
                        and stored.shape == parameter.shape
                    ):
                        self.inner.state[parameter][key] = sharded.cut_like(
                            parameter, stored
                        )  # as after an import
                    elif loaded.dtype != stored.dtype:
                        self.inner.state[parameter][key] = stored.to(loaded.device)

    def classify(self, state: State, added: Iterable[str]) -> None:
        state.writable.update(added)
        state.optimizer_owned.update(added)


def _layers(optimizer: Any) -> list[Any]:
    """An optimizer, and those that it wraps."""
    found = [optimizer]
    for layer in found:
        inner = (each for each in vars(layer).values() if isinstance(each, torch.optim.Optimizer))
        found += [each for each in inner if not any(each is known for known in found)]
    return found


def by_number(name: str, imported: Any, keys: list[str | None]) -> Any:
    """An optimizer's state from torch.distributed.checkpoint, which has names or text in place of numbers."""
    if not isinstance(imported.get("param_groups"), list):
        raise Refused(f"the imported {name} is not the state of an optimizer.")
    order = [key for group in imported["param_groups"] for key in group["params"]]
    known = {key: number for number, key in enumerate(keys)}
    numbers = {
        str(key): key if isinstance(key, int) else known.get(key.removeprefix("module."), known.get(key))
        for key in order
    }
    if strange := [key for key, number in numbers.items() if number is None]:
        raise Refused(f"the imported {name} has state for {strange[0]}, which the script's does not train.")
    return {
        "state": {numbers[str(key)]: value for key, value in imported.get("state", {}).items()},
        "param_groups": [
            {**group, "params": sorted(numbers[str(key)] for key in group["params"])}
            for group in imported["param_groups"]
        ],
    }


class Scheduler(Adapter):
    """If the script replaced its scheduler in an earlier epoch, the one that it has now is turned into that."""

    def structure(self) -> Structure:
        return {"class": class_name(type(self.target))}

    def restore(self, value: Any, guide: Guide) -> None:
        wanted = guide.changes(self.name).get("class")
        if wanted and wanted != class_name(type(self.target)):
            kind = None if holds_code(value) else find_class(LRScheduler, wanted)
            if kind is None and guide.groups:  # The code at the start of the epoch may yet make it.
                guide.incomplete.add(self.name)
                return
            if kind is None:
                raise Refused(
                    f"{self.name} had been replaced by a {wanted}, which cannot be rebuilt. {REBUILD}"
                )
            self.target.__dict__, self.target.__class__ = {"optimizer": self.target.optimizer}, kind
        self.set(value)


REBUILD = "Make all schedulers before the loop and track each, or chain them in a SequentialLR."


def holds_code(state: Any) -> bool:
    """Whether a scheduler with this state needs functions or other schedulers, which no checkpoint has."""
    return not {"lr_lambdas", "_schedulers"}.isdisjoint(state)
