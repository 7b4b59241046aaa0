"""`resumer logs`: print a rank's output."""

from __future__ import annotations

import sys
import time
from argparse import Namespace

from resumer.cli.output import aside
from resumer.cli.status import WATCH_SECONDS_ON_SLURM
from resumer.control.find import find_run
from resumer.control.status import status_of
from resumer.errors import InputError
from resumer.rundir import files, states
from resumer.rundir.logs import LogReader


def main(arguments: Namespace) -> int:
    run = find_run(arguments.run)
    numbers, last = run.attempt_numbers(), run.last_record()
    if arguments.attempt is not None and arguments.attempt not in numbers:
        raise InputError(f"there is no attempt {arguments.attempt}: the run has had {len(numbers)}.")
    known = any(run.attempt(number).rank_log(arguments.rank).exists() for number in numbers)
    if arguments.rank < 0 or (last and arguments.rank >= last.processes and not known):
        raise InputError(
            f"there is no rank {arguments.rank}: the run has ranks 0 to {last.processes - 1 if last else 0}."
        )
    reader = LogReader(run, arguments.rank, arguments.attempt or 1, arguments.attempt)
    asked, active = 0.0, arguments.follow
    while True:
        if active and (
            time.monotonic() - asked > WATCH_SECONDS_ON_SLURM
            or states.settled(run.submission(), run.last_record())
        ):
            asked, active = time.monotonic(), status_of(run).active
        for output in reader.read():
            sys.stdout.write(output)
        sys.stdout.flush()
        if not active or (reader.last and reader.number > reader.last):
            break
        time.sleep(0.2)
    if not run.attempt_numbers():
        aside(f"No attempt has started.\n{files.tail(run.lead_log)}".strip())
    return 0
