"""`resumer export`: write a checkpoint for other tools."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from resumer.checkpoint.format.manifest import NAME
from resumer.checkpoint.interop import load
from resumer.checkpoint.interop.export import export as write
from resumer.cli.output import say
from resumer.control.find import find_run


def main(arguments: Namespace) -> None:
    source = Path(arguments.run)
    checkpoint = load.find(
        source if (source / NAME).exists() else find_run(arguments.run).path, arguments.step
    )
    what = write(checkpoint, Path(arguments.to), arguments.object)
    say(f"Wrote {what} of step {checkpoint.manifest.step} to {arguments.to}.")
