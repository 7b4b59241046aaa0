"""Help to write a job: `resumer init`, `port` and `schema`."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from pathlib import Path

from resumer.cli.output import aside, print_json, say
from resumer.control.init import init
from resumer.job.schema import schema


def init_command(arguments: Namespace) -> None:
    """Write a job to start from."""
    job, script = init(Path(arguments.folder))
    say(f"Wrote {job} and {script}. Run them with: resumer submit {shlex.quote(str(job))}")


def port_command(arguments: Namespace) -> None:
    """Print the loops that `port` holds, and the edit that it makes as their files are imported."""
    from resumer.control import port
    from resumer.job.load import load

    file = load(Path(arguments.job), arguments.set)
    found = port.find(file, local=arguments.local, tell=aside)
    aside(port.describe(found))
    sys.stdout.write(port.diff(found))


def schema_command(arguments: Namespace) -> None:
    """Print the JSON Schema of job files."""
    print_json(schema())
