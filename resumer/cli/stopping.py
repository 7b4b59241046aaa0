"""pause, cancel and preempt. Each returns once it has taken effect."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from resumer.cli.output import say
from resumer.control import requests
from resumer.control.find import find_runs
from resumer.control.status import Status


def pause(arguments: Namespace) -> int:
    return _tell(requests.pause(find_runs(arguments.run)))


def cancel(arguments: Namespace) -> int:
    return _tell(requests.cancel(find_runs(arguments.run)))


def preempt(arguments: Namespace) -> int:
    statuses = requests.preempt(find_runs(arguments.run))
    _tell(statuses, active="preempted")
    return int(any(status.state == "failed" for status in statuses))


def _tell(statuses: Sequence[Status], active: str = "") -> int:
    for status in statuses:
        saved = f" Its newest checkpoint is of step {status.saved.step}." if status.saved else ""
        say(f"{status.identity.name}: {active if status.active else status.state}.{saved}")
    return 0
