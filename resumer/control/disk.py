"""What a run holds on disk, and `resumer prune`, which frees it. Only checkpoints that resumer wrote are removed."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from resumer.checkpoint import check, retention
from resumer.checkpoint.format.folder import DiskFolder
from resumer.control.status import Status
from resumer.errors import Damaged
from resumer.rundir import files
from resumer.rundir.layout import RunDir, token
from resumer.rundir.records import Settings


def held(run: RunDir) -> int:
    """Bytes of checkpoints. A file that several link to counts once."""
    return sum({facts.st_ino: facts.st_size for facts in _files([run.checkpoints])}.values())


def freed_by(folders: Iterable[Path]) -> int:
    """Return the bytes that removing these would free.

    A file stays while a checkpoint that is kept, or a fork, links to it.
    """
    found = _files(folders)
    links = Counter(facts.st_ino for facts in found)
    return sum(
        {facts.st_ino: facts.st_size for facts in found if links[facts.st_ino] >= facts.st_nlink}.values()
    )


def unwanted(status: Status, keep: int, *, everything: bool) -> list[Path]:
    """Return the checkpoints that `prune` removes.

    `keep` counts checkpoints whose every byte holds. The newest finite one stays beside those.

    `everything`: the best and the milestones may go too.
    """
    run = status.run
    found = check.candidates(status.run.checkpoints)
    rules = retention.rules_now(run) if status.active else Settings()
    evaluating = retention.held_for_evaluation(run, (folder.step for folder in found), rules)
    ours = {
        step: manifest
        for step, manifest in retention.manifests_of(run).items()
        if manifest.run_id == status.identity.id
    }
    checked = (folder.step for folder in found if folder.step in ours and _is_whole(folder))
    whole = list(itertools.islice(checked, max(keep, status.active)))
    kept = {*whole, *evaluating}
    if whole and all(ours[step].not_finite for step in whole):
        kept.update(itertools.islice((step for step in checked if not ours[step].not_finite), 1))
    if not everything:
        kept |= retention.kept_on_purpose(ours, retention.rules_now(run))
    folders = [folder.path for folder in reversed(found) if folder.step in ours and folder.step not in kept]
    # With no whole checkpoint, a damaged one may be all that is left of the run.
    folders = folders if whole or not keep else []
    left_over = ["damaged-step-.*"] * bool(whole or not keep) + ["end-of-loop-[0-9]+"] * (
        not kept and not keep
    )
    for name in sorted(files.folders(run.checkpoints)):
        if left_over and re.fullmatch("|".join(left_over), name) and check.is_ours(run.checkpoints / name):
            folders.append(run.checkpoints / name)
    folders = [folder for folder in folders if not check.other_files(folder)]
    drafts = r"\.pruned-[0-9a-f]{12}" + ("" if status.active else r"|\.attempt-[0-9]+")
    return folders + [
        run.checkpoints / name for name in files.folders(run.checkpoints) if re.fullmatch(drafts, name)
    ]


def remove(folder: Path) -> None:
    """Remove a checkpoint. It is renamed first, so that no half-removed one can be found."""
    with contextlib.suppress(FileNotFoundError):  # An active run prunes too.
        shutil.rmtree(folder.rename(folder.with_name(f".pruned-{token()}")))


def _is_whole(candidate: DiskFolder) -> bool:
    try:
        check.check_bytes(candidate, candidate.manifest().files)
    except Damaged:
        return False
    return True


def _files(folders: Iterable[Path]) -> list[os.stat_result]:
    found = []
    for parent, _, names in (level for folder in folders for level in os.walk(folder)):
        with contextlib.suppress(FileNotFoundError):
            found += [os.lstat(os.path.join(parent, name)) for name in names]
    return found
