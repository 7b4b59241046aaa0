"""Record what each rank computes on and the bits that it gives, since a requeued job lands on other nodes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from resumer import device as devices
from resumer.checkpoint.format.manifest import Manifest
from resumer.device import cuda
from resumer.snapshot.outside import Switches
from resumer.training import extensions
from resumer.training.base.component import Capture
from resumer.training.base.observer import Observer
from resumer.training.components.training_state import TrainingState
from resumer.training.coordination.group import Group
from resumer.training.legacy import unrecorded
from resumer.training.reduction import OrderedReduction

Platform = Mapping[str, Sequence[tuple[str, int]]]

_SUM = "all-reduce"
_PRODUCT = "matrix product"
_OF_CUDA = ("cuda.", "cudnn.")
_SAME_NODES = "Keep the run on nodes of one kind, with slurm.constraint, and with the same software."
_ORDERED = (
    "Start runs with `reduction: ordered`, whose sums do not depend on the nodes. This run keeps the reduction "
    "that it began with."
)


class PlatformCheck(Observer):
    """Compares the platform with the checkpoint's at the first loop, when the script has set its precision switches."""

    def __init__(
        self, state: TrainingState, ordered: OrderedReduction, resumed_from: Manifest | None
    ) -> None:
        self._state = state
        self._ordered = ordered
        self._resumed_from = resumed_from
        self._now: Platform | None = None

    def loop_entered(self) -> None:
        state = self._state
        lost = extensions.lost_state.ask(None) if self._resumed_from else None
        if lost:
            state.reporter.unrestored(lost)
        if self._now is not None:
            return
        is_ordered = bool(state.logical) or self._ordered.is_in_charge(state.tracked)
        self._now = measure(state.group, with_all_reduce=not is_ordered)
        then = self._resumed_from
        if then:
            for text in differences(unrecorded.platform(then), self._now):
                state.reporter.inexact(f"at step {then.step}, {text}")

    def saving(self, capture: Capture) -> None:
        capture.notes["platform"] = self._now


def measure(group: Group, *, with_all_reduce: bool) -> dict[str, list[tuple[str, int]]]:
    """Return each fact's values by rank, with how many ranks in a row have each. Only rank 0 gets any.

    It is collective, and draws nothing.
    """
    used = sorted(cuda.in_use())
    device = torch.device("cuda", used[0]) if used and group.device.index not in used else group.device
    facts = devices.of(device).describe()
    if device.type == "cuda":
        switches = Switches().variables().items()
        facts |= {f"switch {name}": str(value) for name, value in switches if name.startswith(_OF_CUDA)}
    # NCCL picks its algorithm by size, so on a GPU the sum has the size of DDP's buckets.
    count = 25 * 1024**2 // 4 if device.type == "cuda" else 16 * 1024
    side = 1024 if device.type == "cuda" else 128
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        matrix = _numbers(side * side, 0).view(side, side).to(device)
        facts[_PRODUCT] = _checksum(matrix @ matrix)
        reachable = dist.is_initialized() and device.type in dist.get_backend_config()
        skips_sum = not (with_all_reduce and reachable and group.size > 2)
        if group.maximum([skips_sum])[0]:
            facts.pop("NCCL", None)
        else:
            total = _numbers(count, group.rank).to(device)
            dist.all_reduce(total)
            facts[_SUM] = _checksum(total)
    return group.ask_first(facts, lambda by_rank: [_in_runs(by_rank)] + [{}] * (group.size - 1)) or {}


def _in_runs(by_rank: Sequence[Any]) -> dict[str, list[tuple[str, int]]]:
    platform = {}
    for key in by_rank[0]:
        runs = itertools.groupby(rank_facts.get(key, "") for rank_facts in by_rank)
        platform[key] = [(value, len(list(run))) for value, run in runs]
    return platform


def differences(then: Platform, now: Platform) -> list[str]:
    """Return a sentence for each difference, with its remedy. After a resize, only the kinds of value count."""
    sentences = []
    for key in now:
        if key not in then:
            continue
        old = _by_rank(then[key])
        new = _by_rank(now[key])
        if old == new or (len(old) != len(new) and (key == _SUM or set(old) == set(new))):
            continue
        rank = next((rank for rank in range(min(len(old), len(new))) if old[rank] != new[rank]), None)
        shown = -1 if rank is None else rank
        if key in (_SUM, _PRODUCT):
            what = f"a fixed {key} gave other bits on rank {rank or 0}."
        else:
            what = f"the {key} of rank {rank or 0} changed from {old[shown]} to {new[shown]}."
        sentences.append(f"{what} {_ORDERED if key in (_SUM, 'NCCL') else _SAME_NODES}")
    return sentences


def _by_rank(runs: Sequence[tuple[str, int]]) -> list[str]:
    return [value for value, count in runs for _ in range(count)]


def _numbers(count: int, seed: int) -> torch.Tensor:
    """Return numbers that are the same on every machine, with all their digits in use so that their sums round."""
    words = torch.arange(seed * count, (seed + 1) * count, device="cpu") * 0x2545F4914F6CDD1D
    return ((words ^ words >> 29) * 0x2545F4914F6CDD1D >> 33).to(torch.float32) / 2**30


def _checksum(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.cpu().numpy().data)
