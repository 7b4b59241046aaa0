"""Make the dropout state of cuDNN's RNNs repeat, since no checkpoint can hold it.

cuDNN seeds it from the GPU's generator whenever that is set. Under deterministic kernels resumer sets the generator
before every iteration, so the state follows from what is saved. That costs time, so otherwise it only says so.
"""

from __future__ import annotations

import torch

from resumer.device import cuda
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, randomness
from resumer.training.state.registry import Registry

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
