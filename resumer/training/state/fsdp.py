"""The private names of FSDP, in both its versions, that resumer needs."""

from __future__ import annotations

import collections
import sys
import weakref
from typing import Any

from torch import nn

from resumer.checkpoint.format import sharded
from resumer.cpython import garbage
from resumer.patches import base
from resumer.training.state.modules import FlatModel, Names

_WRAPPERS: weakref.WeakSet[Any] = weakref.WeakSet()
"""FSDP1's, as far as they have been looked for."""


def is_first_version(model: nn.Module) -> bool:
    package = sys.modules.get("torch.distributed.fsdp")
    if package is None or not any(hasattr(each, "_fsdp_flattened") for each in model.parameters()):
        return False
    if {id(each.module) for each in _WRAPPERS}.isdisjoint(map(id, model.modules())):
        _WRAPPERS.update(garbage.instances(package.FullyShardedDataParallel))
    return True


class FirstVersion(FlatModel):
    """FSDP1's own `state_dict` is a collective, which ranks would enter at different times."""

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(
            name, target._modules.get("_forward_module", target)
        )  # Fabric's wrapper has it twice.

    def _flat_parameters(self) -> list[Any]:
        """The script may name the model inside the outermost wrapper, which holds its remaining parameters."""
        own = {id(each) for each in self.target.modules()}
        wrappers = [each for each in _WRAPPERS if id(each.module) in own]
        return [each._handle.flat_param for each in wrappers if each._handle]

    def get(self) -> Any:
        shards: dict[nn.Module, dict[str, Any]] = collections.defaultdict(dict)
        for flat in self._flat_parameters():
            _add_shards(flat, shards)
        names = Names(self.target)
        found = {}
        for path, module in self.target.named_modules(remove_duplicate=False):
            own = {**module._parameters, **module._buffers, **shards[module]}
            for name in sorted(own.keys() - module._non_persistent_buffers_set - {"_flat_param"}):
                if own[name] is not None:
                    found[names.bare(f"{path}.{name}".lstrip("."))] = own[name]
        return found

    def managed(self) -> list[Any]:
        """The flat parameters, and the views of them that the modules have."""
        found = []
        for flat in self._flat_parameters():
            infos = (*flat._param_infos, *flat._shared_param_infos)
            found += [flat, *(flat._params or ())]
            found += [getattr(each.module, each.param_name, None) for each in infos]
        return found


def _add_shards(flat: Any, shards: dict[nn.Module, dict[str, Any]]) -> None:
    """This rank's part of each parameter in `flat`, by its module and its name there."""
    base.require(flat, "_param_infos", "_shard_param_infos", "_shapes", "_shared_param_infos")
    data = getattr(flat, "_local_shard", flat.data)
    for info, place, shape in zip(flat._param_infos, flat._shard_param_infos, flat._shapes, strict=True):
        start = place.offset_in_shard or 0
        local = data[start : start + (place.numel_in_shard or 0)]
        shards[info.module][info.param_name] = sharded.Flat(local, place.intra_param_start_idx or 0, shape)
    for tied in flat._shared_param_infos:
        shards[tied.module][tied.param_name] = shards[tied.prim_module][tied.prim_param_name]


def mesh_of(module: Any) -> Any:
    """The ranks over which FSDP2 shards or replicates this module. None if it has no parameters."""
    return next((group.mesh_info.mesh for group in _groups(module._get_fsdp_state())), None)


def holds_gradients(model: nn.Module) -> bool:
    """With `set_requires_gradient_sync(False)`, gradients stay on unsharded copies that no parameter leads to."""
    if (package := sys.modules.get("torch.distributed.fsdp")) is None:
        return False
    states = (
        module._get_fsdp_state() for module in model.modules() if isinstance(module, package.FSDPModule)
    )
    return any(_pending(group) for state in states for group in _groups(state))


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    base.require(state, "_fsdp_param_group")
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _pending(group: Any) -> bool:
    base.require(group, "fsdp_params", "_partial_reduce_output")
    for parameter in group.fsdp_params:
        base.require(parameter, "unsharded_accumulated_grad")
        unsharded = getattr(
            parameter, "_unsharded_param", None
        )  # There is none before the first forward pass.
        if parameter.unsharded_accumulated_grad is not None or getattr(unsharded, "grad", None) is not None:
            return True
    return group._partial_reduce_output is not None
