"""Every kind of thing that can be tracked, behind one pair of methods."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.encode import GENERATORS, State, generator_state, set_generator_state
from resumer.errors import InputError, Refused
from resumer.training import extensions
from resumer.training.extensions import is_a
from resumer.training.state import modules


class Adapter:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target

    def get(self) -> Any:
        return self.target.state_dict()

    def set(self, value: Any) -> None:
        self.target.load_state_dict(value)

    def classify(self, state: State, added: Iterable[str]) -> None:
        """Say what may be assumed of the tensors that `get` returned."""


class Model(Adapter):
    def get(self) -> Any:
        return modules.bare_state(self.target)

    def set(self, value: Any) -> None:
        modules.load_bare_state(self.target, value, self.name)

    def classify(self, state: State, added: Iterable[str]) -> None:
        state.writable.update(added)
        for key, parameter in modules.parameters(self.target).items():
            state.optimizer_owned.add(name := f"{self.name}/{key}")
            if not parameter.requires_grad:
                state.frozen.add(name)


class Optimizer(Adapter):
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


class Generator(Adapter):
    def get(self) -> Any:
        return generator_state(self.target)

    def set(self, value: Any) -> None:
        set_generator_state(self.target, value)


class InPlace(Adapter):
    """A dict, list, tensor or array. The script's other references into it stay good."""

    def get(self) -> Any:
        return self.target

    def set(self, value: Any) -> None:
        restore = _merge if isinstance(self.target, (dict, list)) else _copy_into
        if restore(self.target, value) is not self.target:
            raise Refused(f"{self.name} was saved with another type or shape. Undo that, or pass --fresh.")

    def classify(self, state: State, added: Iterable[str]) -> None:
        state.writable.update(added)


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
        return Model(name, target)
    if isinstance(target, torch.optim.Optimizer):
        return Optimizer(name, target)
    if isinstance(target, GENERATORS):
        return Generator(name, target)
    if callable(getattr(target, "state_dict", None)) and callable(getattr(target, "load_state_dict", None)):
        return Adapter(name, target)
    if isinstance(target, (dict, list, torch.Tensor, np.ndarray)):
        return InPlace(name, target)
    if is_a(target, "PowerSGDState"):
        return Attributes(name, target, (slot for slot in target.__slots__ if slot != "process_group"))
    if isinstance(known := extensions.adapter.ask(target, name), Adapter):
        return known
    raise InputError(
        f"{name} is a {type(target).__qualname__}, which cannot be restored in place.\n"
        f"Keep it in a dict, as in run.track(state={{{name!r}: ...}}), or give it state_dict and load_state_dict."
    )


def _merge(live: Any, saved: Any) -> Any:
    """`live` with the saved content where it can take it, else `saved`."""
    if isinstance(live, dict) and type(live) is type(saved):
        merged = {key: _merge(live[key], value) if key in live else value for key, value in saved.items()}
        live.clear()
        for key, value in merged.items():
            live[key] = value
        return live
    if type(live) is list and type(saved) is list:
        live[:] = [_merge(live[i], value) if i < len(live) else value for i, value in enumerate(saved)]
        return live
    if isinstance(live, GENERATORS) and type(live) is type(saved):
        set_generator_state(live, generator_state(saved))
        return live
    if sharded.is_dtensor(live):
        return _copy_into(live, saved) if sharded.is_dtensor(saved) else saved
    # A restore reads into a live tensor or array when it can. Then the two share their memory.
    if (
        isinstance(live, torch.Tensor)
        and type(live) is type(saved)
        and live.layout == saved.layout == torch.strided
    ):
        return (
            live
            if live.data_ptr() == saved.data_ptr() and live.shape == saved.shape and live.numel()
            else saved
        )
    if isinstance(live, np.ndarray) and isinstance(saved, np.ndarray):
        alike = (live.shape, live.dtype) == (saved.shape, saved.dtype)
        return live if alike and np.may_share_memory(live, saved) else saved
    return saved


def _copy_into(live: Any, saved: Any) -> Any:
    if getattr(saved, "shape", None) != live.shape or saved.dtype != live.dtype:
        return saved
    with torch.no_grad():
        if sharded.is_dtensor(live):
            sharded.local(live).copy_(sharded.local(saved))
        else:
            live[...] = saved
    return live
