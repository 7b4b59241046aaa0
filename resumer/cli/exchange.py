"""Exchange checkpoints with other tools: `resumer export` and `import`. Only these two commands import torch."""

from __future__ import annotations

import shlex
from argparse import Namespace
from pathlib import Path

from resumer.checkpoint.format.manifest import NAME
from resumer.checkpoint.interop import importers
from resumer.checkpoint.interop.export import export
from resumer.checkpoint.interop.load import find as find_checkpoint
from resumer.control import submit
from resumer.control.find import find_run
from resumer.control.status import status_of
from resumer.job.load import load
from resumer.reports.text import aside, say


def export_command(arguments: Namespace) -> None:
    """Write a checkpoint for other tools."""
    source = Path(arguments.run)
    run = None if (source / NAME).exists() else find_run(arguments.run)
    checkpoint = find_checkpoint(run.path if run else source, arguments.step)
    what = export(checkpoint, Path(arguments.to), arguments.object)
    step = checkpoint.manifest.step
    say(f"Wrote {what} of step {step} to {arguments.to}.")
    if run and arguments.step is None and (reached := status_of(run).step) > step:
        aside(f"warning: the run reached step {reached}, but its newest checkpoint is of step {step}.")


def import_command(arguments: Namespace) -> None:
    """Start a run from another tool's checkpoint."""
    file = load(Path(arguments.job), arguments.set)
    imported = importers.read(Path(arguments.source), arguments.object)
    job = file.job
    with submit.new_runs(file) as runs:
        for run in runs:
            left_out = importers.adopt(
                run,
                imported.objects,
                job.logical_ranks or job.world_size,
                bool(job.logical_ranks),
                job.nodes.most,
            )
    say(
        f"Imported {', '.join(imported.objects)} as step 0 of {job.run_dir}. Each goes to what is tracked by its name."
    )
    for note in [*imported.notes, *left_out]:
        say(f"note: {note}")
    say("Not carried over: the step count, the random state and the position in the data.")
    overrides = (word for override in arguments.set for word in ("--set", override))
    say(f"Start it with: {shlex.join(['resumer', 'submit', arguments.job, *overrides])}")
