"""Choose the checkpoint to go on from, and announce it: the newest whose manifest, ranks and checksums hold.

`now` is, throughout, what this attempt is started with. Each manifest has the same record of its own attempt.
"""

from __future__ import annotations

import functools
import os
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from resumer import device as devices
from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format import rankfile
from resumer.checkpoint.format.manifest import DiskFolder, FileEntry, Folder, Manifest, require_world_size
from resumer.checkpoint.format.rankfile import RankFile
from resumer.checkpoint.memory_store import Generation
from resumer.checkpoint.reader import Checkpoint
from resumer.checkpoint.writer import Previous
from resumer.cpython import garbage
from resumer.errors import Damaged, Refused
from resumer.job import secrets
from resumer.rundir import files
from resumer.rundir.enums import RestoredFrom
from resumer.rundir.findings import Finding, Found
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Progress, Settings
from resumer.training.base.component import SavedState, changed, refuse_change
from resumer.training.base.loader import LARGE_BYTES, CheckpointLoader, Unchecked
from resumer.training.coordination.group import Group
from resumer.training.legacy import unrecorded
from resumer.training.records.reporter import Reporter
from resumer.training.save import tiers

# What may change results without being the user's choice: worth a mark in `status`, never a refusal.
_CIRCUMSTANCES = {
    "python": "the version of Python",
    "torch": "the version of torch",
    "device": "the kind of device",
    "threads": "the number of threads",
    "deterministic": "the use of deterministic kernels",
    "exact_reduction": "exact_reduction",
}


@dataclass(frozen=True)
class Selection:
    """The checkpoint to go on from, if any, and the newer ones that are damaged."""

    seen: list[DiskFolder]
    """All checkpoints that are in the run directory."""
    damaged: list[tuple[Folder, str]]
    folder: Folder | None = None
    manifest: Manifest | None = None
    checked: bool = True
    """False if only its files' sizes and headers were checked."""

    @property
    def in_memory(self) -> str | None:
        """Return the name of the chosen generation, if the checkpoint is in memory."""
        return self.folder.name if self.folder and self.folder.is_in_memory else None

    def previous_on_disk(self) -> Previous | None:
        """Return the files of frozen tensors that the first save can link to."""
        if not isinstance(self.folder, DiskFolder) or not self.manifest:
            return None
        return Previous(self.folder, {entry.name: entry for entry in self.manifest.files if entry.content})

    def first_progress(self, ranks: int) -> Progress:
        if self.manifest is None:
            return Progress(world_size=ranks)
        return Progress(
            start_step=self.manifest.step,
            step=self.manifest.step,
            world_size=ranks,
            findings=self.manifest.findings,
            resumes=self.manifest.resumes,
            proved_resumes=self.manifest.proved_resumes,
            tier=RestoredFrom.MEMORY if self.in_memory else RestoredFrom.DISK,
        )


def started_with(
    group: Group, settings: Settings, seed: int | None, exact_reduction: bool, args: list[str]
) -> dict[str, Any]:
    return {
        "seed": seed,
        "args": args,
        "logical_ranks": settings.logical_ranks,
        "python": sysconfig.get_python_version(),
        "torch": str(torch.__version__),
        "device": devices.of(group.device).name,
        "threads": torch.get_num_threads(),
        "exact_reduction": exact_reduction,
        "reduction": settings.reduction,
        "reseed": seed is not None,
        "keep_streaming": True,
        "lend_devices": True,
        "share_streams": True,
        "inner_sampler_epoch": True,
    }


