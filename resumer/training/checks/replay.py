"""Carry out a replay's plan in a rank: open the debugger at a step, or record all that happens in some steps."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from typing import Any

import torch

from resumer.exactness.trace import Event, Replay
from resumer.log import log
from resumer.patches import debugger
from resumer.snapshot.digests import size_of
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.checks.tracer import summary
from resumer.training.components.training_state import TrainingState
from resumer.training.data.batches import fingerprint, leaves
from resumer.training.state import adapters, gradients, randomness

PROGRESS_SECONDS = 5.0


class Replayer(Observer):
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
                self._events.append(Event(stage, path, "" if is_gone else summary(leaf).digest))

    def _random(self) -> dict[str, str]:
        tracked = self._state.tracked
        states = randomness.states({**tracked.process_generators, **tracked.generators()})
        return {name: str(fingerprint(state)) for name, state in states.items()}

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
        with (self._state.reporter.attempt.path / f"events-{self._state.group.rank:05}.jsonl").open(
            "a"
        ) as file:
            file.write(json.dumps([step, events]) + "\n")
