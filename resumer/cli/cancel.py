"""`resumer cancel`: stop a run for good."""

from __future__ import annotations

from argparse import Namespace

from resumer.cli.output import say, say_states
from resumer.control import requests
from resumer.control.find import find_runs


def main(arguments: Namespace) -> int:
    runs = find_runs(arguments.run)
    for run in runs:
        say(f"Cancelling {run.path}")
    return say_states(requests.cancel(runs))
