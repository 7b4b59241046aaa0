"""All that a checkpoint holds of one rank, as a list of components."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from resumer.checkpoint.format.trees import State
from resumer.cpython import garbage
from resumer.device import cuda
from resumer.training.base.component import Capture, Component, SavedState
from resumer.training.base.position import POSITION, LoopPosition
from resumer.training.components.script_objects import ScriptObjects
from resumer.training.coordination.group import Group
from resumer.training.data.base import Source
from resumer.training.data.in_use import DataInUse
from resumer.training.data.logical_ranks import LogicalRanks
from resumer.training.data.progress import Data
from resumer.training.records.metrics import Metrics, Spikes
from resumer.training.records.reporter import Reporter
from resumer.training.state.changes import Changes
from resumer.training.state.gradients import Gradients
from resumer.training.state.parallelism import Parallelism
from resumer.training.state.process_random import ProcessRandom

METRICS = ".metrics"
SPIKES = ".spikes"


class TrainingState:
    """Captures and restores all of one rank's components. Only the training thread calls it."""

    def __init__(
        self,
        group: Group,
        reporter: Reporter,
        changes: Changes,
        in_use: DataInUse,
        gradients: Gradients,
        logical: LogicalRanks | None,
        started_with: Mapping[str, Any],
        time_limit: float | None,
    ) -> None:
        self.started_with = started_with
        self.group = group
        self.reporter = reporter
        self.changes = changes
        self.tracked = changes.tracked
        self.gradients = gradients
        self.logical = logical
        parallelism = Parallelism(group.rank, group.size, gradients.wrappers)
        self.random = ProcessRandom(self.tracked, group, reporter, parallelism, started_with)
        self.data = Data(group, reporter, self.random, logical, started_with, changes, in_use, time_limit)
        self.objects = ScriptObjects(changes, self.data, group, reporter, parallelism)
        self.components: list[Component] = [self.data, self.objects, gradients, self.random]
        """In the order of a restore. Replaying the data may change objects and draw random numbers."""
        if logical:
            self.components.append(logical)
        self.run_components: list[Component] = []
        """What belongs to the whole run. These follow the others, and do not go back to an earlier loop's end."""

    @garbage.paused()
    def capture(self, position: LoopPosition, source: Source | None, *, is_routine: bool = False) -> Capture:
        """Collect every component's state at this boundary. `source` is None at the end of a loop."""
        began = time.monotonic()
        cuda.wait_for_all_streams()
        self.reporter.flush(wait=True)
        ranks = self.logical.hosted if self.logical else [self.group.rank]
        own = {rank: State() for rank in ranks}
        capture = Capture(position.step, State(), own, bool(self.logical), source, is_routine)
        for component in self.components + self.run_components:
            component.collect(capture)
            capture.common.forget_ties()
        capture.common.add(POSITION, position.to_saved())
        capture.seconds = time.monotonic() - began
        self.reporter.progress.blocked_seconds += capture.seconds
        return capture

    def restore(self, saved: SavedState, *, is_earlier_loop: bool = False) -> None:
        """Give every component its saved state. Collective."""
        for component in self.components:
            component.restore(saved)
        if not is_earlier_loop:
            for component in self.run_components:
                component.restore(saved)


@dataclass
class LoggedValues:
    """The `Component` that keeps how far the run's logged values had got. Only rank 0 has any."""

    metrics: Metrics
    spikes: Spikes

    def collect(self, capture: Capture) -> None:
        if 0 in capture.own:
            capture.own[0].add(METRICS, self.metrics.get())
            capture.own[0].add(SPIKES, self.spikes.get())

    def restore(self, saved: SavedState) -> None:
        metrics = saved.get(METRICS) if saved.loader.group.rank == 0 else None
        if metrics:
            self.metrics.set(metrics)
            self.spikes.set(saved.get(SPIKES))
