"""All that a checkpoint holds of one rank, and how it is gathered at a boundary."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from resumer.checkpoint.format.encode import State
from resumer.checkpoint.interop.load import LAYOUT
from resumer.errors import InputError
from resumer.patches.worker_seeds import Draws
from resumer.rundir.findings import Found
from resumer.training.checkpointer import garbage
from resumer.training.checkpointer.best import Best
from resumer.training.checkpointer.saver import Capture
from resumer.training.coordination.group import Group
from resumer.training.data import base, stages
from resumer.training.data.base import Context, Source, Workers
from resumer.training.data.choose import source_for
from resumer.training.data.stream import Streams
from resumer.training.divergence.spikes import Spikes
from resumer.training.position import LoopPosition
from resumer.training.reduction.logical_ranks import LogicalRanks
from resumer.training.reduction.ordered import Ordered
from resumer.training.reporter import Reporter
from resumer.training.state import randomness
from resumer.training.state.changes.component import Changes
from resumer.training.state.gradients import Gradients
from resumer.training.state.hyperparameters import Hyperparameters
from resumer.training.state.rnn_dropout import RnnDropout

# resumer's own state in a checkpoint. No tracked name starts with a dot.
LOOP, LOOPS, DATA, NEXT_BATCH = ".loop", ".loops", ".data", ".next_batch"
RANDOM, GRADIENTS, METRICS = ".random", ".gradients", ".metrics"
STREAMS, WORKERS, BUILT = ".streams", ".workers", ".built"

IGNORED, SPIKES = ".ignored", ".spikes"
MAX_COPIED_BYTES = 128 * 1024**2


class TrainingState:
    """The tracked objects, and the state that resumer keeps without being asked."""

    def __init__(
        self,
        group: Group,
        reporter: Reporter,
        gradients: Gradients,
        logical: LogicalRanks | None,
        ordered: Ordered,
        best: Best,
        changes: Changes,
        spikes: Spikes,
        *,
        reseed: bool,
        keep_streaming: bool,
        lend_devices: bool,
    ) -> None:
        self._lend_devices = lend_devices
        self.group, self.reporter, self.reseed = group, reporter, reseed
        self.ordered, self.best, self.hyperparameters = ordered, best, Hyperparameters(gradients.tracked)
        self.tracked, self.gradients, self.logical = gradients.tracked, gradients, logical
        self.changes = changes
        self.spikes = spikes
        self.streams = Streams(self.source_for, self.context)
        self.source: Source | None = None
        """Of the pass that is under way."""
        changes.stages = self._stages
        self.workers, self.worker_draws = Workers(keep_streaming), Draws(always=reseed)
        self.rnn_dropout = RnnDropout(self.tracked, reporter, reseed=reseed)

    def source_for(self, loader: Any) -> Source:
        return self.logical.source_for(loader) if self.logical else source_for(loader, reseed=self.reseed)

    def context(self, epoch: int, number: int, workers: Workers) -> Context:
        generators = self.tracked.process_generators if self._lend_devices else {}
        of_devices = {name: each for name, each in generators.items() if name not in randomness.GLOBAL}
        group = self.group
        return Context(
            group.rank,
            group.size,
            epoch,
            number,
            self.tracked.generators(),
            self.reporter,
            workers,
            of_devices,
        )

    def _stages(self) -> list[tuple[Any, bool]]:
        found = []
        for source in (self.source, *(stream.source for stream in self.streams.living())):
            if source and (loader := source.loader) is not None:
                inside = [
                    getattr(loader, "dataset", None),
                    *base.samplers_of(loader),
                    *stages.find(loader).values(),
                ]
                found += [
                    (loader, source.saves_itself),
                    *((each, False) for each in inside if each is not None),
                ]
        return found

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """The walk meets arbitrary objects, which other threads may be changing. It must never end the run."""
        try:
            with garbage.paused():
                yield
        except InputError:
            raise
        except Exception as error:
            text = f"the script's variables could not be looked at ({type(error).__name__}: {error})."
            self.reporter.found(Found.UNCHECKED, text, "variables")

    def capture_objects(self, *, at_end: bool, hash_all: bool) -> State:
        """The named objects and all changes."""
        with self.looking():
            state = State()
            for each in self.changes.capture(state, at_end=at_end, hash_all=hash_all):
                self.reporter.found(each.kind, each.text, each.name)
            return state
        return self.tracked.capture(self.changes.named().values())

    @garbage.paused()
    def capture(self, position: LoopPosition, source: Source | None, *, hash_all: bool = True) -> Capture:
        """`source` is None at the end of a loop. Otherwise its next batch is fetched before this is saved."""
        began, tracked, rank = time.monotonic(), self.tracked, self.group.rank
        self.reporter.flush(wait=True)
        common = self.capture_objects(at_end=source is None, hash_all=hash_all)
        own = self.logical.capture() if self.logical else {rank: State()}
        if source and source.loader is not None:
            _copy_what_a_fetch_may_change([common, *own.values()])
        common.forget_ties()
        for name, tree in zip((LOOP, LOOPS), position.to_trees(), strict=True):
            common.add(name, tree)
        common.add(LAYOUT, tracked.layout())
        common.add(GRADIENTS, self.gradients.get())
        common.add(BUILT, self.hyperparameters.get())
        common.add(IGNORED, self.hyperparameters.ignored())
        common.add(WORKERS, {"history": sorted(self.workers.with_history), "drawn": self.worker_draws.get()})
        everyones = common if self.logical else own[rank]
        everyones.add(RANDOM, randomness.states(tracked.process_generators))
        everyones.add(DATA, source and {"signature": source.signature, **source.position()})
        everyones.add(STREAMS, [stream.position() for stream in self.streams.living()])
        if 0 in own:
            own[0].add(METRICS, self.reporter.metrics.get())
            own[0].add(SPIKES, self.spikes.get())
        self.reporter.progress.blocked_seconds += time.monotonic() - began
        return Capture(
            position.step,
            common,
            own,
            has_stepped=self.gradients.stepped,
            changed_late=bool if hash_all else self.changes.changed_late(),
        )

    def give_own_stream(self, step: int) -> None:
        """Seed this rank apart from the others. With logical ranks, every process gets the same stream."""
        if self.reseed:
            seed = randomness.derive(torch.initial_seed(), None if self.logical else self.group.rank, step)
            randomness.seed_each(self.tracked.process_generators, seed)


def _copy_what_a_fetch_may_change(states: list[State]) -> None:
    """A dataset may count its samples in a tensor."""
    room = MAX_COPIED_BYTES
    for state in states:
        for name, tensor in state.tensors.items():
            if name not in state.optimizer_owned and tensor.nbytes <= room:
                state.tensors[name], room = tensor.clone(), room - tensor.nbytes
