"""`resumer prune`: remove checkpoints that are no longer needed."""

from __future__ import annotations

from argparse import Namespace

from resumer.cli.output import say
from resumer.control import disk
from resumer.control.find import find_runs
from resumer.control.status import statuses
from resumer.errors import InputError
from resumer.reports import text


def main(arguments: Namespace) -> None:
    if arguments.keep < 0:
        raise InputError("--keep must be 0 or more.")
    for status in statuses(list(dict.fromkeys(run for each in arguments.runs for run in find_runs(each)))):
        folders = disk.unwanted(status, arguments.keep, everything=arguments.all)
        freed = text.size(disk.freed_by(folders))
        for folder in () if arguments.dry_run else folders:
            disk.remove(folder)
        verb, names = (
            "would remove" if arguments.dry_run else "removed",
            ", ".join(each.name for each in folders),
        )
        say(f"{status.run.path}: {f'{verb} {names}: {freed}' if folders else 'nothing to remove'}.")
