"""`resumer port`: print the edit that `port: true` makes in a run's copy of the code."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from resumer.job.load import load, require_code
from resumer.porting import edit
from resumer.rundir import code_snapshot


def main(arguments: Namespace) -> None:
    file = load(Path(arguments.job), arguments.set)
    require_code(file)
    job = file.members[0]
    named = job if edit.is_wanted(job) else replace(job, port=("true",))
    sys.stdout.write(edit.diff(edit.ported(named, code_snapshot.root_of(job))))
