"""Read the shards and gradients of FSDP, in both its versions. All its private names that resumer needs are here."""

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
"""FSDP1's wrappers, as far as they have been looked for."""


def is_first_version(model: nn.Module) -> bool:
    """Return whether FSDP1 has flattened this model's parameters. If so, its wrappers are looked for."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package is None or not any(hasattr(parameter, "_fsdp_flattened") for parameter in model.parameters()):
        return False
    if {id(wrapper.module) for wrapper in _WRAPPERS}.isdisjoint(map(id, model.modules())):
        _WRAPPERS.update(garbage.instances(package.FullyShardedDataParallel))
    return True


class FirstVersion(FlatModel):
    """Saves a model under FSDP1, whose own `state_dict` is a collective that ranks would enter at different times."""

    def __init__(self, name: str, target: Any) -> None:
        # Fabric's wrapper has the model twice.
        super().__init__(name, target._modules.get("_forward_module", target))

    def _flat_parameters(self) -> list[Any]:
        """Return the flat parameters of all wrappers around the model or inside it.

        The script may name the model inside the outermost wrapper, which holds its remaining parameters.
        """
        own = set(map(id, self.target.modules()))
        wrappers = [wrapper for wrapper in _WRAPPERS if id(wrapper.module) in own]
        return [wrapper._handle.flat_param for wrapper in wrappers if wrapper._handle]

    def get(self) -> Any:
        shards: dict[nn.Module, dict[str, Any]] = collections.defaultdict(dict)
        for flat in self._flat_parameters():
            _add_shards(flat, shards)
        names = Names(self.target)
        state = {}
        for path, module in self.target.named_modules(remove_duplicate=False):
            own = {**module._parameters, **module._buffers, **shards[module]}
            for name in sorted(own.keys() - module._non_persistent_buffers_set - {"_flat_param"}):
                if own[name] is not None:
                    state[names.bare(f"{path}.{name}".lstrip("."))] = own[name]
        return state

    def managed(self) -> list[Any]:
        """Return the flat parameters, and the views of them that the modules have."""
        managed = []
        for flat in self._flat_parameters():
            infos = (*flat._param_infos, *flat._shared_param_infos)
            managed += [flat, *(flat._params or ())]
            managed += [getattr(info.module, info.param_name, None) for info in infos]
        return managed


def _add_shards(flat: Any, shards: dict[nn.Module, dict[str, Any]]) -> None:
    """Add this rank's part of each parameter in `flat` to `shards`, by its module and its name there."""
    base.require(flat, "_param_infos", "_shard_param_infos", "_shapes", "_shared_param_infos")
    data = getattr(flat, "_local_shard", flat.data)
    for info, place, shape in zip(flat._param_infos, flat._shard_param_infos, flat._shapes, strict=True):
        start = place.offset_in_shard or 0
        local = data[start : start + (place.numel_in_shard or 0)]
        shards[info.module][info.param_name] = sharded.Flat(local, place.intra_param_start_idx or 0, shape)
    for tied in flat._shared_param_infos:
        shards[tied.module][tied.param_name] = shards[tied.prim_module][tied.prim_param_name]


def mesh_of(module: Any) -> Any:
    """Return the mesh over which FSDP2 shards or replicates this module, or None if it has no parameters."""
    return next((group.mesh_info.mesh for group in _groups(module._get_fsdp_state())), None)


def holds_gradients(model: nn.Module) -> bool:
    """Return whether FSDP2 holds gradients that no parameter leads to.

    With `set_requires_gradient_sync(False)`, they stay on unsharded copies.
    """
    package = sys.modules.get("torch.distributed.fsdp")
    if package is None:
        return False
    fsdp_modules = (module for module in model.modules() if isinstance(module, package.FSDPModule))
    return any(any(map(_has_pending, _groups(module._get_fsdp_state()))) for module in fsdp_modules)


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    base.require(state, "_fsdp_param_group")
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _has_pending(group: Any) -> bool:
    base.require(group, "fsdp_params", "_partial_reduce_output")
    for parameter in group.fsdp_params:
        base.require(parameter, "unsharded_accumulated_grad")
        # There is none before the first forward pass.
        unsharded = getattr(parameter, "_unsharded_param", None)
        if parameter.unsharded_accumulated_grad is not None or getattr(unsharded, "grad", None) is not None:
            return True
    return group._partial_reduce_output is not None
