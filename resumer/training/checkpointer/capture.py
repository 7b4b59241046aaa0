"""All that a checkpoint holds of one rank, and how it is gathered at a boundary."""

from __future__ import annotations

import time

import torch

from resumer.checkpoint.interop.load import LAYOUT
from resumer.training.checkpointer import garbage
from resumer.training.checkpointer.saver import Capture
from resumer.training.coordination.group import Group
from resumer.training.position import LoopPosition
from resumer.training.reduction.logical_ranks import LogicalRanks
from resumer.training.reporter import Reporter
from resumer.training.state import randomness
from resumer.training.state.gradients import Gradients
from resumer.training.state.registry import Registry

# resumer's own state in a checkpoint. No tracked name starts with a dot.
LOOP, LOOPS, DATA, NEXT_BATCH = ".loop", ".loops", ".data", ".next_batch"
RANDOM, GRADIENTS, METRICS = ".random", ".gradients", ".metrics"


class TrainingState:
    """The tracked objects, and the state that resumer keeps without being asked."""

    def __init__(
        self,
        group: Group,
        reporter: Reporter,
        tracked: Registry,
        gradients: Gradients,
        logical: LogicalRanks | None,
    ) -> None:
        self.group, self.reporter = group, reporter
        self.tracked, self.gradients, self.logical = tracked, gradients, logical

    @garbage.paused()
    def capture(self, position: LoopPosition, data: object) -> Capture:
        began, tracked, rank = time.monotonic(), self.tracked, self.group.rank
        self.reporter.flush(wait=True)
        common = tracked.capture(tracked.common.values())
        common.forget_ties()
        for name, tree in zip((LOOP, LOOPS), position.to_trees(), strict=True):
            common.add(name, tree)
        common.add(LAYOUT, tracked.layout())
        common.add(GRADIENTS, self.gradients.get())
        own = self.logical.capture() if self.logical else {rank: tracked.capture(tracked.per_rank.values())}
        everyones = common if self.logical else own[rank]
        everyones.add(RANDOM, randomness.states(tracked.process_generators))
        everyones.add(DATA, data)
        if 0 in own:
            own[0].add(METRICS, self.reporter.metrics.get())
        self.reporter.progress.blocked_seconds += time.monotonic() - began
        return Capture(position.step, common, own)

    def give_own_stream(self, step: int) -> None:
        """Seed this rank apart from the others. With logical ranks, every process gets the same stream."""
        seed = randomness.derive(torch.initial_seed(), None if self.logical else self.group.rank, step)
        randomness.seed_each(self.tracked.process_generators, seed)
