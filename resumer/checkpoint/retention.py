"""Which checkpoints to keep."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

from resumer.checkpoint import check
from resumer.checkpoint.commit import AttemptWorkspace
from resumer.errors import Damaged
from resumer.rundir.records import Settings


def to_keep(scores: Mapping[int, float | None], newest: int, settings: Settings) -> set[int]:
    """`scores` has every step on disk, with its value of the `keep_best` metric."""
    kept = {newest, *sorted(scores)[-settings.keep :]}
    if settings.keep_every:
        kept |= {step for step in scores if step % settings.keep_every == 0}
    if settings.keep_best:
        sign = 1 if settings.keep_best.startswith("min") else -1
        ranked = [
            (sign * score, step)
            for step, score in scores.items()
            if score is not None and not math.isnan(score)
        ]
        kept |= {min(ranked)[1]} if ranked else set()
    return kept


class Pruner:
    def __init__(self, workspace: AttemptWorkspace, settings: Settings) -> None:
        self.workspace, self.settings = workspace, settings
        self._scores: dict[int, float | None] = {}

    def prune(self, newest: int) -> None:
        """Call only after `newest` has been committed, so that a good checkpoint always remains."""
        found = check.candidates(self.workspace.run.checkpoints)
        self._scores.pop(newest, None)
        self._scores = {
            c.step: self._scores[c.step] if c.step in self._scores else self._score(c) for c in found
        }
        kept = to_keep(self._scores, newest, self.settings)
        for candidate in found:
            if candidate.step not in kept:
                self.workspace.remove(candidate.path)

    def _score(self, candidate: check.Candidate) -> float | None:
        if self.settings.keep_best:
            with contextlib.suppress(Damaged):
                return candidate.manifest().values.get(self.settings.keep_best[4:])
        return None
