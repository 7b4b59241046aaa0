"""`resumer pull`: rebuild a run from its mirror."""

from __future__ import annotations

import shlex
from argparse import Namespace
from pathlib import Path

from resumer.cli.output import say
from resumer.control import mirror


def main(arguments: Namespace) -> None:
    run, job, notes = mirror.pull(arguments.url, Path(arguments.folder), arguments.step, arguments.owner)
    saved = run.saved()
    say(f"{run.path} is paused at step {saved.step if saved else 0}. Its working directory is {job.workdir}.")
    for note in notes:
        say(note)
    say(f"Go on with: resumer resume {shlex.quote(str(run.path))}")