@garbage.paused()
def choose(
    run: RunDir,
    group: Group,
    settings: Settings,
    now: dict[str, Any],
    beat: Callable[[], None],
    *,
    check_first: bool,
) -> Selection:
    """Return the newest checkpoint that is whole, and change nothing on disk. Collective.

    Each file is checked by the process that hosts its rank.
    """
    seen = group.on_first(lambda: check.candidates(run.checkpoints))
    damaged: list[tuple[Folder, str]] = []
    in_memory = _generations(group) if settings.memory else []
    for folder in sorted([*seen, *in_memory], key=lambda folder: -folder.step):
        try:
            manifest = group.on_first(folder.manifest)
        except Damaged as problem:
            damaged.append((folder, str(problem)))
            continue
        group.on_first(functools.partial(_require_same_run, folder, manifest, run))
        require_world_size(
            manifest,
            run.path,
            nodes=group.nodes,
            processes=group.size,
            logical=settings.logical_ranks,
            resize=settings.resize,
        )
        _require_same_start(manifest, now, settings, run)
        # Generations in memory that are not chosen go at once, so there would be no falling back to them.
        whole = check_first or bool(in_memory) or manifest.size < LARGE_BYTES
        problems = group.gather_any(check_own_files(folder, manifest, group, beat, whole=whole))
        if not problems:
            return Selection(seen, damaged, folder, manifest, whole)
        damaged.append((folder, "; ".join(problems[:4])))
    on_disk = [(folder, why) for folder, why in damaged if folder in seen]
    group.on_first(lambda: _require_nothing_lost(run, on_disk))
    return Selection(seen, damaged)


def _generations(group: Group) -> list[Generation]:
    """Return the checkpoints that are committed in the memory of rank 0's node, each as this node has it."""
    here = tiers.memory_store(0).generations()
    committed = group.broadcast([(held.name, held.step) for held in here.values() if held.committed])
    return [here.get(name, Generation(name, step)) for name, step in committed]


def own_files(manifest: Manifest, group: Group) -> list[FileEntry]:
    hosted = rankfile.hosted(group.rank, group.size, manifest.world_size)
    return [entry for entry in manifest.files if entry.rank in hosted]


def check_own_files(
    folder: Folder, manifest: Manifest, group: Group, beat: Callable[[], None], *, whole: bool = True
) -> str | None:
    """Return what is wrong with this process's files, or only with their sizes and headers. Collective."""
    entries = own_files(manifest, group)
    if isinstance(folder, DiskFolder):
        _await_files(folder.path, [entry.name for entry in entries], group, beat)
    try:
        if whole:
            check.check_bytes(folder, entries, beat)
        else:
            for entry in entries:
                RankFile(folder, entry)
    except Damaged as problem:
        return str(problem)
    return None


def _await_files(folder: Path, names: list[str], group: Group, beat: Callable[[], None]) -> None:
    """Wait for the files that rank 0 sees. They are not missing, even if this node has cached that they are."""
    absent = [name for name in names if not os.path.lexists(folder / name)]
    if group.maximum([bool(absent)])[0]:
        seen_by_first = group.on_first(lambda: set(os.listdir(folder)))
        deadline = time.monotonic() + files.CACHE_SECONDS
        for name in seen_by_first.intersection(absent):
            while not files.exists_now(folder / name) and time.monotonic() < deadline:
                beat()
                time.sleep(0.05)


def _require_same_run(folder: Folder, manifest: Manifest, run: RunDir) -> None:
    if manifest.run_id != run.identity().id:
        raise Refused(
            f"{folder} was saved by another run: its id is {manifest.run_id}, and this run's is "
            f"{run.identity().id}.\nNothing was changed. Move it out of {run.checkpoints}. To start from its "
            "weights, use `resumer fork`."
        )


def _require_nothing_lost(run: RunDir, damaged: list[tuple[DiskFolder, str]]) -> None:
    """Refuse to start from step 0 in a run that has had a checkpoint."""
    saved = run.saved()
    # A folder with no manifest, in a run that never committed, was never a checkpoint.
    if any(saved or os.path.lexists(run.checkpoints / folder.name / manifests.NAME) for folder, _ in damaged):
        problems = "".join(f"\n  {folder.name}: {problem}" for folder, problem in damaged)
        what = f"no checkpoint of {run.path} is whole:{problems}"
    elif saved:
        what = f"{run.path} had a checkpoint of step {saved.step}, but {run.checkpoints} has none now."
    else:
        return
    raise Refused(
        f"{what}\nNothing was changed. Put a checkpoint back from a copy, or pass --fresh to start anew."
    )


# What has changed since the checkpoint


def _started_then(manifest: Manifest, now: dict[str, Any]) -> dict[str, Any]:
    """Return what the checkpoint's attempt was started with. What it does not say counts as unchanged.

    An earlier release knew fewer secrets, so the arguments are hidden anew.
    """
    then = now | unrecorded.started_with(manifest)
    return then | {"args": secrets.hide_arguments(then["args"], os.environ)}


