"""A rank under `resumer verify`: record each stage of each turn, and interrupt itself as it is told."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch.optim.optimizer import register_optimizer_step_post_hook

from resumer.checkpoint.format import sharded, tensors
from resumer.exactness import trace
from resumer.exactness.trace import TracedStep, TracePlan, Value
from resumer.ipc.status_page import Slot
from resumer.rundir import typed
from resumer.rundir.records import Request
from resumer.training.coordination.vote import SaveRequest
from resumer.training.data.choose import fingerprint, leaves
from resumer.training.observer import Observer
from resumer.training.session import Session
from resumer.training.state import adapters, gradients, randomness, untracked

SAMPLES = 256


def observer(session: Session) -> Observer:
    text = os.environ.get(trace.ENV_PROBE)
    return Tracer(session, typed.build(TracePlan, json.loads(text), trace.ENV_PROBE)) if text else Observer()


def summary(leaf: Any) -> Value:
    if not isinstance(leaf, torch.Tensor):
        number = [float(leaf)] if isinstance(leaf, (int, float)) and abs(leaf) < 1e300 else []
        return Value(xxhash.xxh3_64_hexdigest(repr(leaf).encode(errors="replace")), number, sum(number))
    tensor = sharded.local(leaf) if sharded.is_dtensor(leaf) else leaf.detach()
    flat = tensor.to_dense().cpu().contiguous().view(-1)
    numbers = (flat.abs() if flat.is_complex() else flat).double()
    digest = f"{list(tensor.shape)} {tensors.fingerprint_all({'': flat})['']}"
    samples = numbers[:: max(1, -(-len(flat) // SAMPLES))].tolist()
    return Value(xxhash.xxh3_64_hexdigest(digest.encode()), samples, float(numbers.sum()))


class Tracer(Observer):
    def __init__(self, session: Session, script: TracePlan) -> None:
        self.session, self.script, self.rank = session, script, session.group.rank
        self.file = session.reporter.attempt.path / f"trace-{self.rank:05}.jsonl"
        self.turns: dict[int, dict[str, dict[str, Value]]] = {}
        self.hooks = contextlib.ExitStack()
        self.untracked: dict[str, str] = {}
        self.suspects: dict[str, Any] = {}
        # After the step, since with a closure the backward pass is inside it.
        register_optimizer_step_post_hook(lambda optimizer, *_: self._reduced(optimizer))

    def note(self, stage: str, name: str, value: Any) -> None:
        """With logical ranks, what lies outside the shares is the same everywhere, and process 0 records it."""
        logical = self.session.logical
        rank = self.rank if not logical or logical.current is None else logical.current
        if not logical or logical.current is not None or self.rank == 0:
            found = self.turns.setdefault(rank, {}).setdefault(stage, {})
            found.update((path, summary(leaf)) for path, leaf in leaves(value, name))

    def loop_entered(self) -> None:
        self.untracked = untracked.stateful(self.session.tracked)
        self.suspects = untracked.generators(self.session.tracked)

    def cuts(self, epoch: int | None, turn: int | None) -> bool:
        if self.session.step >= self.script.steps:
            self.session.settle()
            self.session.page[Slot.LOOPING] = 0
            raise SystemExit(0)
        return epoch is not None and (turn or 0) >= self.script.epoch_batches

    def turn_begins(self, batch: Any) -> None:
        self.turns = {}
        self.hooks.close()
        parameters = self.session.tracked.parameters()
        self.hooks.enter_context(
            gradients.recording(parameters, lambda n, g: self.note("local gradient", n, g))
        )
        if not self.session.logical:
            self.share_begins(self.rank, batch)

    def share_begins(self, rank: int, batch: Any) -> None:
        self.note("batch", "batch", batch)
        tracked = self.session.tracked
        for stage, generators in (
            ("random generator", {**tracked.process_generators, **tracked.generators()}),
            (trace.SUSPECTS, self.suspects),
        ):
            for name, state in randomness.states(generators).items():
                self.note(stage, name, str(fingerprint(state)))

    def _reduced(self, optimizer: torch.optim.Optimizer) -> None:
        stepping = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self.session.tracked.parameters().items():
            if id(parameter) in stepping:
                self.note("reduced gradient", name, parameter.grad)

    def logged(self, values: Mapping[str, Any]) -> None:
        # Plain numbers are left out: they are often timings.
        self.note("logged value", "", {name: v for name, v in values.items() if isinstance(v, torch.Tensor)})

    def turn_ends(self) -> None:
        session, script = self.session, self.script
        for name, adapter in session.tracked.all.items():
            if not name.startswith("_"):  # An adapter's own book-keeping has timers in it.
                kinds = {adapters.Model: "weights", adapters.Optimizer: "optimizer state"}
                self.note(kinds.get(type(adapter), "tracked state"), name, adapter.get())
        with self.file.open("a") as file:
            for rank, stages in self.turns.items():
                file.write(
                    json.dumps(TracedStep(session.step, rank, stages, self.untracked), default=vars) + "\n"
                )
        self.turns = {}
        if session.step == script.pause_at and self._first_time("pause"):
            submission = session.run.submission()
            if submission and self.rank == 0:
                session.run.ask(Request(submission.series, "pause"))
            self._stop()
        if session.step == script.stop_at and self._first_time("stop"):
            self._stop()
        if session.step == script.save_at:
            session.asked |= SaveRequest.SAVE | SaveRequest.NOW | SaveRequest.WAIT
        if (
            session.step == script.kill_at
            and self.rank == session.group.size - 1
            and self._first_time("kill")
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    def pass_ends(self) -> None:
        if self.script.stop_after_epoch and self._first_time("epoch"):
            self._stop()

    def _stop(self) -> None:
        self.session.asked |= SaveRequest.NOW
        signal.raise_signal(signal.SIGUSR2)

    def _first_time(self, what: str) -> bool:
        mark = self.session.run.path / f"probe-{what}-{self.rank}"
        first = not mark.exists()
        mark.touch()
        return first
