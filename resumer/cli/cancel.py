"""`resumer cancel`: stop a run for good."""

from __future__ import annotations

from argparse import Namespace

from resumer.cli.output import say_states
from resumer.control import requests
from resumer.control.find import find_runs


def main(arguments: Namespace) -> int:
    return say_states(requests.cancel(find_runs(arguments.run)))
