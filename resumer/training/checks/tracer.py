"""Record each stage of each iteration under `resumer verify`, and interrupt the rank as its plan says."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from resumer import device as devices
from resumer.checkpoint.format import sharded, tensors
from resumer.checkpoint.format.encode import GENERATORS
from resumer.exactness import trace
from resumer.exactness.trace import Timing, TracedStep, TracePlan, Value
from resumer.patches import optimizer_steps
from resumer.rundir import typed
from resumer.rundir.enums import Wanted
from resumer.rundir.records import Request
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.checks.kernels import Determinism
from resumer.training.coordination.vote import SaveRequest
from resumer.training.data.batches import fingerprint, leaves
from resumer.training.save.checkpointer import Checkpointer
from resumer.training.state import adapters, gradients, randomness

SAMPLES = 256


def if_wanted(
    checkpointer: Checkpointer, determinism: Determinism, patches: contextlib.ExitStack
) -> list[Observer]:
    plan = trace.plan_of_this_rank()
    if plan is None or plan.replay:
        return []
    tracer = Tracer(checkpointer, determinism, plan)
    # After the step: a closure has the backward pass in it.
    patches.callback(optimizer_steps.install(tracer.reduced))
    return [tracer]


def summary(leaf: object) -> Value:
    if not isinstance(leaf, torch.Tensor):
        number = [float(leaf)] if isinstance(leaf, (int, float)) and abs(leaf) < 1e300 else []
        return Value(xxhash.xxh3_64_hexdigest(repr(leaf).encode(errors="replace")), number, sum(number))
    tensor = sharded.local(leaf).detach()
    flat = tensor.to_dense().cpu().contiguous().view(-1)
    numbers = (flat.abs() if flat.is_complex() else flat).double()
    digest = f"{list(tensor.shape)} {tensors.fingerprint_all({'': flat})['']}"
    samples = numbers[:: max(1, (len(flat) + SAMPLES - 1) // SAMPLES)].tolist()
    return Value(xxhash.xxh3_64_hexdigest(digest.encode()), samples, float(numbers.sum()))


class Tracer(Observer):
    """Writes this rank's trace file, and carries out the plan's interruptions."""

    def __init__(self, checkpointer: Checkpointer, determinism: Determinism, plan: TracePlan) -> None:
        self._kernels = determinism.kernels
        self.checkpointer = checkpointer
        self.plan = plan
        self.state = checkpointer.state
        self.rank = self.state.group.rank
        self.run = checkpointer.saves.saver.workspace.run
        self.file = self.state.reporter.attempt.path / f"trace-{self.rank:05}.jsonl"
        self.traced: dict[int, dict[str, dict[str, Value]]] = {}
        self.hooks = contextlib.ExitStack()
        self.epoch_batches = plan.epoch_batches
        self.suspects: dict[str, Any] = {}
        self._seconds: list[float] | None = None
        """How long each step took that came after the traced ones. None while steps are traced."""
        self._began = 0.0

    def note(self, stage: str, name: str, value: Any) -> None:
        """Add a value to this iteration's trace.

        With logical ranks, what lies outside the shares is the same everywhere, and process 0 records it.
        """
        if self._seconds is not None:
            return
        logical = self.state.logical
        rank = self.rank if not logical or logical.current is None else logical.current
        if not logical or logical.current is not None or self.rank == 0:
            values = self.traced.setdefault(rank, {}).setdefault(stage, {})
            values.update((path, summary(leaf)) for path, leaf in leaves(value, name))

    def loop_entered(self) -> None:
        self.suspects = self.state.changes.of_class(GENERATORS)

    def cuts(self, position: LoopPosition) -> bool:
        if position.step < self.plan.steps:
            return position.epoch is not None and (position.iteration or 0) >= self.plan.epoch_batches
        count = self.plan.timed_steps
        seconds = self._seconds or []
        self._seconds = seconds
        if self._kernels and len(seconds) < 2 * count:
            self._kernels.switch(on=len(seconds) < count)
            return False
        if seconds and self.rank == 0:
            typed.write(
                self.file.with_name("timing.json"), Timing(min(seconds[:count]), min(seconds[count:]))
            )
        self.checkpointer.saves.settle()
        raise SystemExit(0)

    def iteration_begins(self, position: LoopPosition, batch: Any) -> None:
        self.traced = {}
        self.hooks.close()
        self._began = time.perf_counter()
        if self._seconds is not None:
            return
        parameters = self.state.tracked.parameters()
        self.hooks.enter_context(
            gradients.recording(parameters, lambda name, grad: self.note("local gradient", name, grad))
        )
        if not self.state.logical:
            self.share_begins(self.rank, batch)

    def share_begins(self, rank: int, batch: Any) -> None:
        self.note("batch", "batch", batch)
        tracked = self.state.tracked
        for stage, generators in (
            ("random generator", {**tracked.process_generators, **tracked.generators()}),
            (trace.SUSPECTS, self.suspects),
        ):
            for name, state in randomness.states(generators).items():
                self.note(stage, name, str(fingerprint(state)))

    def reduced(self, optimizer: torch.optim.Optimizer) -> None:
        stepping = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self.state.tracked.parameters().items():
            if id(parameter) in stepping:
                self.note("reduced gradient", name, parameter.grad)

    def logged(self, values: Mapping[str, Any]) -> None:
        # Plain numbers are left out: they are often timings.
        logged = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
        self.note("logged value", "", logged)

    def iteration_ended(self, position: LoopPosition) -> None:
        step = position.step
        if self._seconds is not None:
            devices.of(self.state.group.device).synchronize()
            self._seconds.append(time.perf_counter() - self._began)
            return
        for name, adapter in self.state.tracked.all.items():
            # An adapter's own book-keeping has timers in it, and generators have a stage of their own.
            if not name.startswith("_") and not isinstance(adapter, adapters.Generator):
                kinds = {adapters.Model: "weights", adapters.Optimizer: "optimizer state"}
                self.note(kinds.get(type(adapter), "tracked state"), name, adapter.get())
        with self.file.open("a") as file:
            for rank, stages in self.traced.items():
                file.write(json.dumps(TracedStep(step, rank, stages), default=vars) + "\n")
        self.traced = {}
        self._interrupt(step)

    def _interrupt(self, step: int) -> None:
        plan = self.plan
        if step == plan.pause_at and self._first_time("pause"):
            submission = self.run.submission()
            if submission and self.rank == 0:
                self.run.ask(Request(submission.series, Wanted.PAUSE))
            self._stop()
        if step == plan.stop_at and self._first_time("stop"):
            self._stop()
        if step == plan.save_at:
            self.checkpointer.asked |= SaveRequest.SAVE | SaveRequest.NOW | SaveRequest.WAIT
        if step == plan.kill_at and self.rank == self.state.group.size - 1 and self._first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    def pass_ended(self) -> None:
        if self.plan.stop_after_epoch and self._first_time("epoch"):
            self._stop()

    def _stop(self) -> None:
        self.checkpointer.asked |= SaveRequest.NOW
        signal.raise_signal(signal.SIGUSR2)

    def _first_time(self, what: str) -> bool:
        mark = self.run.path / f"probe-{what}-{self.rank}"
        first = not mark.exists()
        mark.touch()
        return first
