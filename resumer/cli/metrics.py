"""`resumer metrics`: print Prometheus metrics."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from pathlib import Path

from resumer.cli.output import skipped, write_output
from resumer.control.status import statuses
from resumer.errors import InputError, ResumerError
from resumer.reports import prometheus, timeline
from resumer.rundir import registry
from resumer.rundir.layout import RunDir


def main(arguments: Namespace) -> None:
    if absent := [folder for folder in arguments.folders if not os.path.isdir(folder)]:
        raise InputError(f"{absent[0]} is not a folder.")
    unreadable, samples = [], []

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
