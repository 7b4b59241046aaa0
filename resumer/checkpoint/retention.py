"""Which checkpoints to keep."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping

from resumer.checkpoint import check
from resumer.checkpoint.commit import AttemptWorkspace
from resumer.checkpoint.format.manifest import Manifest
from resumer.errors import Damaged, InputError
from resumer.log import log
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings


def to_keep(scores: Mapping[int, float | None], newest: int, settings: Settings) -> set[int]:
    """`scores` has every step on disk, with its value of the `keep_best` metric."""
    kept = {newest, *sorted(scores)[-settings.keep :]}
    if settings.keep_every:
        kept |= {step for step in scores if step % settings.keep_every == 0}
    if settings.keep_best and (best := best_step(scores, settings.keep_best)) is not None:
        kept.add(best)
    return kept


def is_better(score: float, than: float | None, rule: str) -> bool:
    """`rule` is the job's `keep_best`. NaN is never better."""
    return not math.isnan(score) and (
        than is None or (score < than if rule.startswith("min") else score > than)
    )


def best_step(scores: Mapping[int, float | None], rule: str) -> int | None:
    """Later checkpoints repeat the last logged value, so of equal ones the first is that which was evaluated."""
    best = None
    for step, score in sorted(scores.items()):
        if score is not None and is_better(score, None if best is None else scores[best], rule):
            best = step
    return best


def manifests_of(run: RunDir) -> dict[int, Manifest]:
    """Those that can be read, by step."""
    found = {}
    for candidate in reversed(check.candidates(run.checkpoints)):
        with contextlib.suppress(Damaged):
            found[candidate.step] = candidate.manifest()
    return found


def best_of(run: RunDir, rule: str | None = None) -> Manifest | None:
    """By default by the run's own rule. The first release recorded that only in its launches."""
    found = manifests_of(run)
    if found and not (rule := rule or found[max(found)].keep_best):
        launch = run.last_launch()
        rule = launch.settings.keep_best if launch else None
    step = (
        best_step({step: each.values.get(rule[4:]) for step, each in found.items()}, rule) if rule else None
    )
    return None if step is None else found[step]


def choose(run: RunDir, step: int | str | None) -> check.Candidate:
    """The checkpoint that a user means: by its step, "best", or None for the newest."""
    if step == "best":
        if (best := best_of(run)) is None:
            raise InputError(
                f"{run.path} has no best checkpoint. Set checkpoint.keep_best, and log that value."
            )
        step = best.step
    found = check.candidates(run.checkpoints)
    if not (chosen := [candidate for candidate in found if step in (None, candidate.step)]):
        others = f" It has steps {', '.join(str(each.step) for each in reversed(found))}." if found else ""
        raise InputError(
            f"{run.path} has no checkpoint{'' if step is None else f' of step {step!r}'}.{others}"
        )
    return chosen[0]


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
