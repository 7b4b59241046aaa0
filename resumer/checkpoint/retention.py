"""Which checkpoints to keep."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping

from resumer.checkpoint import check
from resumer.checkpoint.commit import AttemptWorkspace
from resumer.errors import Damaged
from resumer.log import log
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
    """Removes this run's checkpoints that are no longer wanted, and nothing else."""

    def __init__(
        self, workspace: AttemptWorkspace, settings: Settings, warn: Callable[[str], None] = log.warning
    ) -> None:
        self.workspace, self.settings, self.warn = workspace, settings, warn
        self._known: dict[int, tuple[str, float | None]] = {}
        """The run that each step on disk belongs to, and its score."""

    def prune(self, newest: int) -> None:
        """Call only after `newest` has been committed, so that a good checkpoint always remains."""
        found = check.candidates(self.workspace.run.checkpoints)
        self._known.pop(newest, None)
        self._known = {each.step: self._known.get(each.step) or self._read(each) for each in found}
        run_id = self._known[newest][0] if newest in self._known else ""
        scores = {step: score for step, (owner, score) in self._known.items() if owner in (run_id, "")}
        unwanted = scores.keys() - to_keep(scores, newest, self.settings)
        for candidate in (each for each in found if each.step in unwanted):
            if others := check.other_files(candidate.path):
                self.warn(
                    f"old checkpoints stay while they hold files that resumer did not write, such as {others[0]}. "
                    "Keep your own files in folders of your own."
                )
            else:
                self.workspace.remove(candidate.path)

    def _read(self, candidate: check.Candidate) -> tuple[str, float | None]:
        with contextlib.suppress(Damaged):
            manifest, best = candidate.manifest(), self.settings.keep_best
            return manifest.run_id, manifest.values.get(best[4:]) if best else None
        return "", None
