"""Account for the time of runs: `resumer report` and `metrics`."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from resumer.cli.output import aside, print_json, say, skipped, write_output
from resumer.control.find import find_runs
from resumer.control.status import statuses
from resumer.errors import InputError, ResumerError
from resumer.reports import prometheus, text, timeline
from resumer.rundir import registry
from resumer.rundir.layout import RunDir


def report_command(arguments: Namespace) -> None:
    """Show where the time of runs went."""
    found = statuses(list(dict.fromkeys(run for name in arguments.runs for run in find_runs(name))))
    accounts = [timeline.account(status, time.time()) for status in found]
    if arguments.output:
        from resumer.reports import page  # Jinja is slow to import.

        write_output(
            arguments.output, page.page(list(zip(accounts, map(timeline.curves, found), strict=True)))
        )
        aside(f"Wrote {arguments.output}.")
    if arguments.json:
        print_json(accounts)
    elif not arguments.output:
        header = ["NAME", "WALL", "GOODPUT", *map(str.upper, timeline.KINDS), "RESUMES PROVED"]
        say(text.table(header, list(map(_cells, accounts))))


def _cells(account: dict[str, Any]) -> list[object]:
    return [
        account["name"],
        text.span(account["wall_seconds"]),
        account["goodput"] and f"{account['goodput']:.1%}",
        *(text.span(seconds) if seconds else "" for seconds in account["seconds"].values()),
        f"{account['proved_resumes']} of {account['resumes']}" if account["resumes"] else "",
    ]


def metrics_command(arguments: Namespace) -> None:
    """Print Prometheus metrics."""
    if absent := [folder for folder in arguments.folders if not os.path.isdir(folder)]:
        raise InputError(f"{absent[0]} is not a folder.")
    unreadable = []
    samples = []

    def skip(run: RunDir, error: Exception) -> None:
        unreadable.append(run)
        skipped(run, error)

    runs = dict.fromkeys(
        run for folder in arguments.folders for run in registry.under(Path(folder).resolve())
    )
    for status in statuses(list(runs), skip):
        try:
            samples += prometheus.samples(status, timeline.account(status, time.time()))
        except (ResumerError, OSError) as error:
            skip(status.run, error)
    output = prometheus.exposition(samples, len(unreadable))
    if arguments.output:
        write_output(arguments.output, output)
    else:
        print(output, end="")
