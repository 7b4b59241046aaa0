"""Where the lead, a node's supervisor and the script's processes find each other."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass

from resumer.ipc.status_page import ENV_ATTACH, MEMORY
from resumer.rundir.layout import AttemptDir
from resumer.rundir.records import Launch

ENV_NODES = "RESUMER_ATTACH_NODES"
CLOSED = "closed"
"""A file among a node's status pages: this attempt's ranks have ended."""
SECOND_PROGRAM = "second-program"
"""A file in the attempt's folder, with the name of a program that has trained after the run's own."""


def marker_of(attempt: AttemptDir) -> str:
    """Return the value of `ENV_ATTACH`. It has the job's id, since a job that the script submits inherits it."""
    return f"{os.environ.get('SLURM_JOB_ID', '')}:{attempt.path}"


def pages_prefix(launch: Launch, node: str) -> str:
    """Return how the name of the folder for a node's status pages begins."""
    return f"pages-{launch.nonce}-{node}."


@dataclass(frozen=True)
class Meeting:
    """What a process of the script knows of its attempt."""

    attempt: AttemptDir
    launch: Launch
    pages: str

    @classmethod
    def find(cls) -> Meeting | None:
        """Return None in another job, or where the run directory or the node's supervisor cannot be seen."""
        attempt = AttemptDir.at(os.environ[ENV_ATTACH].partition(":")[2])
        launch = attempt.launch() if marker_of(attempt) == os.environ[ENV_ATTACH] else None
        if launch is None:
            return None
        prefix = pages_prefix(launch, os.environ.get("SLURMD_NODENAME", "local-0"))
        folders = glob.glob(f"{MEMORY}/resumer-{os.getuid()}-*/{glob.escape(prefix)}*")
        return cls(attempt, launch, folders[0]) if folders else None

    @property
    def is_closed(self) -> bool:
        return os.path.exists(f"{self.pages}/{CLOSED}")
