"""`keep_best`: a new best value asks for a save at the very next boundary, while the weights are those it is of."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from resumer.checkpoint import retention
from resumer.rundir.layout import RunDir
from resumer.training.coordination.vote import SaveRequest, Vote
from resumer.training.records.reporter import Reporter
from resumer.training.state.gradients import Gradients


class Best:
    """Only rank 0's values count. Called on the training thread."""

    def __init__(self, rule: str | None, run: RunDir, reporter: Reporter, gradients: Gradients) -> None:
        self.rule, self._reporter, self._gradients = rule, reporter, gradients
        self._name = rule[4:] if rule else None
        self._run = run
        self._score = self._score_on_disk() if reporter.first else None
        self._saved_at: int | None = None
        self._logged_at: int | None = None
        """How many optimizer steps there had been when a best value was logged that is not yet saved."""
        self._others: set[str] = set()
        self._was_logged = False
        """On this rank, since the last boundary."""

    def _score_on_disk(self) -> float | None:
        best = retention.best_of(self._run, self.rule) if self.rule else None
        return best.values[self._name] if best and self._name else None

    def save_failed(self, step: int) -> None:
        """From any thread. A worse value may now be the best that can still be saved."""
        if step == self._saved_at and self._logged_at is None:
            self._score = self._score_on_disk()
            self._reporter.warn(f"step {step} had the best {self._name} so far, and its weights are lost.")

    def logged(self, values: Mapping[str, Any]) -> None:
        """This waits for the device, but only for the value that `keep_best` names."""
        if not self.rule or self._name is None:
            return
        self._was_logged |= self._name in values
        if not self._reporter.first:
            return
        if (value := values.get(self._name)) is None or isinstance(value, str):
            self._look_for_typo(values)
        elif retention.is_better(score := float(value), self._score, self.rule):
            self._score, self._logged_at = score, self._gradients.steps

    def ask(self, vote: Vote, step: int) -> None:
        """At a boundary. Once all ranks are seen to log the value, they wait for rank 0's word only after that."""
        if self.rule and (self._was_logged or not vote.all_take_part):
            is_best = self._take(step)
            request = SaveRequest.SAVE | SaveRequest.NOW if is_best else SaveRequest.NONE
            if not vote.ask_now(request, has_reason=self._was_logged) and is_best:
                self.save_failed(step)
        self._was_logged = False

    def _take(self, step: int) -> bool:
        """Whether to save at this boundary."""
        logged_at, self._logged_at = self._logged_at, None
        if logged_at is not None and logged_at != self._gradients.steps:
            self._reporter.warn(
                f"{self._name} is logged before the optimizer's step, so the best checkpoint is one step newer than "
                "the weights that gave the value. Evaluate and log after the step."
            )
        if logged_at is not None:
            self._saved_at = step
        return logged_at is not None

    def loop_ended(self, step: int) -> None:
        self._take(step)
        may_be_evaluated = (
            retention.rules_now(self._run).evaluate_every if self._name and self._reporter.first else True
        )
        if not may_be_evaluated and self._name not in self._reporter.metrics.latest:
            self._warn(sorted(self._reporter.metrics.latest)[:8], "was never logged. These were")

    def _look_for_typo(self, values: Mapping[str, Any]) -> None:
        """`loss` is no typo for `val_loss`, which may simply not have been logged yet."""
        if new := values.keys() - self._others:
            self._others |= new
            close = difflib.get_close_matches(str(self._name), new, cutoff=0.8)
            if close and self._score is None and self._name not in self._reporter.metrics.latest:
                self._warn(close, "has not been logged. These are close")

    def _warn(self, names: list[str], what: str) -> None:
        self._reporter.warn(
            f"checkpoint.keep_best names {self._name}, which {what}: {', '.join(names) or 'none'}."
        )
