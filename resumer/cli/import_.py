"""`resumer import`: start a run from another tool's checkpoint."""

from __future__ import annotations

import shlex
from argparse import Namespace
from pathlib import Path

from resumer.checkpoint.interop import adopt, importers
from resumer.cli.output import say
from resumer.control import submit
from resumer.job.load import load


def main(arguments: Namespace) -> None:
    file = load(Path(arguments.job), arguments.set)
    found = importers.read(Path(arguments.source), arguments.object)
    job = file.job
    with submit.new_runs(file) as runs:
        for run in runs:
            left_out = adopt.adopt(
                run,
                found.objects,
                job.logical_ranks or job.world_size,
                bool(job.logical_ranks),
                job.nodes.most,
            )
    say(
        f"Imported {', '.join(found.objects)} as step 0 of {job.run_dir}. Each goes to what is tracked by its name."
    )
    for note in [*found.notes, *left_out]:
        say(f"note: {note}")
    say("Not carried over: the step count, the random state and the position in the data.")
    overrides = (word for each in arguments.set for word in ("--set", each))
    say(f"Start it with: {shlex.join(['resumer', 'submit', arguments.job, *overrides])}")
