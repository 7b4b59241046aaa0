"""`resumer report`: show where the time of runs went."""

from __future__ import annotations

import time
from argparse import Namespace

from resumer.cli.output import aside, print_json, say, write_output
from resumer.control.find import find_runs
from resumer.control.status import statuses
from resumer.reports import text, timeline


def main(arguments: Namespace) -> None:
    found = statuses(list(dict.fromkeys(run for each in arguments.runs for run in find_runs(each))))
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
        rows = [
            [
                *(
                    each["name"],
                    text.span(each["wall_seconds"]),
                    each["goodput"] and f"{each['goodput']:.1%}",
                ),
                *(text.span(seconds) if seconds else "" for seconds in each["seconds"].values()),
                f"{each['proved_resumes']} of {each['resumes']}" if each["resumes"] else "",
            ]
            for each in accounts
        ]
        say(text.table(["NAME", "WALL", "GOODPUT", *map(str.upper, timeline.KINDS), "RESUMES PROVED"], rows))
