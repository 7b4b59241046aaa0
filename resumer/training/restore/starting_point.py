"""Where an attempt starts from: choose the checkpoint, say so, and prepare its restore."""

from __future__ import annotations

from collections.abc import Sequence

from resumer.checkpoint.format.folder import DiskFolder
from resumer.checkpoint.reader import Checkpoint
from resumer.checkpoint.stores.directory import DirectoryStore
from resumer.checkpoint.writer import Previous
from resumer.errors import Damaged, Refused
from resumer.ipc.status_page import RankStatus
from resumer.rundir.enums import Tier
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Progress, Settings
from resumer.training.base.loader import Loader
from resumer.training.base.saved import SavedState
from resumer.training.base.unchecked import Unchecked
from resumer.training.components.training_state import TrainingState
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter
from resumer.training.restore import select
from resumer.training.restore.select import Selection
from resumer.training.save import memory_tier
from resumer.training.save.memory_tier import MemoryTier
from resumer.training.save.saver import Saver


def choose(
    run: RunDir, group: Group, settings: Settings, now: dict[str, object], page: RankStatus, check_first: bool
) -> Selection:
    try:
        return select.choose(run, group, settings, now, page.beat, check_first=check_first)
    except Damaged as error:
        raise Refused(str(error)) from None


def first_progress(choice: Selection, ranks: int) -> Progress:
    if (manifest := choice.manifest) is None:
        return Progress(world_size=ranks)
    return Progress(
        manifest.step,
        manifest.step,
        ranks,
        findings=manifest.findings,
        resumes=manifest.resumes,
        proved_resumes=manifest.proved_resumes,
        tier=Tier.MEMORY if choice.in_memory else Tier.DISK,
    )


def open_memory_tier(
    choice: Selection, group: Group, settings: Settings, reporter: Reporter
) -> MemoryTier | None:
    """Generations that are newer than the choice go: the steps that they came from will be made anew."""
    if not settings.memory:
        return None
    restored = choice.in_memory
    store = memory_tier.store(reporter.attempt.number)
    group.together(lambda: store.keep_only([restored] if restored else []))
    return MemoryTier(group, settings, reporter, restored)


def announce(
    choice: Selection,
    unfinished: Sequence[int],
    workspace: DirectoryStore,
    reporter: Reporter,
    now: dict[str, object],
    group: Group,
) -> list[str]:
    """On rank 0. Returns the run's changes so far, which each rank's restore reads."""
    for step in unfinished:
        reporter.tell(f"skipping an incomplete checkpoint of step {step}", "skipped", step=step)
    for folder, problem in choice.damaged:
        if folder.is_in_memory:
            reporter.warn(f"{folder} is damaged: {problem}.")
        else:
            aside = workspace.set_aside(workspace.run.checkpoints / folder.name)
            reporter.warn(f"{folder.name} is damaged: {problem}. It was set aside as {aside.name}.")
    if manifest := choice.manifest:
        where = ", in memory" if choice.in_memory else ""
        reporter.tell(f"resuming from step {manifest.step}{where}", "resumed", step=manifest.step)
        for note in select.differences(manifest, now):
            reporter.warn(note)
            reporter.changed(note)
        if (kept := select.carried_on(manifest, now)["reduction"]) != now["reduction"]:
            reporter.warn(
                f"this run began with `reduction: {kept}`, and keeps to that. Pass --fresh to change it."
            )
        if not manifest.elastic and manifest.world_size != group.size:
            reporter.inexact(
                f"it went from {manifest.world_size} to {group.size} ranks at step {manifest.step}."
            )
    else:
        reporter.tell("starting from step 0", "started")
    reporter.flush(wait=True)
    return reporter.progress.changes


def prepare_restore(
    choice: Selection, state: TrainingState, saver: Saver, settings: Settings
) -> SavedState | None:
    if not (folder := choice.folder) or not (manifest := choice.manifest):
        return None
    page, unchecked = state.reporter.page, None
    if isinstance(folder, DiskFolder):
        saver.disk.previous = Previous(
            folder, {entry.name: entry for entry in manifest.files if entry.content}
        )
        if not choice.checked:
            unchecked = Unchecked(
                [folder.path / entry.name for entry in select.own_files(manifest, state.group)], page
            )
            unchecked.read_ahead()
    loader = Loader(Checkpoint(folder, manifest, page.beat), state.group, unchecked)
    return SavedState(loader, saver.workspace.run, state.reporter, settings.allow_changes)
