"""`resumer init`: write a job to start from."""

from __future__ import annotations

import shlex
from argparse import Namespace
from pathlib import Path

from resumer.cli.output import say


def main(arguments: Namespace) -> None:
    from resumer.control.init import init

    job, script = init(Path(arguments.folder))
    say(f"Wrote {job} and {script}. Run them with: resumer submit {shlex.quote(str(job))}")
