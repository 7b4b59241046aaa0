"""Which checkpoints to keep."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format.manifest import DiskFolder, Manifest
from resumer.errors import Damaged, InputError
from resumer.log import log
from resumer.rundir import evaluations
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings


def to_keep(by_step: Mapping[int, Manifest], newest: int, settings: Settings) -> set[int]:
    """Return the steps whose checkpoints stay. `by_step` has all of the run's in one store."""
    kept = {newest, *sorted(by_step)[-settings.keep :], *kept_on_purpose(by_step, settings)}
    for count in {manifest.keep or 0 for manifest in by_step.values()}:
        if count > max(settings.keep, Settings.keep):  # An earlier submit asked for more than the default.
            kept.update(sorted(step for step, manifest in by_step.items() if manifest.keep == count)[-count:])
    finite = newest_finite(by_step)
    return kept if finite is None else kept | {finite}


def kept_on_purpose(by_step: Mapping[int, Manifest], settings: Settings) -> set[int]:
    """Return the milestones and the best: by today's rules, and by those under which each was saved."""
    kept = set()
    for step, manifest in by_step.items():
        if any(every and step % every == 0 for every in (settings.keep_every, manifest.keep_every)):
            kept.add(step)
    for rule in filter(None, {settings.keep_best, *(manifest.keep_best for manifest in by_step.values())}):
        rivals = {
            step: manifest
            for step, manifest in by_step.items()
            if rule in (settings.keep_best, manifest.keep_best)
        }
        best = best_step(rivals, rule)
        if best is not None:
            kept.add(best)
    return kept


def newest_finite(by_step: Mapping[int, Manifest]) -> int | None:
    return max((step for step, manifest in by_step.items() if manifest.not_finite is None), default=None)


def is_better(score: float, than: float | None, rule: str) -> bool:
    """Return whether a score beats another under the job's `keep_best`. NaN never does."""
    return not math.isnan(score) and (
        than is None or (score < than if rule.startswith("min") else score > than)
    )


def best_step(by_step: Mapping[int, Manifest], rule: str) -> int | None:
    """Return the step with the best value. It counts only at the step where it was logged, whose weights gave it."""
    name = rule.partition(" ")[2]
    best = best_score = None
    for step, manifest in sorted(by_step.items()):
        evaluated = name in (manifest.values if manifest.logged_here is None else manifest.logged_here)
        if evaluated and is_better(manifest.values.get(name, math.nan), best_score, rule):
            best = step
            best_score = manifest.values[name]
    return best


def manifests_of(run: RunDir) -> dict[int, Manifest]:
    """Return the manifests that can be read, by step."""
    by_step = {}
    for candidate in reversed(check.candidates(run.checkpoints)):
        with contextlib.suppress(Damaged):
            by_step[candidate.step] = completed(candidate.manifest(), run)
    return by_step


def completed(manifest: Manifest, run: RunDir) -> Manifest:
    """Return the manifest with all that retention goes by."""
    return with_results(_with_rules(manifest, run), run)


def with_results(manifest: Manifest, run: RunDir) -> Manifest:
    """Return the manifest with the results of its evaluation, which count as logged at its step."""
    evaluation = evaluations.read(run, manifest.step)
    if not evaluation or not evaluation.values:
        return manifest
    here = [*(manifest.values if manifest.logged_here is None else manifest.logged_here), *evaluation.values]
    return replace(manifest, values={**manifest.values, **evaluation.values}, logged_here=here)


def held_for_evaluation(run: RunDir, steps: Iterable[int], settings: Settings) -> set[int]:
    """Return the steps that await an evaluation. Ask before reading results, or one that ends between is missed."""
    return {step for step in steps if evaluations.holds(run, step, settings.evaluate_every)}


def _with_rules(manifest: Manifest, run: RunDir) -> Manifest:
    """Add the rules of retention, which earlier releases recorded only in the launch of the attempt that saved."""
    launch = run.attempt(manifest.attempt).launch() if manifest.keep is None else None
    if launch is None:
        return manifest
    rules = launch.settings
    return replace(manifest, keep=rules.keep, keep_every=rules.keep_every, keep_best=rules.keep_best)


def best_of(run: RunDir, rule: str | None = None) -> Manifest | None:
    """Return the best checkpoint's manifest, by default under the last rule that the run has had."""
    by_step = manifests_of(run)
    if rule is None:
        rule = next(
            (manifest.keep_best for manifest in reversed(by_step.values()) if manifest.keep_best), None
        )
        if rule != rules_now(run).keep_best:
            by_step = {step: manifest for step, manifest in by_step.items() if manifest.keep_best == rule}
    step = best_step(by_step, rule) if rule else None
    return None if step is None else by_step[step]


def rules_now(run: RunDir) -> Settings:
    launch = run.last_launch()
    return launch.settings if launch else Settings()


def choose(run: RunDir, step: int | str | None) -> DiskFolder:
    """Return the checkpoint that a user means: by its step, "best", or None for the newest."""
    if step == "best":
        best = best_of(run)
        if best is None:
            raise InputError(
                f"{run.path} has no best checkpoint. Set checkpoint.keep_best, and log that value."
            )
        step = best.step
    folders = check.candidates(run.checkpoints)
    chosen = [candidate for candidate in folders if step in (None, candidate.step)]
    if not chosen:
        others = (
            f" It has steps {', '.join(str(folder.step) for folder in reversed(folders))}." if folders else ""
        )
        raise InputError(
            f"{run.path} has no checkpoint{'' if step is None else f' of step {step!r}'}.{others}"
        )
    return chosen[0]


class Pruner:
    """Removes this run's checkpoints that are no longer wanted, and nothing else."""

    def __init__(
        self, workspace: DirectoryStore, settings: Settings, warn: Callable[[str], None] = log.warning
    ) -> None:
        self.workspace = workspace
        self.settings = settings
        self.warn = warn
        self._known: dict[int, Manifest] = {}

    def prune(self, newest: int) -> None:
        """Call only after `newest` has been committed, so that a good checkpoint always remains."""
        folders = self.workspace.list()
        self._known.pop(newest, None)
        self._known = {folder.step: self._known.get(folder.step) or self._read(folder) for folder in folders}
        run_id = self._known[newest].run_id if newest in self._known else ""
        ours = {step: manifest for step, manifest in self._known.items() if manifest.run_id in (run_id, "")}
        if newest in ours and ours[newest].not_finite:
            finite = newest_finite(ours)
            stays = (
                "No checkpoint is finite."
                if finite is None
                else f"Step {finite} is the last finite one, and stays."
            )
            self.warn(f"the newest checkpoint holds NaN or infinity, in {ours[newest].not_finite}. {stays}")
        run = self.workspace.run
        held = held_for_evaluation(run, ours, self.settings)
        ours = {step: with_results(manifest, run) for step, manifest in ours.items()}
        unwanted = ours.keys() - held - to_keep(ours, newest, self.settings)
        for candidate in (folder for folder in folders if folder.step in unwanted):
            if others := check.other_files(candidate.path):
                self.warn(
                    f"old checkpoints stay while they hold files that resumer did not write, such as {others[0]}. "
                    "Keep your own files in folders of your own."
                )
            else:
                self.workspace.delete(candidate)

    def _read(self, candidate: DiskFolder) -> Manifest:
        """Return a manifest without its large parts. A damaged one belongs to no run, and does not count as finite."""
        with contextlib.suppress(Damaged):
            return replace(_with_rules(candidate.manifest(), self.workspace.run), files=[], audit={})
        return Manifest(0, "", candidate.step, 0, 0.0, [], not_finite="its manifest")
