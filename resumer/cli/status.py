"""`resumer status`: show the state of runs."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

from resumer.cli.output import print_json, say, skipped
from resumer.control.find import find_runs
from resumer.control.status import Status, statuses
from resumer.errors import InputError
from resumer.reports import status as report
from resumer.rundir import registry

WATCH_SECONDS = 2.0

WATCH_SECONDS_ON_SLURM = 5.0


def main(arguments: Namespace) -> int:
    runs = find_runs(arguments.run) if arguments.run else registry.known()
    if not arguments.run:
        registry.forget_gone()
    single = bool(arguments.run) and len(runs) == 1

    def render(found: list[Status]) -> str:
        if not found:
            return "No runs yet. `resumer init` writes a job to start from."
        return report.as_text(found[0]) if single else report.as_table(found)

    def ask() -> list[Status]:
        found = statuses(runs, None if single else skipped)
        return report.in_order(found, arguments.sort) if arguments.sort else found

    if arguments.json and arguments.watch:
        raise InputError("--watch is for people and --json for programs. Pass one of them.")
    if arguments.json:
        documents = [report.as_json(each) for each in ask()]
        print_json(documents[0] if single else documents)
    elif arguments.watch:
        _watch(map(render, _until_all_end(ask)))
    else:
        say(render(ask()))
    return 0


def _until_all_end(ask: Callable[[], list[Status]]) -> Iterator[list[Status]]:
    while True:
        yield (found := ask())
        if not (active := [each for each in found if each.active]):
            return
        on_slurm = any(each.submission and each.submission.scheduler == "slurm" for each in active)
        time.sleep(WATCH_SECONDS_ON_SLURM if on_slurm else WATCH_SECONDS)


def _watch(screens: Iterator[str]) -> None:
    if not sys.stdout.isatty():
        for screen in screens:
            say(f"{time.strftime('%F %T')}\n{screen}\n")
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for screen in screens:
            shown = Text(screen, no_wrap=True, overflow="ellipsis")
            for words, style in (
                ("running|completed", "green"),
                ("pending|paused", "yellow"),
                ("failed", "red"),
            ):
                shown.highlight_regex(rf"(?<=\s)({words})\b", style)
            live.update(shown, refresh=True)
