"""Help to write a job: `resumer init`, `port` and `schema`."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from resumer.cli.output import print_json, say
from resumer.control.init import init
from resumer.job.schema import schema


def init_command(arguments: Namespace) -> None:
    """Write a job to start from."""
    job, script = init(Path(arguments.folder))
    say(f"Wrote {job} and {script}. Run them with: resumer submit {shlex.quote(str(job))}")


def port_command(arguments: Namespace) -> None:
    """Print the edit that `port: true` makes in a run's copy of the code."""
    from resumer.job.load import load, require_code
    from resumer.porting import edit
    from resumer.rundir import code_snapshot

    file = load(Path(arguments.job), arguments.set)
    require_code(file)
    job = file.members[0]
    named = job if edit.is_wanted(job) else replace(job, port=("true",))
    sys.stdout.write(edit.diff(edit.ported(named, code_snapshot.root_of(job))))


def schema_command(arguments: Namespace) -> None:
    """Print the JSON Schema of job files."""
    print_json(schema())
