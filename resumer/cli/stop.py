"""Stop runs: `resumer pause`, `cancel` and `preempt`."""

from __future__ import annotations

from argparse import Namespace

from resumer.cli.output import say, say_states
from resumer.control import requests
from resumer.control.find import find_runs
from resumer.rundir.enums import RunState


def pause_command(arguments: Namespace) -> int:
    """Have runs save, stop and give their nodes back."""
    return say_states(requests.pause(find_runs(arguments.run)))


def cancel_command(arguments: Namespace) -> int:
    """Stop runs for good."""
    runs = find_runs(arguments.run)
    for run in runs:
        say(f"Cancelling {run.path}")
    return say_states(requests.cancel(runs))


def preempt_command(arguments: Namespace) -> int:
    """Have runs save, requeue and resume, as a drill."""
    statuses = requests.preempt(find_runs(arguments.run))
    say_states(statuses, active="preempted")
    return int(any(status.state == RunState.FAILED for status in statuses))
