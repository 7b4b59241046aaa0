"""DeepSpeed's engine, with ZeRO of any stage. All of its private names that resumer needs are in this file.

Its own `save_checkpoint` is a collective that writes pickles. So each rank's partitions are saved where they lie.
"""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from resumer.checkpoint.format import sharded
from resumer.cpython import garbage
from resumer.errors import InputError, Refused
from resumer.patches import base
from resumer.snapshot.reader import put_elements
from resumer.training import extensions
from resumer.training.extensions import is_a
from resumer.training.state.adapters import Adapter, Optimizer
from resumer.training.state.modules import FlatModel, Names

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_SCALERS = ("loss_scaler", "loss_scale_config")
_OUT_OF_REACH = {
    "swap_optimizer": "offloading to NVMe",
    "params_in_nvme_and_cpu": "offloading to NVMe",
    "backup_optimizer": "partial offloading",
    "zenflow": "ZenFlow",
}
_INNER_OPTIMIZERS: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(eq=False)
class Engine:
    """What is tracked for one engine."""

    engine: Any


class EngineState(Optimizer):
    """The master weights, the inner optimizer's state, the loss scale and the engine's counters."""

    def __init__(self, name: str, target: Engine) -> None:
        self._engine = target.engine
        self._outer = target.engine.optimizer
        super().__init__(name, getattr(self._outer, "optimizer", self._outer))
        self.is_standard = self.is_split_by_rank = self.is_flat = True

    def parameters(self) -> list[Any]:
        """Return the master weights. Stage 3 gives each of them to the inner optimizer only for its step."""
        return list(getattr(self._outer, "fp32_partitioned_groups_flat", None) or super().parameters())

    def managed(self) -> list[Any]:
        return [self.inner.state, *self.parameters(), *self._engine.module.parameters()]

    def _numbers(self) -> dict[str, dict[str, Any]]:
        scalers = {name: vars(getattr(self._outer, name)) for name in _SCALERS if hasattr(self._outer, name)}
        return {
            name: {key: value for key, value in attributes.items() if isinstance(value, (int, float))}
            for name, attributes in scalers.items()
        }

    def get(self) -> Any:
        scaler = getattr(self._outer, "torch_autocast_gradscaler", None)
        return {
            "masters": [parameter.detach() for parameter in self.parameters()],
            "state": [self.inner.state.get(parameter) for parameter in self.parameters()],
            "groups": [
                {key: value for key, value in group.items() if key != "params"}
                for group in self.inner.param_groups
            ],
            "counters": {name: getattr(self._engine, name) for name in _COUNTERS},
            "scalers": self._numbers(),
            "autocast scaler": scaler.state_dict() if scaler else None,
        }

    def set(self, value: Any) -> None:
        masters = self.parameters()
        if [master.shape for master in masters] != [master.shape for master in value["masters"]]:
            raise Refused("DeepSpeed splits the model otherwise than it did. Undo that, or pass --fresh.")
        for master, saved, state in zip(masters, value["masters"], value["state"], strict=True):
            put_elements(master, saved)
            self.inner.state.pop(master, None)
            if state is not None:
                self.inner.state[master] = state
        for group, saved in zip(self.inner.param_groups, value["groups"], strict=True):
            group.update(saved)
        vars(self._engine).update(value["counters"])
        for name, numbers in value["scalers"].items():
            vars(getattr(self._outer, name)).update(numbers)
        if value["autocast scaler"]:
            self._outer.torch_autocast_gradscaler.load_state_dict(value["autocast scaler"])
        if hasattr(self._outer, "fp32_partitioned_groups_flat"):  # It gathers small parameters for good.
            self._outer.checkpoint_event_prologue()
            self._outer.checkpoint_event_epilogue()


class PartitionedModel(FlatModel):
    """A model under stage 3, of which each rank has a flat part of every parameter."""

    def get(self) -> Any:
        names = Names(self.target)
        return {
            names.bare(key): _shard(tensor) for key, tensor in self.target.state_dict(keep_vars=True).items()
        }


def _shard(value: Any) -> Any:
    if not hasattr(value, "ds_tensor"):
        return value.detach() if isinstance(value, torch.Tensor) else value
    base.require(value, "ds_process_group", "ds_numel", "ds_shape")
    offset = dist.get_rank(value.ds_process_group) * value.ds_tensor.numel()
    return sharded.Flat(value.ds_tensor.detach()[: max(0, value.ds_numel - offset)], offset, value.ds_shape)


class PartOfEngine(Adapter):
    """An optimizer that `EngineState` saves."""

    def get(self) -> Any:
        return None

    def set(self, value: Any) -> None:
        pass


@extensions.adapter.register
def _adapter(target: Any, name: str) -> Adapter | None:
    if isinstance(target, Engine):
        return EngineState(name, target)
    if isinstance(target, nn.Module):
        is_partitioned = any(hasattr(parameter, "ds_tensor") for parameter in target.parameters())
        return PartitionedModel(name, target) if is_partitioned else None
    is_wrapper = is_a(target, "DeepSpeedOptimizer") or is_a(target, "DeepSpeedOptimizerWrapper")
    is_inner = isinstance(target, torch.optim.Optimizer) and target in _INNER_OPTIMIZERS
    return PartOfEngine(name, target) if is_wrapper or is_inner else None


@extensions.own_state.register
def _engines(_: None) -> dict[str, Any]:
    """Return the engines that train, each under a name that is the same in every attempt."""
    engines = garbage.instances(sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine)
    training = [engine for engine in engines if getattr(engine, "basic_optimizer", None) is not None]
    by_name = {}
    for engine in training:
        base.require(engine, *_COUNTERS)
        for attribute, what in _OUT_OF_REACH.items():
            if getattr(engine.optimizer, attribute, None):
                raise InputError(f"resumer cannot save DeepSpeed's state under {what}. Turn that off.")
        _INNER_OPTIMIZERS.add(engine.basic_optimizer)
        name = "_deepspeed" if len(training) == 1 else f"_deepspeed_{type(engine.module).__name__}"
        if name in by_name:
            raise InputError(
                f"two DeepSpeed engines train a {type(engine.module).__name__}, and a resume could not tell them "
                "apart. Make one model a subclass."
            )
        by_name[name] = Engine(engine)
    return by_name


@extensions.lost_state.register
def _cpu_adam(_: None) -> str | None:
    """Name CPU Adam's running products. They can be neither read nor set, and one step of proof may not show them."""
    if not any("ds_opt_adam" in vars(optimizer) for optimizer in garbage.instances(torch.optim.Optimizer)):
        return None
    return (
        "DeepSpeed's CPU Adam keeps running products of its betas in native code, and a resume rounds them otherwise. "
        'For an exact run, set "torch_adam": true in the optimizer\'s params, or use torch.optim.AdamW.'
    )
