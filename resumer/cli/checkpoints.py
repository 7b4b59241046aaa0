"""`resumer checkpoints`: list and check a run's checkpoints."""

from __future__ import annotations

import time
from argparse import Namespace
from typing import Any

from resumer.cli.output import print_json, say
from resumer.control.find import find_run
from resumer.errors import Damaged
from resumer.reports import text


def main(arguments: Namespace) -> int:
    from resumer.checkpoint import check, retention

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
    else:
        cells = [
            [
                *(row["step"], row["world_size"], row["bytes"] and text.size(row["bytes"])),
                row["time"] and time.strftime("%F %T", time.localtime(row["time"])),
                f"damaged: {row['problem']}" if row["problem"] else "whole" if row["checked"] else "complete",
                "best" * row["best"],
            ]
            for row in rows
        ]
        say(
            text.table(["STEP", "RANKS", "SIZE", "SAVED", "STATE", ""], cells)
            if rows
            else "No checkpoints yet."
        )
    return int(arguments.check and not all(row["ok"] for row in rows))
