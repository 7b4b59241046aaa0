"""Choose the checkpoint to go on from: the newest whose manifest, rank coverage and checksums hold."""

from __future__ import annotations

import functools
import os
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from resumer import device as devices
from resumer.checkpoint import check, plan
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.folder import DiskFolder, Folder
from resumer.checkpoint.format.manifest import FileEntry, Manifest, require_world_size
from resumer.checkpoint.format.rankfile import RankFile
from resumer.checkpoint.memory.held import Generation
from resumer.cpython import garbage
from resumer.errors import Damaged, Refused
from resumer.job import secrets
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings
from resumer.training.base import unchecked
from resumer.training.base.saved import changed, refuse_change
from resumer.training.coordination.group import Group
from resumer.training.save import memory_tier

_OLDER_WAYS = {"reduction": "backend", "keep_streaming": False, "lend_devices": False, "share_streams": False}
"""Of a run that began before one of these was recorded. They decide the bits, so a run keeps its own."""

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
    """All that are in the run directory."""
    damaged: list[tuple[Folder, str]]
    folder: Folder | None = None
    manifest: Manifest | None = None
    checked: bool = True
    """If not, only its files' sizes and headers were."""

    @property
    def in_memory(self) -> str | None:
        """The name of the generation, if one is chosen."""
        return self.folder.name if self.folder and self.folder.is_in_memory else None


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
    """Changes nothing on disk. Each file is checked by the process that hosts its rank."""
    seen = group.on_first(lambda: check.candidates(run.checkpoints))
    damaged: list[tuple[Folder, str]] = []
    in_memory = _in_memory(group, settings)
    for folder in sorted([*seen, *in_memory], key=lambda each: -each.step):
        try:
            manifest = group.on_first(folder.manifest)
        except Damaged as problem:
            damaged.append((folder, str(problem)))
            continue
        group.on_first(functools.partial(_require_own, folder, manifest, run))
        require_world_size(
            manifest, run.path, nodes=group.nodes, processes=group.size, logical=settings.logical_ranks,
            resize=settings.resize,
        )  # fmt: skip
        _require_same_start(manifest, now, settings, run)
        # Generations in memory that are not chosen go at once, so there would be no falling back to them.
        whole = check_first or bool(in_memory) or manifest.size < unchecked.LARGE_BYTES
        if problems := group.gather_any(check_mine(folder, manifest, group, beat, whole=whole)):
            damaged.append((folder, "; ".join(problems[:4])))
        else:
            return Selection(seen, damaged, folder, manifest, whole)
    on_disk = [(folder, why) for folder, why in damaged if folder in seen]
    group.on_first(lambda: _require_nothing_lost(run, on_disk))
    return Selection(seen, damaged)


def _in_memory(group: Group, settings: Settings) -> list[Generation]:
    """Those that are committed on rank 0's node, each as this rank's node has it."""
    if not settings.memory:
        return []
    here = memory_tier.store(0).generations()
    committed = group.broadcast([(each.name, each.step) for each in here.values() if each.committed])
    return [here.get(name, Generation(name, step)) for name, step in committed]


def own_files(manifest: Manifest, group: Group) -> list[FileEntry]:
    hosted = plan.hosted(group.rank, group.size, manifest.world_size)
    return [entry for entry in manifest.files if entry.rank in hosted]


def check_mine(
    folder: Folder, manifest: Manifest, group: Group, beat: Callable[[], None], *, whole: bool = True
) -> str | None:
    """Collective. Returns what is wrong with this process's files, or only with their sizes and headers."""
    mine = own_files(manifest, group)
    if isinstance(folder, DiskFolder):
        _await_files(folder.path, [entry.name for entry in mine], group, beat)
    try:
        if whole:
            check.check_bytes(folder, mine, beat)
        else:
            for entry in mine:
                RankFile(folder, entry)
    except Damaged as problem:
        return str(problem)
    return None


def _await_files(folder: Path, names: list[str], group: Group, beat: Callable[[], None]) -> None:
    """A file that rank 0 sees is not missing, even if this node has cached that it is."""
    absent = [name for name in names if not os.path.lexists(folder / name)]
    if group.maximum([bool(absent)])[0]:
        there = group.on_first(lambda: set(os.listdir(folder)))
        deadline = time.monotonic() + files.CACHE_SECONDS
        for name in there.intersection(absent):
            while not os.path.lexists(folder / name) and time.monotonic() < deadline:
                beat()
                time.sleep(0.2)


def _require_own(folder: Folder, manifest: Manifest, run: RunDir) -> None:
    if manifest.run_id != run.identity().id:
        raise Refused(
            f"{folder} was saved by another run: its id is {manifest.run_id}, and this run's is "
            f"{run.identity().id}.\nNothing was changed. Move it out of {run.checkpoints}. To start from its "
            "weights, use `resumer fork`."
        )


def _require_nothing_lost(run: RunDir, damaged: list[tuple[DiskFolder, str]]) -> None:
    saved = run.saved()
    # A folder with no manifest, in a run that never committed, was never a checkpoint.
    if not saved and not any(
        os.path.lexists(run.checkpoints / folder.name / manifests.NAME) for folder, _ in damaged
    ):
        return
    found = "".join(f"\n  {folder.name}: {problem}" for folder, problem in damaged)
    what = f"no checkpoint of {run.path} is whole:{found}" if damaged else (
        f"{run.path} had a checkpoint of step {saved and saved.step}, but {run.checkpoints} has none now."
    )  # fmt: skip
    raise Refused(
        f"{what}\nNothing was changed. Put a checkpoint back from a copy, or pass --fresh to start anew."
    )


def _then(manifest: Manifest, now: dict[str, Any]) -> dict[str, Any]:
    """An earlier release knew fewer secrets, so its arguments are hidden anew."""
    defaults = {} if manifest.started_with.get("imported") else {**_OLDER_WAYS, "reseed": True}
    then = {**now, **defaults, **manifest.started_with}
    return {**then, "args": secrets.hide_arguments(then["args"], os.environ)}


def _require_same_start(manifest: Manifest, now: dict[str, Any], settings: Settings, run: RunDir) -> None:
    if (reseed := _then(manifest, now)["reseed"]) != now["reseed"]:
        raise Refused(
            f"{run.path} was started with reseed={reseed}, which decides all its random numbers.\n"
            "Change it back, or pass --fresh to start a new run."
        )
    for what in ("seed", "args"):
        old = _then(manifest, now)[what]
        if (
            old != now[what]
            and what not in settings.allow_changes
            and not (what == "args" and manifest.forked)
        ):
            raise refuse_change(what, old, now[what], run)


def carried_on(manifest: Manifest | None, now: dict[str, Any]) -> dict[str, Any]:
    """What this attempt is started with: an older run keeps its own ways."""
    return now | {key: _then(manifest, now)[key] for key in _OLDER_WAYS} if manifest else now


def allowed_changes(manifest: Manifest, now: dict[str, Any]) -> list[str]:
    then = _then(manifest, now)
    changes = (changed(what, then[what], now[what]) for what in ("seed", "args") if then[what] != now[what])
    return [f"{each} at step {manifest.step}, as allowed." for each in changes]


def differences(manifest: Manifest, now: dict[str, Any]) -> list[str]:
    """Warnings about what has changed since the checkpoint."""
    then = _then(manifest, now)
    moved = (
        changed(label, then[key], now[key]) for key, label in _CIRCUMSTANCES.items() if then[key] != now[key]
    )
    return [f"{each}. From here on, results may differ from an uninterrupted run's." for each in moved]
