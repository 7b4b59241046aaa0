"""`resumer pause`: save, stop and give the nodes back."""

from __future__ import annotations

from argparse import Namespace

from resumer.cli.output import say_states
from resumer.control import requests
from resumer.control.find import find_runs


def main(arguments: Namespace) -> int:
    return say_states(requests.pause(find_runs(arguments.run)))
