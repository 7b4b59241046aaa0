"""The private names of FSDP2 that resumer needs."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from resumer.errors import InputError
from resumer.patches import base


def refuse_first_version(name: str, model: nn.Module) -> None:
    """FSDP1's `state_dict` is a collective, which ranks would enter at different times."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package and any(isinstance(module, package.FullyShardedDataParallel) for module in model.modules()):
        raise InputError(
            f"{name} is wrapped in FullyShardedDataParallel, which resumer cannot save.\n"
            "Shard it with torch.distributed.fsdp.fully_shard instead."
        )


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
