"""Show runs: `resumer status`, `logs`, `report` and `metrics`."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from resumer.control.find import find_run, find_runs
from resumer.control.status import SparingSlurm, Status, statuses
from resumer.errors import InputError, ResumerError
from resumer.reports import prometheus, text, timeline
from resumer.reports import status as report
from resumer.reports.text import aside, print_json, say
from resumer.rundir import files, registry, states
from resumer.rundir.layout import RunDir
from resumer.rundir.logs import LogReader

WATCH_SECONDS = 2.0
ASK_SLURM_SECONDS = 30.0


def status_command(arguments: Namespace) -> int:
    """Show the state of runs."""
    runs = find_runs(arguments.run) if arguments.run else registry.known()
    if not arguments.run:
        registry.forget_gone()
    single = bool(arguments.run) and len(runs) == 1

    slurm = SparingSlurm(ASK_SLURM_SECONDS) if arguments.watch else None

    def render(found: list[Status]) -> str:
        if not found:
            return "No runs yet. `resumer init` writes a job to start from."
        return report.as_text(found[0]) if single else report.as_table(found)

    def ask() -> list[Status]:
        found = statuses(runs, None if single else _warn_skipped, slurm)
        return report.in_order(found, arguments.sort) if arguments.sort else found

    if arguments.json and arguments.watch:
        raise InputError("--watch is for people and --json for programs. Pass one of them.")
    if arguments.json:
        documents = [report.as_json(status) for status in ask()]
        print_json(documents[0] if single else documents)
    elif arguments.watch:
        _watch(map(render, _until_all_end(ask)))
    else:
        say(render(ask()))
    return 0


def _until_all_end(ask: Callable[[], list[Status]]) -> Iterator[list[Status]]:
    while True:
        found = ask()
        yield found
        if not any(status.active for status in found):
            return
        time.sleep(WATCH_SECONDS)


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


def logs_command(arguments: Namespace) -> int:
    """Print a rank's output."""
    run = find_run(arguments.run)
    numbers = run.attempt_numbers()
    last = run.last_record()
    if arguments.attempt is not None and arguments.attempt not in numbers:
        raise InputError(f"there is no attempt {arguments.attempt}: the run has had {len(numbers)}.")
    known = any(run.attempt(number).rank_log(arguments.rank).exists() for number in numbers)
    if arguments.rank < 0 or (last and arguments.rank >= last.processes and not known):
        raise InputError(
            f"there is no rank {arguments.rank}: the run has ranks 0 to {last.processes - 1 if last else 0}."
        )
    reader = LogReader(run, arguments.rank, arguments.attempt or 1, arguments.attempt)
    asked_at = 0.0
    active = arguments.follow
    slurm = SparingSlurm(ASK_SLURM_SECONDS) if active else None
    while True:
        is_due = time.monotonic() - asked_at > WATCH_SECONDS
        if active and (is_due or states.settled(run.submission(), run.last_record())):
            asked_at = time.monotonic()
            active = statuses([run], slurm=slurm)[0].active
        for output in reader.read():
            sys.stdout.write(output)
        sys.stdout.flush()
        if not active or (reader.last and reader.number > reader.last):
            break
        time.sleep(0.2)
    if not run.attempt_numbers():
        aside(f"No attempt has started.\n{files.tail(run.lead_log)}".strip())
    return 0


def report_command(arguments: Namespace) -> None:
    """Show where the time of runs went."""
    found = statuses(list(dict.fromkeys(run for name in arguments.runs for run in find_runs(name))))
    accounts = [timeline.account(status, time.time()) for status in found]
    if arguments.output:
        _write_output(
            arguments.output, timeline.page(list(zip(accounts, map(timeline.curves, found), strict=True)))
        )
        aside(f"Wrote {arguments.output}.")
    if arguments.json:
        print_json(accounts)
    elif not arguments.output:
        header = ["NAME", "WALL", "GOODPUT", *map(str.upper, timeline.KINDS), "RESUMES PROVED"]
        say(text.table(header, list(map(_report_row, accounts))))


def _report_row(account: dict[str, Any]) -> list[object]:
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
        _warn_skipped(run, error)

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
        _write_output(arguments.output, output)
    else:
        print(output, end="")


def _warn_skipped(run: RunDir, error: Exception) -> None:
    aside(f"warning: skipping {run.path}: {error}")


def _write_output(name: str, content: str) -> None:
    path = Path(os.path.realpath(name))
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"--output {name} is not a plain file in a folder that exists.")
    files.replace(path, content)
