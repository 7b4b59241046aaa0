"""Look after a run's checkpoints: `resumer checkpoints` and `prune`."""

from __future__ import annotations

import time
from argparse import Namespace
from typing import Any

from resumer.checkpoint import check, retention
from resumer.cli.output import print_json, say
from resumer.control import disk
from resumer.control.find import find_run, find_runs
from resumer.control.status import statuses
from resumer.errors import Damaged, InputError
from resumer.reports import text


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
        folders = disk.unwanted(status, arguments.keep, everything=arguments.all)
        freed = text.size(disk.freed_by(folders))
        if not arguments.dry_run:
            for folder in folders:
                disk.remove(folder)
        verb = "would remove" if arguments.dry_run else "removed"
        names = ", ".join(folder.name for folder in folders)
        what = f"{verb} {names}: {freed}" if folders else "nothing to remove"
        say(f"{status.run.path}: {what}.")
