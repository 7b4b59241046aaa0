"""Save at the very next boundary after `keep_best`'s value is at its best, while the weights still match it."""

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
    """Follows the value that `keep_best` names. Only rank 0's values count. The training thread calls it."""

    def __init__(self, rule: str | None, run: RunDir, reporter: Reporter, gradients: Gradients) -> None:
        self._rule = rule
        self._reporter = reporter
        self._gradients = gradients
        self._name = rule[len("min ") :] if rule else None
        self._run = run
        self._score = self._score_on_disk() if reporter.first else None
        self._saved_at: int | None = None
        self._logged_at: int | None = None
        """How many optimizer steps there had been when a best value was logged that is not yet saved."""
        self._other_names: set[str] = set()
        self._was_logged = False
        """True if this rank has logged the value since the last boundary."""

    def _score_on_disk(self) -> float | None:
        best = retention.best_of(self._run, self._rule) if self._rule else None
        return best.values[self._name] if best and self._name else None

    def save_failed(self, step: int) -> None:
        """Go back to the best value on disk, since a worse one may now be the best to save. Any thread may call it."""
        if step == self._saved_at and self._logged_at is None:
            self._score = self._score_on_disk()
            self._reporter.warn(f"step {step} had the best {self._name} so far, and its weights are lost.")

    def logged(self, values: Mapping[str, Any]) -> None:
        """Look for a new best value. This waits for the device, but only for the value that `keep_best` names."""
        if not self._rule or self._name is None:
            return
        self._was_logged |= self._name in values
        if not self._reporter.first:
            return
        value = values.get(self._name)
        if value is None or isinstance(value, str):
            self._look_for_typo(values)
            return
        score = float(value)
        if retention.is_better(score, self._score, self._rule):
            self._score = score
            self._logged_at = self._gradients.steps

    def ask(self, vote: Vote, step: int) -> None:
        """Ask the ranks for a save at this boundary, if a best value has just been logged.

        Once all ranks are seen to log the value, they wait for rank 0's word only after they have logged it.
        """
        if self._rule and (self._was_logged or not vote.all_take_part):
            is_best = self._claim_best(step)
            request = SaveRequest.SAVE | SaveRequest.NOW if is_best else SaveRequest.NONE
            if not vote.ask_now(request, has_reason=self._was_logged) and is_best:
                self.save_failed(step)
        self._was_logged = False

    def _claim_best(self, step: int) -> bool:
        """Return whether a best value waits to be saved, and count this step as its checkpoint."""
        if self._logged_at is None:
            return False
        if self._logged_at != self._gradients.steps:
            self._reporter.warn(
                f"{self._name} is logged before the optimizer's step, so the best checkpoint is one step newer than "
                "the weights that gave the value. Evaluate and log after the step."
            )
        self._logged_at = None
        self._saved_at = step
        return True

    def loop_ended(self, step: int) -> None:
        self._claim_best(step)
        if not self._name or not self._reporter.first:
            return
        may_be_evaluated = retention.rules_now(self._run).evaluate_every
        if not may_be_evaluated and self._name not in self._reporter.metrics.latest:
            self._warn(sorted(self._reporter.metrics.latest)[:8], "was never logged. These were")

    def _look_for_typo(self, values: Mapping[str, Any]) -> None:
        """Warn of a name that is close to the rule's. `loss` is no typo for `val_loss`, which may yet be logged."""
        new = values.keys() - self._other_names
        if new:
            self._other_names |= new
            close = difflib.get_close_matches(str(self._name), new, cutoff=0.8)
            if close and self._score is None and self._name not in self._reporter.metrics.latest:
                self._warn(close, "has not been logged. These are close")

    def _warn(self, names: list[str], what: str) -> None:
        self._reporter.warn(
            f"checkpoint.keep_best names {self._name}, which {what}: {', '.join(names) or 'none'}."
        )
