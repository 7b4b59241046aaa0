"""A ticket names one scheduler job. Its time tells a job that was superseded from a node that reads an old record."""

from __future__ import annotations

import time

from resumer.rundir.layout import token


def new() -> str:
    return f"{token()}-{time.time_ns() // 10**6}"


def is_older(ticket: str, other: str) -> bool:
    """Compare two tickets. Those of the first release have no time, and are older than all that have one."""
    return ticket.partition("-")[2] < other.partition("-")[2]
