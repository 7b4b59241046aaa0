"""`resumer preempt`: save, requeue and resume, as a drill."""

from __future__ import annotations

from argparse import Namespace

from resumer.cli.output import say_states
from resumer.control import requests
from resumer.control.find import find_runs
from resumer.rundir.enums import RunState


def main(arguments: Namespace) -> int:
    statuses = requests.preempt(find_runs(arguments.run))
    say_states(statuses, active="preempted")
    return int(any(status.state == RunState.FAILED for status in statuses))
