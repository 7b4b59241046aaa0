"""Save the global random generators of a process, and give each rank its own stream when the loop begins."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import torch

from resumer.device import cuda
from resumer.training.base.component import Capture, SavedState
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, randomness
from resumer.training.state.parallelism import Parallelism
from resumer.training.state.registry import Registry

RANDOM = ".random"


class ProcessRandom:
    """The `Component` for the global random generators."""

    def __init__(
        self,
        tracked: Registry,
        group: Group,
        reporter: Reporter,
        parallelism: Parallelism,
        started_with: Mapping[str, Any],
    ) -> None:
        self.tracked = tracked
        self.reseed: bool = started_with["reseed"]
        self._seed = started_with["seed"]
        self._group = group
        self._reporter = reporter
        self._is_logical = bool(started_with["logical_ranks"])
        self._parallelism = parallelism if started_with["share_streams"] and self.reseed else None

    def stream(self) -> tuple[int, random.Random | None]:
        """Return the number that tells this rank's draws and data from another's, and any generator of data seeds.

        The stages of a pipeline draw different amounts of random numbers, and must get the same batches.
        """
        replica = self._parallelism.replica if self._parallelism else None
        if replica is None:
            return self._group.rank, None
        return replica, self.tracked.of_process.more.setdefault("data", random.Random(self._seed))

    def give_own_stream(self, step: int) -> None:
        """Seed this rank apart from the others. With logical ranks, every process gets the same stream."""
        if self.reseed:
            rank = None if self._is_logical else self.stream()[0]
            seed = randomness.derive(torch.initial_seed(), rank, step)
            randomness.seed_each(self.tracked.process_generators, seed)

    def collect(self, capture: Capture) -> None:
        capture.of_process.add(RANDOM, randomness.states(self.tracked.process_generators))

    def restore(self, saved: SavedState) -> None:
        step = saved.manifest.step
        self.stream()  # It may add a generator.
        is_new_rank = saved.loader.resized and self._group.rank != saved.loader.home
        if is_new_rank or not saved.has(RANDOM):
            self.give_own_stream(step)
            return
        for name in self.tracked.of_process.set(saved.get(RANDOM)):
            self._reporter.unrestored(
                f"the checkpoint of step {step} lacks the random generator of {name}, which the "
                "script uses. Set gpus_per_node in the job, and use run.device."
            )


# No checkpoint can hold the dropout state of cuDNN's RNNs.
# cuDNN seeds it from the GPU's generator whenever that is set. Under deterministic kernels resumer sets the generator
# before every iteration, so the state follows from what is saved. That costs time, so otherwise it only says so.

_FIX = "Leave deterministic kernels and reseed on, or put nn.Dropout between RNNs of one layer."


class RnnDropout(Observer):
    """Sets the GPU's generators before each iteration if a model has such an RNN, or says that it cannot."""

    def __init__(self, tracked: Registry, reporter: Reporter, *, reseed: bool) -> None:
        self._tracked = tracked
        self._reporter = reporter
        self._reseed = reseed
        self._generators: randomness.Generators = {}

    def loop_entered(self) -> None:
        models = self._tracked.targets(adapters.Model)
        names = [name for name, model in models.items() if any(map(cuda.has_hidden_dropout, model.modules()))]
        if names and self._reseed and torch.are_deterministic_algorithms_enabled():
            generators = self._tracked.process_generators
            self._generators = {
                name: generators[name] for name in generators if name not in randomness.GLOBAL
            }
        elif names and not self._reporter.live:
            self._reporter.inexact(f"cuDNN's dropout state for the RNN in {names[0]} started anew. {_FIX}")
        elif names:
            self._reporter.warn(f"cuDNN's dropout state for the RNN in {names[0]} cannot be saved. {_FIX}")

    def iteration_begins(self, position: LoopPosition, batch: object) -> None:
        randomness.set_states(self._generators, randomness.states(self._generators))
