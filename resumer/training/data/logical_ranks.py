"""Logical ranks: a process plays several in turn, each with its own random streams, buffers and state."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from resumer.checkpoint import plan
from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.encode import State
from resumer.errors import InputError, Refused
from resumer.patches.ddp import Wrappers
from resumer.training.base.component import Capture
from resumer.training.base.observer import Observers
from resumer.training.base.saved import SavedState
from resumer.training.coordination.group import Group
from resumer.training.data.logical import LogicalRankSource
from resumer.training.extensions import is_a
from resumer.training.records.reporter import Reporter
from resumer.training.reduction import tree_sum
from resumer.training.state import adapters, modules, randomness
from resumer.training.state.registry import Registry

LOGICAL = ".logical"


class Shares(tuple[Any, ...]):
    """One iteration's batches. Going through them to the end leaves the averaged gradients on the parameters."""

    _ranks: LogicalRanks

    def __iter__(self) -> Iterator[Any]:
        return self._ranks.play(self[:])

    @property
    def rank(self) -> int | None:
        """The logical rank whose share is under way."""
        return self._ranks.current


class LogicalRanks:
    """The logical ranks that this process hosts. Implements `Component`."""

    def __init__(
        self,
        count: int,
        group: Group,
        tracked: Registry,
        wrappers: Wrappers,
        reporter: Reporter,
        observers: Observers,
    ) -> None:
        self.count, self.group, self.tracked = count, group, tracked
        self.wrappers = wrappers
        self.reporter = reporter
        self._observers = observers
        self.hosted = plan.hosted(group.rank, group.size, count)
        self.current: int | None = None
        self._states: dict[int, dict[str, Any]] = {}
        self._exchanges: dict[tuple[int, ...], tree_sum.Exchange] = {}
        self._models: dict[str, nn.Module] = {}

    def source_for(self, loader: Any) -> LogicalRankSource:
        return LogicalRankSource(loader, self.count, self.hosted, self._shares)

    def check(self) -> None:
        """At the start of a pass."""
        self._survey()
        State().add(
            "what is tracked per rank", {name: each.get() for name, each in self.tracked.per_rank.items()}
        )
        for name, model in self._models.items():
            if any(isinstance(each, nn.SyncBatchNorm) for each in model.modules()):
                raise InputError(
                    f"{name} has SyncBatchNorm, which mixes ranks that may not run at once. Use BatchNorm."
                )
        if self.group.device.type != "cuda" and any(each.is_cuda for each in self._parameters):
            raise InputError(
                "logical ranks need to know each process's GPU. Set gpus_per_node, and use run.device."
            )
        optimizers = self.tracked.targets(adapters.Optimizer).values()
        if any(map(sharded.is_dtensor, self._parameters)) or any(
            is_a(o, "ZeroRedundancyOptimizer") for o in optimizers
        ):
            raise InputError(
                "sharded state cannot move between logical ranks. Remove logical_ranks, and use `resize: inexact`."
            )

    def _shares(self, batches: list[Any]) -> Shares:
        shares = Shares(batches)
        shares._ranks = self
        return shares

    def _survey(self) -> None:
        self._models, self._generators = self.tracked.targets(adapters.Model), self.tracked.process_generators
        self._parameters = list(self.tracked.parameters().values())
        self._buffers = {}
        for name, model in self._models.items():
            names = modules.Names(model)
            for path, module in model.named_modules():
                for key, _ in module.named_buffers(recurse=False):
                    self._buffers[f"{name}/{names.bare(f'{path}.{key}'.lstrip('.'))}"] = (module, key)

    # Outside the shares, buffers and per-rank objects are those of the first hosted rank.

    def _take(self) -> dict[str, Any]:
        return {
            "buffers": {name: getattr(module, key).clone() for name, (module, key) in self._buffers.items()},
            "objects": {name: copy.deepcopy(each.get()) for name, each in self.tracked.per_rank.items()},
        }

    def _give(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, (module, key) in self._buffers.items():
                if name in state["buffers"]:
                    getattr(module, key).copy_(state["buffers"][name])
        for name, each in self.tracked.per_rank.items():
            if name in state["objects"]:
                each.set(copy.deepcopy(state["objects"][name]))

    def _refresh(self) -> None:
        generators, live = self._generators, self._take()
        if not self._states:
            with randomness.preserved(generators):
                seed = torch.initial_seed()
                for rank in self.hosted:
                    randomness.seed_each(generators, randomness.derive(seed, rank))
                    self._states[rank] = {**live, "random": randomness.states(generators)}
        self._states[self.hosted[0]].update(live)

    def play(self, batches: Iterable[Any]) -> Iterator[Any]:
        parameters = [parameter for parameter in self._parameters if parameter.requires_grad]
        generators, wrappers = self._generators, list(self.wrappers)
        earlier, tree = _take_gradients(parameters), tree_sum.Tree(tree_sum.add_gradients)
        self._refresh()
        with randomness.preserved(generators):
            for rank, batch in zip(self.hosted, batches, strict=True):
                for ddp in wrappers:  # DDP neither reduces gradients nor broadcasts buffers.
                    ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
                if rank != self.hosted[0]:
                    self._give(self._states[rank])
                randomness.set_states(generators, self._states[rank]["random"])
                self.current = rank
                for observer in self._observers:
                    observer.share_begins(rank, batch)
                yield batch
                self._states[rank] = {**self._take(), "random": randomness.states(generators)}
                tree.push(rank, 1, _take_gradients(parameters))
        self.current = None
        self._give(self._states[self.hosted[0]])
        averaged = self._average(parameters, [value for _, _, value in tree.nodes])
        for parameter, gradient in zip(parameters, tree_sum.add_gradients(earlier, averaged), strict=True):
            parameter.grad = gradient

    def _average(
        self, parameters: list[nn.Parameter], partial_sums: list[tree_sum.Gradients]
    ) -> tree_sum.Gradients:
        groups: dict[object, list[int]] = {}
        for number, parameter in enumerate(parameters):
            groups.setdefault((parameter.dtype, parameter.device), []).append(number)
        averaged: tree_sum.Gradients = [None] * len(parameters)
        group, exchanges = self.group, {}
        # Which parameters got a gradient at all is agreed on the host, so no step waits for the device.
        present = [
            any(each[number] is not None for each in partial_sums) for number in range(len(parameters))
        ]
        wait = group.start_maximum(used := torch.tensor(present, dtype=torch.uint8, device="cpu"))
        for numbers in groups.values():
            members = [parameters[number] for number in numbers]
            key = tuple(map(id, members))
            exchanges[key] = self._exchanges.get(key) or tree_sum.Exchange(
                members, self.count, group.rank, group.size
            )
            results = exchanges[key].average([[each[number] for number in numbers] for each in partial_sums])
            for number, result in zip(numbers, results, strict=True):
                averaged[number] = result
        self._exchanges = exchanges
        wait()
        return [each if flag else None for each, flag in zip(averaged, used.tolist(), strict=True)]

    def require_played(self) -> None:
        if self.current is not None:
            raise InputError("the loop over the shares was left early, so their gradients were never summed.")

    def collect(self, capture: Capture) -> None:
        self._survey()
        self._refresh()
        for rank, state in capture.own.items():
            state.add(LOGICAL, self._states[rank])

    def restore(self, saved: SavedState) -> None:
        self._survey()
        if not saved.has(LOGICAL):
            return
        self._states = {rank: saved.loader.small(LOGICAL, rank) for rank in self.hosted}
        first = self._states[self.hosted[0]]
        then = sorted(first["objects"])
        now = sorted(self.tracked.per_rank)
        if then != now and "tracked" not in saved.allow_changes:
            raise Refused(f"the checkpoint holds {then} per rank, but the script tracks {now}.")
        self._give(first)

    def check_replicated(self, differing: Iterable[str]) -> None:
        if odd := [name for name in differing if name not in self._buffers and not name.startswith(".")]:
            self.reporter.warn(
                f"{odd[0]} differs between processes, so it will depend on their number. "
                "Use run.track_per_rank for it, and change it inside the shares."
            )


def _take_gradients(parameters: list[nn.Parameter]) -> tree_sum.Gradients:
    gradients = [parameter.grad for parameter in parameters]
    if any(gradient is not None and gradient.is_sparse for gradient in gradients):
        raise InputError("sparse gradients cannot be summed over logical ranks. Set sparse=False.")
    for parameter in parameters:
        parameter.grad = None
    return gradients
