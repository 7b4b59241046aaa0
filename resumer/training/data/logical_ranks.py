"""Logical ranks: a process plays several in turn, each with its own batches, random streams, buffers and state."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DistributedSampler

from resumer.checkpoint.format import rankfile, sharded
from resumer.checkpoint.format.trees import State
from resumer.errors import InputError, Refused
from resumer.patches.ddp import Wrappers
from resumer.training import tree_sum
from resumer.training.base.component import Capture, SavedState
from resumer.training.base.observer import Observers
from resumer.training.coordination.group import Group
from resumer.training.data.base import END, samplers_of
from resumer.training.data.indexed import Indexed, is_distributed, is_indexed
from resumer.training.extensions import is_a
from resumer.training.records.reporter import Reporter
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
        """Return the logical rank whose share is under way."""
        return self._ranks.current


class LogicalRanks:
    """The logical ranks that this process hosts. Implements `Component`.

    Outside the shares, the live buffers and per-rank objects are those of the first hosted rank.
    """

    def __init__(
        self,
        count: int,
        group: Group,
        tracked: Registry,
        wrappers: Wrappers,
        reporter: Reporter,
        observers: Observers,
    ) -> None:
        self.count = count
        self.group = group
        self.tracked = tracked
        self.wrappers = wrappers
        self.reporter = reporter
        self._observers = observers
        self.hosted = rankfile.hosted(group.rank, group.size, count)
        self.current: int | None = None
        self._states: dict[int, dict[str, Any]] = {}
        self._exchanges: dict[tuple[int, ...], tree_sum.Exchange] = {}
        self._models: dict[str, nn.Module] = {}

    def source_for(self, loader: Any) -> LogicalRankSource:
        return LogicalRankSource(loader, self.count, self.hosted, self._shares)

    def _shares(self, batches: list[Any]) -> Shares:
        shares = Shares(batches)
        shares._ranks = self
        return shares

    def check(self) -> None:
        """Refuse what cannot work with logical ranks. Call this at the start of a pass."""
        self._survey()
        per_rank = {name: adapter.get() for name, adapter in self.tracked.per_rank.items()}
        State().add("what is tracked per rank", per_rank)  # It refuses what cannot be stored.
        for name, model in self._models.items():
            if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
                raise InputError(
                    f"{name} has SyncBatchNorm, which mixes ranks that may not run at once. Use BatchNorm."
                )
        if self.group.device.type != "cuda" and any(parameter.is_cuda for parameter in self._parameters):
            raise InputError(
                "logical ranks need to know each process's GPU. Set gpus_per_node, and use run.device."
            )
        optimizers = self.tracked.targets(adapters.Optimizer).values()
        has_zero = any(is_a(optimizer, "ZeroRedundancyOptimizer") for optimizer in optimizers)
        if has_zero or any(map(sharded.is_dtensor, self._parameters)):
            raise InputError(
                "sharded state cannot move between logical ranks. Remove logical_ranks, and use `resize: inexact`."
            )

    def _survey(self) -> None:
        """List the tracked models, generators, parameters and buffers as they are now."""
        self._models = self.tracked.targets(adapters.Model)
        self._generators = self.tracked.process_generators
        self._parameters = list(self.tracked.parameters().values())
        self._buffers = {}
        for name, model in self._models.items():
            names = modules.Names(model)
            for path, module in model.named_modules():
                for key, _ in module.named_buffers(recurse=False):
                    self._buffers[f"{name}/{names.bare(f'{path}.{key}'.lstrip('.'))}"] = (module, key)

    def _copy_live(self) -> dict[str, Any]:
        """Return a copy of the live buffers and per-rank objects."""
        per_rank = self.tracked.per_rank
        return {
            "buffers": {name: getattr(module, key).clone() for name, (module, key) in self._buffers.items()},
            "objects": {name: copy.deepcopy(adapter.get()) for name, adapter in per_rank.items()},
        }

    def _make_live(self, state: dict[str, Any]) -> None:
        """Put one logical rank's state into the live buffers and per-rank objects."""
        with torch.no_grad():
            for name, (module, key) in self._buffers.items():
                if name in state["buffers"]:
                    getattr(module, key).copy_(state["buffers"][name])
        for name, adapter in self.tracked.per_rank.items():
            if name in state["objects"]:
                adapter.set(copy.deepcopy(state["objects"][name]))

    def _refresh_states(self) -> None:
        """Take the live state as the first hosted rank's. The first time, every rank gets it, and a seed."""
        live = self._copy_live()
        if not self._states:
            with randomness.preserved(self._generators):
                seed = torch.initial_seed()
                for rank in self.hosted:
                    randomness.seed_each(self._generators, randomness.derive(seed, rank))
                    self._states[rank] = {**live, "random": randomness.states(self._generators)}
        self._states[self.hosted[0]].update(live)

    def play(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield each hosted rank's batch under that rank's state, and then average the gradients. Collective."""
        parameters = [parameter for parameter in self._parameters if parameter.requires_grad]
        generators = self._generators
        wrappers = list(self.wrappers)
        accumulated = _take_gradients(parameters)
        tree = tree_sum.Tree(tree_sum.add_gradients)
        self._refresh_states()
        with randomness.preserved(generators):
            for rank, batch in zip(self.hosted, batches, strict=True):
                for ddp in wrappers:  # DDP neither reduces gradients nor broadcasts buffers.
                    ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
                if rank != self.hosted[0]:
                    self._make_live(self._states[rank])
                randomness.set_states(generators, self._states[rank]["random"])
                self.current = rank
                for observer in self._observers:
                    observer.share_begins(rank, batch)
                yield batch
                self._states[rank] = {**self._copy_live(), "random": randomness.states(generators)}
                tree.push(rank, 1, _take_gradients(parameters))
        self.current = None
        self._make_live(self._states[self.hosted[0]])
        averaged = self._average(parameters, [value for _, _, value in tree.nodes])
        for parameter, total in zip(parameters, tree_sum.add_gradients(accumulated, averaged), strict=True):
            parameter.grad = total

    def _average(
        self, parameters: list[nn.Parameter], partial_sums: list[tree_sum.Gradients]
    ) -> tree_sum.Gradients:
        """Return each parameter's mean gradient over all logical ranks, or None if it got none. Collective."""
        by_kind: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        has_gradient = []
        for number, parameter in enumerate(parameters):
            by_kind.setdefault((parameter.dtype, parameter.device), []).append(number)
            has_gradient.append(any(gradients[number] is not None for gradients in partial_sums))
        # Which parameters got a gradient at all is agreed on the host, so no step waits for the device.
        used = torch.tensor(has_gradient, dtype=torch.uint8, device="cpu")
        wait = self.group.start_maximum(used)
        means: dict[int, torch.Tensor | None] = {}
        exchanges = {}
        for numbers in by_kind.values():
            members = _select(parameters, numbers)
            key = tuple(map(id, members))
            exchanges[key] = self._exchanges.get(key) or tree_sum.Exchange(
                members, self.count, self.group.rank, self.group.size
            )
            results = exchanges[key].average([_select(gradients, numbers) for gradients in partial_sums])
            means.update(zip(numbers, results, strict=True))
        self._exchanges = exchanges
        wait()
        return [means[number] if is_used else None for number, is_used in enumerate(used.tolist())]

    def require_played(self) -> None:
        if self.current is not None:
            raise InputError("the loop over the shares was left early, so their gradients were never summed.")

    def collect(self, capture: Capture) -> None:
        self._survey()
        self._refresh_states()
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
        self._make_live(first)

    def check_replicated(self, differing: Iterable[str]) -> None:
        """Warn if any of the state that differs between processes is the script's, and no buffer."""
        unexpected = [name for name in differing if name not in self._buffers and not name.startswith(".")]
        if unexpected:
            self.reporter.warn(
                f"{unexpected[0]} differs between processes, so it will depend on their number. "
                "Use run.track_per_rank for it, and change it inside the shares."
            )


class LogicalRankSource(Indexed):
    """A pass over map-style data in which each item holds one batch for each logical rank that this process hosts.

    A logical rank gets the same batches whichever process hosts it.
    """

    can_hold_loops = False

    def __init__(self, loader: Any, count: int, hosted: range, wrap: Callable[[list[Any]], Shares]) -> None:
        if not is_indexed(loader):
            raise InputError(
                "elastic=True needs a DataLoader over a map-style dataset, so that it can deal the samples."
            )
        super().__init__(loader)
        self.count = count
        self.hosted = hosted
        self.wrap = wrap
        if is_distributed(self.sampler):
            self.length = len(self._sampler_of(0))
            return
        for sampler in samplers_of(loader):
            if hasattr(sampler, "num_replicas"):
                raise InputError(
                    f"{type(sampler).__name__} splits the data by process, which would change with their number.\n"
                    "With elastic=True use a plain DistributedSampler, or a sampler of all the data."
                )
        if self.length is not None:
            self.length = self.length // count if loader.drop_last else -(-self.length // count)

    def _same_ranks(self, saved: Mapping[str, Any]) -> bool:
        return True

    def _redeal(self, index: int, saved: Mapping[str, Any] | None, same_sizes: bool) -> None:
        return None

    def _sampler_of(self, rank: int) -> BatchSampler:
        """Return the sampler that the script would have on this logical rank, were that a process."""
        given = self.sampler.sampler
        of_rank: DistributedSampler[int] = DistributedSampler(
            given.dataset, self.count, rank, given.shuffle, given.seed, given.drop_last
        )
        of_rank.set_epoch(given.epoch)
        return BatchSampler(of_rank, self.sampler.batch_size, self.sampler.drop_last)

    def _rounds(self) -> Iterator[Any]:
        """Yield, for each iteration, the indices of the hosted ranks. A short last round is filled from the first."""
        if is_distributed(self.sampler):
            yield from zip(*map(self._sampler_of, self.hosted), strict=True)
            return
        batches = iter(self.sampler)
        dealt = first_round = list(itertools.islice(batches, self.count))
        while dealt:
            if len(dealt) < self.count and self.loader.drop_last:
                return
            dealt = dealt + list(itertools.islice(itertools.cycle(first_round), self.count - len(dealt)))
            yield dealt[self.hosted.start : self.hosted.stop]
            dealt = list(itertools.islice(batches, self.count))

    def plan(self, index: int) -> Iterator[tuple[int, Any]]:
        # Not a generator itself: `sample` has to skip at once.
        return self._with_seeds(self.sample(self._rounds(), index), index)

    def _with_seeds(self, rounds: Iterator[Any], index: int) -> Iterator[tuple[int, Any]]:
        for number, dealt in enumerate(rounds, index):
            for rank, indices in zip(self.hosted, dealt, strict=True):
                yield randomness.derive(self.pass_start.seed, rank, number), indices

    def position(self) -> dict[str, Any]:
        return {**super().position(), "world_size": self.count}

    def fetch(self) -> Any:
        batches = [Indexed.fetch(self) for _ in self.hosted]
        return END if batches[0] is END else self.wrap(batches)


def _select(items: list[Any], numbers: list[int]) -> list[Any]:
    return [items[number] for number in numbers]


def _take_gradients(parameters: list[nn.Parameter]) -> tree_sum.Gradients:
    """Return the parameters' gradients, and leave them with none."""
    gradients = [parameter.grad for parameter in parameters]
    if any(gradient is not None and gradient.is_sparse for gradient in gradients):
        raise InputError("sparse gradients cannot be summed over logical ranks. Set sparse=False.")
    for parameter in parameters:
        parameter.grad = None
    return gradients
