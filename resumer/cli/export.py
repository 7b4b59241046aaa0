"""`resumer export`: write a checkpoint for other tools."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from resumer.checkpoint.format.manifest import NAME
from resumer.checkpoint.interop import load
from resumer.checkpoint.interop.export import export as write
from resumer.cli.output import aside, say
from resumer.control.find import find_run
from resumer.control.status import status_of


def main(arguments: Namespace) -> None:
    source = Path(arguments.run)
    run = None if (source / NAME).exists() else find_run(arguments.run)
    checkpoint = load.find(run.path if run else source, arguments.step)
    what, step = write(checkpoint, Path(arguments.to), arguments.object), checkpoint.manifest.step
    say(f"Wrote {what} of step {step} to {arguments.to}.")
    if run and arguments.step is None and (reached := status_of(run).step) > step:
        aside(f"warning: the run reached step {reached}, but its newest checkpoint is of step {step}.")
