"""Look after checkpoints: `resumer checkpoints`, and `prune`, which removes only those that resumer wrote."""

from __future__ import annotations

import contextlib
import itertools
import re
import shutil
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from resumer.checkpoint import check, retention
from resumer.checkpoint.format.manifest import DiskFolder
from resumer.control.find import find_run, find_runs
from resumer.control.status import Status, statuses
from resumer.errors import Damaged, InputError
from resumer.reports import text
from resumer.reports.text import print_json, say
from resumer.rundir import files
from resumer.rundir.layout import token
from resumer.rundir.records import Settings


def checkpoints_command(arguments: Namespace) -> int:
    """List a run's checkpoints, and check them."""
    run = find_run(arguments.run)
    rows: list[dict[str, Any]] = []
    best = retention.best_of(run)
    for candidate in reversed(check.candidates(run.checkpoints)):
        row = {
            "step": candidate.step,
            "path": str(candidate.path),
            "best": best is not None and best.step == candidate.step,
            **dict.fromkeys(("world_size", "bytes", "time")),
        }
        try:
            manifest = candidate.manifest()
            row |= {"world_size": manifest.world_size, "bytes": manifest.size, "time": manifest.created}
            check.check_sizes(candidate.path, manifest.files)
            if arguments.check:
                check.check_bytes(candidate, manifest.files)
            rows.append({**row, "ok": True, "checked": arguments.check, "problem": None})
        except Damaged as problem:
            if candidate.path.exists():  # Otherwise it was pruned just now.
                rows.append({**row, "ok": False, "checked": arguments.check, "problem": str(problem)})
    if arguments.json:
        print_json(rows)
    elif rows:
        say(text.table(["STEP", "RANKS", "SIZE", "SAVED", "STATE", ""], list(map(_cells, rows))))
    else:
        say("No checkpoints yet.")
    return int(arguments.check and not all(row["ok"] for row in rows))


def _cells(row: dict[str, Any]) -> list[object]:
    state = "whole" if row["checked"] else "complete"
    return [
        row["step"],
        row["world_size"],
        row["bytes"] and text.size(row["bytes"]),
        row["time"] and time.strftime("%F %T", time.localtime(row["time"])),
        f"damaged: {row['problem']}" if row["problem"] else state,
        "best" if row["best"] else "",
    ]


def prune_command(arguments: Namespace) -> None:
    """Remove checkpoints that are no longer needed."""
    if arguments.keep < 0:
        raise InputError("--keep must be 0 or more.")
    for status in statuses(list(dict.fromkeys(run for name in arguments.runs for run in find_runs(name)))):
        folders = _unwanted(status, arguments.keep, everything=arguments.all)
        freed = text.size(check.bytes_freed_by(folders))
        if not arguments.dry_run:
            for folder in folders:
                _remove(folder)
        verb = "would remove" if arguments.dry_run else "removed"
        names = ", ".join(folder.name for folder in folders)
        what = f"{verb} {names}: {freed}" if folders else "nothing to remove"
        say(f"{status.run.path}: {what}.")


def _unwanted(status: Status, keep: int, *, everything: bool) -> list[Path]:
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
    folders = []
    if whole or not keep:  # With no whole checkpoint, a damaged one may be all that is left of the run.
        folders = [folder.path for folder in reversed(found) if folder.step in ours.keys() - kept]
        left_over = "damaged-step-.*" if kept or keep else "damaged-step-.*|end-of-loop-[0-9]+"
        for name in sorted(files.folders(run.checkpoints)):
            if re.fullmatch(left_over, name) and check.is_ours(run.checkpoints / name):
                folders.append(run.checkpoints / name)
    folders = [folder for folder in folders if not check.other_files(folder)]
    drafts = r"\.pruned-[0-9a-f]{12}" + ("" if status.active else r"|\.attempt-[0-9]+")
    return folders + [
        run.checkpoints / name for name in files.folders(run.checkpoints) if re.fullmatch(drafts, name)
    ]


def _remove(folder: Path) -> None:
    """Remove a checkpoint. It is renamed first, so that no half-removed one can be found."""
    with contextlib.suppress(FileNotFoundError):  # An active run prunes too.
        shutil.rmtree(folder.rename(folder.with_name(f".pruned-{token()}")))


def _is_whole(candidate: DiskFolder) -> bool:
    try:
        check.check_bytes(candidate, candidate.manifest().files)
    except Damaged:
        return False
    return True
