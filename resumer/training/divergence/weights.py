"""Whether the weights are still finite."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch

from resumer import device as devices
from resumer.checkpoint.format import sharded
from resumer.device.base import Event
from resumer.snapshot import digests
from resumer.training.divergence.updates import Updates

SAMPLE_ELEMENTS = 32 * 1024
_TENSORS_PER_SAMPLE = 4


class Weights:
    """For one rank. Made when a loop is entered: a tensor that has infinities then may keep them.

    Later on the script may still set a weight to minus infinity, as a mask.
    """

    def __init__(self, parameters: Callable[[], Mapping[str, torch.Tensor]], updates: Updates) -> None:
        self._parameters = parameters
        self._updates = updates
        self._masked: set[str] = set()
        self._watched = _floats(parameters())
        largest = zip(self._watched, _largest(list(self._watched.values())), strict=True)
        self._exempt = {name: value for name, value in largest if not math.isfinite(value)}
        self._sample: tuple[torch.Tensor, Event | None] = torch.zeros((), device="cpu"), None

    def first_not_finite(self) -> str | None:
        """It reads all of them, and waits for the device."""
        self._watched = _floats(self._parameters())
        for name, value in zip(self._watched, _largest(list(self._watched.values())), strict=True):
            was = self._exempt.get(name, 0.0)
            if math.isfinite(value) or math.isnan(was) or value == was:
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
        """It starts the next sample, and does not wait for that. A NaN reaches the last layer within a step."""
        if (event := self._sample[1]) and not event.query():
            return True
        was_finite = self._sample_is_finite()
        names = [name for name in self._watched if name not in self._exempt and name not in self._masked]
        if not names:
            return True
        chosen = {names[(turn * _TENSORS_PER_SAMPLE + n) % len(names)] for n in range(_TENSORS_PER_SAMPLE)}
        last = next((name for name in reversed(names) if self._watched[name].requires_grad), names[-1])
        parts = [sharded.local(self._watched[name]) for name in {*chosen, last}]
        if not all(map(digests.size_of, parts)):  # FSDP2 has freed the whole copies that an evaluation left.
            self._watched = _floats(self._parameters())
            return was_finite
        parts = [each.view(-1)[:SAMPLE_ELEMENTS] for each in parts if each.is_contiguous()]
        if not (parts := [each for each in parts if each.device == parts[0].device]):
            return was_finite
        total = torch.stack([each.sum(dtype=torch.float32) for each in parts]).sum()
        self._sample = total.to("cpu", non_blocking=True), devices.of(total.device).event()
        return was_finite and (not total.is_cpu or self._sample_is_finite())

    def _sample_is_finite(self) -> bool:
        return math.isfinite(self._sample[0].item())


def _floats(parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    usual = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    return {name: each for name, each in parameters.items() if each.dtype in usual and digests.size_of(each)}


def _largest(parameters: list[torch.Tensor]) -> list[float]:
    """The largest magnitude in each. NaN if it has one."""
    shards = [sharded.local(each) for each in parameters]
    found = [torch.maximum(each.max(), -each.min()).float() for each in shards]
    return torch.stack([each.to(found[0].device) for each in found]).tolist() if found else []
