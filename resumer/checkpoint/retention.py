"""Which checkpoints to keep."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from resumer.checkpoint import check
from resumer.checkpoint.format.folder import DiskFolder
from resumer.checkpoint.format.manifest import Manifest
from resumer.checkpoint.stores.directory import DirectoryStore
from resumer.errors import Damaged, InputError
from resumer.log import log
from resumer.rundir import evaluations
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings


def to_keep(found: Mapping[int, Manifest], newest: int, settings: Settings) -> set[int]:
    """`found` has every checkpoint on disk, by step."""
    kept = {newest, *sorted(found)[-settings.keep :], *kept_on_purpose(found, settings)}
    for count in {each.keep or 0 for each in found.values()}:
        if count > max(settings.keep, Settings.keep):  # An earlier submit asked for more than the default.
            kept.update(sorted(step for step, each in found.items() if each.keep == count)[-count:])
    finite = newest_finite(found)
    return kept if finite is None else kept | {finite}


def kept_on_purpose(found: Mapping[int, Manifest], settings: Settings) -> set[int]:
    """The milestones and the best: by today's rules, and by those under which each was saved."""
    kept = set()
    for step, manifest in found.items():
        if any(every and step % every == 0 for every in (settings.keep_every, manifest.keep_every)):
            kept.add(step)
    for rule in filter(None, {settings.keep_best, *(each.keep_best for each in found.values())}):
        rivals = {step: each for step, each in found.items() if rule in (settings.keep_best, each.keep_best)}
        best = best_step(rivals, rule)
        if best is not None:
            kept.add(best)
    return kept


def newest_finite(found: Mapping[int, Manifest]) -> int | None:
    return max((step for step, each in found.items() if each.not_finite is None), default=None)


def is_better(score: float, than: float | None, rule: str) -> bool:
    """`rule` is the job's `keep_best`. NaN is never better."""
    return not math.isnan(score) and (
        than is None or (score < than if rule.startswith("min") else score > than)
    )


def best_step(found: Mapping[int, Manifest], rule: str) -> int | None:
    """Only a checkpoint of the step at which the value was logged has the weights that gave it."""
    name = rule.partition(" ")[2]
    best = best_score = None
    for step, manifest in sorted(found.items()):
        evaluated = name in (manifest.values if manifest.logged_here is None else manifest.logged_here)
        if evaluated and is_better(manifest.values.get(name, math.nan), best_score, rule):
            best = step
            best_score = manifest.values[name]
    return best


def manifests_of(run: RunDir) -> dict[int, Manifest]:
    """Those that can be read, by step."""
    found = {}
    for candidate in reversed(check.candidates(run.checkpoints)):
        with contextlib.suppress(Damaged):
            found[candidate.step] = completed(candidate.manifest(), run)
    return found


def completed(manifest: Manifest, run: RunDir) -> Manifest:
    """With all that retention goes by."""
    return with_results(_with_rules(manifest, run), run)


def with_results(manifest: Manifest, run: RunDir) -> Manifest:
    """What an evaluation has found counts as logged at its step."""
    evaluation = evaluations.read(run, manifest.step)
    if not evaluation or not evaluation.values:
        return manifest
    here = [*(manifest.values if manifest.logged_here is None else manifest.logged_here), *evaluation.values]
    return replace(manifest, values={**manifest.values, **evaluation.values}, logged_here=here)


def held_for_evaluation(run: RunDir, steps: Iterable[int], settings: Settings) -> set[int]:
    """Ask this first: one that ends afterwards then stays, and its result is not missed."""
    return {step for step in steps if evaluations.holds(run, step, settings.evaluate_every)}


def _with_rules(manifest: Manifest, run: RunDir) -> Manifest:
    """Earlier releases recorded the rules only in the launch of the attempt that saved."""
    launch = run.attempt(manifest.attempt).launch() if manifest.keep is None else None
    if launch is None:
        return manifest
    rules = launch.settings
    return replace(manifest, keep=rules.keep, keep_every=rules.keep_every, keep_best=rules.keep_best)


def best_of(run: RunDir, rule: str | None = None) -> Manifest | None:
    """By default by the last rule that the run has had."""
    found = manifests_of(run)
    if rule is None:
        rule = next((each.keep_best for each in reversed(found.values()) if each.keep_best), None)
        if rule != rules_now(run).keep_best:
            found = {step: each for step, each in found.items() if each.keep_best == rule}
    step = best_step(found, rule) if rule else None
    return None if step is None else found[step]


def rules_now(run: RunDir) -> Settings:
    launch = run.last_launch()
    return launch.settings if launch else Settings()


def choose(run: RunDir, step: int | str | None) -> DiskFolder:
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
        self, workspace: DirectoryStore, settings: Settings, warn: Callable[[str], None] = log.warning
    ) -> None:
        self.workspace, self.settings, self.warn = workspace, settings, warn
        self._known: dict[int, Manifest] = {}

    def prune(self, newest: int) -> None:
        """Call only after `newest` has been committed, so that a good checkpoint always remains."""
        found = self.workspace.list()
        self._known.pop(newest, None)
        self._known = {each.step: self._known.get(each.step) or self._read(each) for each in found}
        run_id = self._known[newest].run_id if newest in self._known else ""
        ours = {step: each for step, each in self._known.items() if each.run_id in (run_id, "")}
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
        ours = {step: with_results(each, run) for step, each in ours.items()}
        unwanted = ours.keys() - held - to_keep(ours, newest, self.settings)
        for candidate in (each for each in found if each.step in unwanted):
            if others := check.other_files(candidate.path):
                self.warn(
                    f"old checkpoints stay while they hold files that resumer did not write, such as {others[0]}. "
                    "Keep your own files in folders of your own."
                )
            else:
                self.workspace.delete(candidate)

    def _read(self, candidate: DiskFolder) -> Manifest:
        """Less its large parts. A damaged one belongs to no run, and does not count as finite."""
        with contextlib.suppress(Damaged):
            return replace(_with_rules(candidate.manifest(), self.workspace.run), files=[], audit={})
        return Manifest(0, "", candidate.step, 0, 0.0, [], not_finite="its manifest")
