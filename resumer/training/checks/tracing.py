"""Record what happens inside the steps of a trial run, so that a command can find the first value that differs.

`Tracer` serves `resumer verify`: it sums up each stage of each step, and interrupts the rank. `Replayer` serves
`resumer debug` and `resumer diff`: it opens the debugger, or lists each module's inputs and outputs in their order.
"""

from __future__ import annotations

import contextlib
import functools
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
from resumer.checkpoint.format.trees import GENERATORS
from resumer.exactness import trace
from resumer.exactness.trace import Event, Replay, Timing, TracedStep, TracePlan, Value
from resumer.log import log
from resumer.patches import debugger
from resumer.rundir import files
from resumer.rundir.enums import Wanted
from resumer.rundir.records import Request
from resumer.snapshot.digests import size_of
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.checks.kernels import Determinism
from resumer.training.components.training_state import TrainingState
from resumer.training.coordination.vote import SaveRequest
from resumer.training.data.batches import fingerprint, leaves
from resumer.training.save.checkpointer import Checkpointer
from resumer.training.state import adapters, gradients, randomness
from resumer.training.state.registry import Registry

PROGRESS_SECONDS = 5.0
SAMPLES = 256


def _random_digests(generators: randomness.Generators) -> dict[str, str]:
    return {name: str(fingerprint(state)) for name, state in randomness.states(generators).items()}


def _known_generators(tracked: Registry) -> randomness.Generators:
    return {**tracked.process_generators, **tracked.generators()}


def _summary(leaf: object) -> Value:
    """Return a value's digest, with a sample and the sum of its numbers."""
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
            values.update((path, _summary(leaf)) for path, leaf in leaves(value, name))

    def loop_entered(self) -> None:
        self.suspects = self.state.changes.of_class(GENERATORS)

    def cuts(self, position: LoopPosition) -> bool:
        """Keep the epochs short. After the traced steps, time some more, and then end the process."""
        if position.step < self.plan.steps:
            return position.epoch is not None and (position.iteration or 0) >= self.plan.epoch_batches
        count = self.plan.timed_steps
        seconds = self._seconds or []
        self._seconds = seconds
        if self._kernels and len(seconds) < 2 * count:
            self._kernels.switch(on=len(seconds) < count)
            return False
        if seconds and self.rank == 0:
            files.write_record(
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
        self.note("random generator", "", _random_digests(_known_generators(self.state.tracked)))
        self.note(trace.SUSPECTS, "", _random_digests(self.suspects))

    def any_optimizer_stepped(self, optimizer: Any) -> None:
        """Note the gradients. Before the step they may not be there yet: a closure has the backward pass in it."""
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
        """Pause, stop, save or die, if the plan says so for this step."""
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
        """Return True only once in all attempts of the run."""
        mark = self.run.path / f"probe-{what}-{self.rank}"
        first = not mark.exists()
        mark.touch()
        return first


class Replayer(Observer):
    """Opens the debugger at a step of a replay, or records all that happens in some of its steps."""

    def __init__(self, state: TrainingState, plan: Replay) -> None:
        self._state = state
        self._plan = plan
        self._events: list[Event] | None = None
        """What has happened in this step so far, if the step is traced."""
        self._hooks = contextlib.ExitStack()
        self._told_at = time.monotonic()
        self._random_at_start: dict[str, str] = {}

    def iteration_begins(self, position: LoopPosition, batch: Any) -> None:
        plan = self._plan
        step = position.step + 1
        if step == plan.step and self._state.group.rank == plan.debug_rank:
            debugger.enter_at_next_line(f"step {step}")
        if plan.traced_from and step >= plan.traced_from:
            self._begin_trace(batch)
        if step > plan.step + 1 and plan.expects_failure:
            self._state.reporter.tell(
                f"the replay has passed step {plan.step}, and the failure has not come again"
            )
            raise SystemExit(0)

    def iteration_ended(self, position: LoopPosition) -> None:
        if position.step < self._plan.step and time.monotonic() - self._told_at > PROGRESS_SECONDS:
            self._told_at = time.monotonic()
            self._state.reporter.tell(f"at step {position.step}, on the way to step {self._plan.step}")
        if self._events is not None:
            self._end_trace(position.step)
            if position.step >= self._plan.step:
                self._state.group.maximum([0])
                self._state.reporter.flush(wait=True)
                raise SystemExit(0)

    def compared(self, step: int, has_matched: bool) -> None:
        if not has_matched:
            log.info(f"on rank {self._state.group.rank}, the bits first differ from the run's at step {step}")

    # Tracing

    def _note(self, stage: str, name: str, value: Any) -> None:
        if self._events is not None:
            for path, leaf in leaves(value, name):
                is_gone = (
                    isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not size_of(leaf)
                )
                self._events.append(Event(stage, path, "" if is_gone else _summary(leaf).digest))

    def _random(self) -> dict[str, str]:
        return _random_digests(_known_generators(self._state.tracked))

    def _begin_trace(self, batch: Any) -> None:
        self._events = []
        self._note("batch", "batch", batch)
        self._random_at_start = self._random()
        self._note("random state", "", self._random_at_start)
        tracked = self._state.tracked
        self._hooks.enter_context(
            gradients.recording(tracked.parameters(), functools.partial(self._note, "gradient"))
        )
        for model_name, model in tracked.targets(adapters.Model).items():
            for name, module in model.named_modules(prefix=model_name):
                if not isinstance(module, torch.jit.ScriptModule):
                    before = functools.partial(self._module_begins, name, module is model)
                    self._hooks.enter_context(module.register_forward_pre_hook(before))
                    self._hooks.enter_context(
                        module.register_forward_hook(functools.partial(self._module_ended, name))
                    )

    def _module_begins(self, name: str, is_model: bool, module: torch.nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling():  # A break in the graph could change the bits.
            return
        if is_model:
            self._note("batch", f"the input of {name}", inputs)
            self._note("random state", "", self._random())
        self._note("weight", name, dict(module.named_parameters(recurse=False)))

    def _module_ended(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note("module output", name, output)

    def optimizer_begins(self, optimizer: torch.optim.Optimizer) -> None:
        if self._events is not None:
            parameters = self._state.tracked.parameters()
            self._note("gradient", "", {name: weight.grad for name, weight in parameters.items()})

    def _end_trace(self, step: int) -> None:
        self._hooks.close()
        self._note("weight", "", self._state.tracked.parameters())
        # A generator that nothing draws from differs if it has no seed, and causes nothing.
        idle = {name for name, digest in self._random().items() if self._random_at_start.get(name) == digest}
        events = [
            event for event in self._events or () if event.stage != "random state" or event.name not in idle
        ]
        self._events = None
        path = self._state.reporter.attempt.path / f"events-{self._state.group.rank:05}.jsonl"
        with path.open("a") as file:
            file.write(json.dumps([step, events]) + "\n")
