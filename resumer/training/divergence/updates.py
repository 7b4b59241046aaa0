"""Tell a weight that an optimizer has driven to minus infinity from one that the script has set so, as a mask."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch

from resumer.checkpoint.format import sharded
from resumer.snapshot import digests


class Updates:
    """How large the optimizers' updates have been.

    An optimizer's state keeps the trace of a wild gradient, so a step reads only the gradients that go into none.
    """

    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._largest: dict[torch.device, torch.Tensor] = {}

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Note a step, without waiting for the device."""
        self._optimizers.add(optimizer)
        for group in optimizer.param_groups:
            stateless = [parameter for parameter in group["params"] if not optimizer.state.get(parameter)]
            self._note([parameter.grad for parameter in stateless], group)

    def may_have_overflowed(self, dtype: torch.dtype) -> bool:
        """Return whether an update was large enough to take a weight of this type out of its range."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                states = (optimizer.state.get(parameter, {}) for parameter in group["params"])
                self._note([state[key] for state in states for key in state if key != "step"], group)
        limit = math.sqrt(torch.finfo(dtype).max)
        return not all(size.item() < limit for size in self._largest.values())

    def _note(self, values: list[Any], group: dict[str, Any]) -> None:
        """Take the norm of these values, times the group's learning rate, as the size of an update."""
        shards = (sharded.local(value) for value in values if isinstance(value, torch.Tensor))
        dense = (shard._values() if shard.is_sparse else shard for shard in shards)
        floats = [tensor for tensor in dense if tensor.is_floating_point() and digests.size_of(tensor)]
        if not floats:
            return
        size = torch.nn.utils.get_total_norm(floats).float()
        if group.get("lr") is not None:
            size = size * group["lr"]
        self._largest[size.device] = torch.maximum(size, self._largest.get(size.device, size))