def _require_same_start(manifest: Manifest, now: dict[str, Any], settings: Settings, run: RunDir) -> None:
    then = _started_then(manifest, now)
    if then["reseed"] != now["reseed"]:
        raise Refused(
            f"{run.path} was started with reseed={then['reseed']}, which decides all its random numbers.\n"
            "Change it back, or pass --fresh to start a new run."
        )
    for what in ("seed", "args"):
        may_change = what in settings.allow_changes or (what == "args" and manifest.forked)
        if then[what] != now[what] and not may_change:
            raise refuse_change(what, then[what], now[what], run)


def carried_on(manifest: Manifest, now: dict[str, Any]) -> dict[str, Any]:
    """Return what this attempt goes on with: a run keeps the ways that it began with."""
    then = _started_then(manifest, now)
    return now | {key: then[key] for key in unrecorded.OLDER_WAYS}


def announce(
    choice: Selection,
    unfinished: Sequence[int],
    workspace: DirectoryStore,
    reporter: Reporter,
    now: dict[str, Any],
    group: Group,
) -> None:
    """Say where the attempt starts from and what has changed, and set damaged checkpoints aside. Collective.

    Every rank learns the run's changes so far, which its restore reads.
    """
    manifest = choice.manifest

    def on_first_rank() -> list[str]:
        for step in unfinished:
            reporter.tell(f"skipping an incomplete checkpoint of step {step}", "skipped", step=step)
        for folder, problem in choice.damaged:
            if folder.is_in_memory:
                reporter.warn(f"{folder} is damaged: {problem}.")
            else:
                aside = workspace.set_aside(workspace.run.checkpoints / folder.name)
                reporter.warn(f"{folder.name} is damaged: {problem}. It was set aside as {aside.name}.")
        if manifest:
            where = ", in memory" if choice.in_memory else ""
            reporter.tell(f"resuming from step {manifest.step}{where}", "resumed", step=manifest.step)
            _warn_of_changes(manifest, now, reporter, group.size)
        else:
            reporter.tell("starting from step 0", "started")
        reporter.flush(wait=True)
        return reporter.progress.changes

    changes = group.on_first(on_first_rank)
    new = [Finding(Found.CHANGED, text) for text in changes if text not in reporter.progress.changes]
    reporter.progress.findings = [*reporter.progress.findings, *new]
    if manifest:
        then = _started_then(manifest, now)
        for what in ("seed", "args"):
            if then[what] != now[what]:
                change = changed(what, then[what], now[what])
                reporter.changed(f"{change} at step {manifest.step}, as allowed.")


def _warn_of_changes(manifest: Manifest, now: dict[str, Any], reporter: Reporter, processes: int) -> None:
    then = _started_then(manifest, now)
    for key, label in _CIRCUMSTANCES.items():
        if then[key] != now[key]:
            change = changed(label, then[key], now[key])
            text = f"{change}. From here on, results may differ from an uninterrupted run's."
            reporter.warn(text)
            reporter.changed(text)
    if then["reduction"] != now["reduction"]:
        reporter.warn(
            f"this run began with `reduction: {then['reduction']}`, and keeps to that. Pass --fresh to change it."
        )
    if not manifest.elastic and manifest.world_size != processes:
        reporter.inexact(f"it went from {manifest.world_size} to {processes} ranks at step {manifest.step}.")


def open_checkpoint(
    choice: Selection, run: RunDir, group: Group, reporter: Reporter, allow_changes: list[str]
) -> SavedState | None:
    """Open the chosen checkpoint, if there is one, and read its index. Collective."""
    if not choice.folder or not choice.manifest:
        return None
    page = reporter.page
    unchecked = None
    if isinstance(choice.folder, DiskFolder) and not choice.checked:
        entries = own_files(choice.manifest, group)
        unchecked = Unchecked([choice.folder.path / entry.name for entry in entries], page)
        unchecked.read_ahead()
    loader = CheckpointLoader(Checkpoint(choice.folder, choice.manifest, page.beat), group, unchecked)
    return SavedState(loader, run, reporter, allow_changes)
