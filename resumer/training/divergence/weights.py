"""Check that the weights are still finite."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from resumer import device as devices
from resumer.checkpoint.format import sharded
from resumer.device.base import Event
from resumer.snapshot import digests

SAMPLE_ELEMENTS = 32 * 1024
_TENSORS_PER_SAMPLE = 4
_WATCHED_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Weights:
    """Watches one rank's weights. It is made when a loop is entered: a tensor that has infinities then may keep them.

    Later on the script may still set a weight to minus infinity, as a mask.
    """

    def __init__(self, parameters: Callable[[], Mapping[str, torch.Tensor]], updates: Updates) -> None:
        self._parameters = parameters
        self._updates = updates
        self._masked: set[str] = set()
        self._watched = _floats(parameters())
        largest = _largest_magnitudes(self._watched)
        self._exempt = {name: value for name, value in largest.items() if not math.isfinite(value)}
        self._sample_sum = torch.zeros((), device="cpu")
        self._sample_arrived: Event | None = None

    def first_not_finite(self) -> str | None:
        """Return the name of the first weight that has diverged, if any. This reads all, and waits for the device."""
        self._watched = _floats(self._parameters())
        for name, largest in _largest_magnitudes(self._watched).items():
            at_start = self._exempt.get(name, 0.0)
            if math.isfinite(largest) or math.isnan(at_start) or largest == at_start:
                continue
            if not self._is_mask(self._watched[name]):
                return name
            self._masked.add(name)
        return None

    def _is_mask(self, weight: torch.Tensor) -> bool:
        """Return whether all that is not finite in it is minus infinity, which no optimizer has made."""
        highest = sharded.local(weight).max().item()
        return highest < math.inf and not self._updates.may_have_overflowed(weight.dtype)

    def last_sample_was_finite(self, turn: int) -> bool:
        """Return whether the last sample of the weights was finite, and start the next without waiting for it.

        A sample has a few weights, which change with `turn`, and the last layer, which a NaN reaches within a step.
        """
        if self._sample_arrived and not self._sample_arrived.query():
            return True
        was_finite = math.isfinite(self._sample_sum.item())
        names = [name for name in self._watched if name not in self._exempt and name not in self._masked]
        if not names:
            return True
        chosen = {names[(turn * _TENSORS_PER_SAMPLE + n) % len(names)] for n in range(_TENSORS_PER_SAMPLE)}
        last = next((name for name in reversed(names) if self._watched[name].requires_grad), names[-1])
        shards = [sharded.local(self._watched[name]) for name in {*chosen, last}]
        if not all(map(digests.size_of, shards)):  # FSDP2 has freed the whole copies that an evaluation left.
            self._watched = _floats(self._parameters())
            return was_finite
        heads = [shard.view(-1)[:SAMPLE_ELEMENTS] for shard in shards if shard.is_contiguous()]
        if not heads:
            return was_finite
        sums = [head.sum(dtype=torch.float32) for head in heads if head.device == heads[0].device]
        total = torch.stack(sums).sum()
        self._sample_sum = total.to("cpu", non_blocking=True)
        self._sample_arrived = devices.of(total.device).event()
        return was_finite and (not total.is_cpu or math.isfinite(self._sample_sum.item()))


class Updates:
    """Tracks how large the optimizers' updates have been, to tell an overflow to minus infinity from a mask.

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
                values = []
                for parameter in group["params"]:
                    state = optimizer.state.get(parameter, {})
                    values += [state[key] for key in state if key != "step"]
                self._note(values, group)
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


def _floats(parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the parameters of the usual floating-point types that hold data on this rank."""
    return {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.dtype in _WATCHED_DTYPES and digests.size_of(parameter)
    }


def _largest_magnitudes(parameters: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """Return the largest magnitude in each parameter, or NaN if it has one."""
    if not parameters:
        return {}
    shards = [sharded.local(parameter) for parameter in parameters.values()]
    largest = [torch.maximum(shard.max(), -shard.min()).float() for shard in shards]
    on_one_device = torch.stack([value.to(largest[0].device) for value in largest])
    return dict(zip(parameters, on_one_device.tolist(), strict=True))
