"""The two sides of a scheduler: as the command sees it, and as the lead sees it from inside a job."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

from resumer.job.spec import Job
from resumer.rundir.enums import JobStatus
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Submission
from resumer.rundir.states import Answer

if TYPE_CHECKING:
    import subprocess

ENV_NODE = "RESUMER_NODE"
ENV_PATH = "RESUMER_PATH_BEFORE_SETUP"
ENV_SHELLS_SLURM = "RESUMER_SHELLS_SLURM"
"""As JSON: the Slurm variables of the shell that has submitted a local run. Only the ranks are to see them."""
NOTE_PATH = f'export {ENV_PATH}="$PATH"'

# Lines in the lead's log that tell how far a job got, after Slurm has forgotten it.
SCRIPT_STARTS = "resumer: batch script starts"
LEAD_STARTS = "resumer: lead starts"

_STALE_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "TORCHELASTIC_", "PET_", "PMI_", "PMIX_")
_STALE_NAMES = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE"),
    *(
        "RESUMER_ATTACH",
        "RESUMER_PAGE",
        "RESUMER_TERMINAL",
        "RESUMER_SALLOC",
        "RESUMER_ARGUMENTS",
        "BASH_FUNC_srun%%",
    ),
    *("RESUMER_ATTEMPT", "RESUMER_BOARD", "RESUMER_SCRATCH", ENV_NODE, ENV_PATH, ENV_SHELLS_SLURM),
}
_SITE_NAMES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}


class Scheduler(Protocol):
    def submit(
        self, job: Job, runs: Sequence[RunDir], submission: Submission, parallel: int | None = None
    ) -> list[Submission]:
        """Start a lead for each run, and return each run's submission with its job id or process.

        Does not wait for the job. Raises ResumerError if the scheduler did not take it.
        """

    def ask(self, submissions: Sequence[tuple[RunDir, Submission]]) -> list[Answer]:
        """Ask about all runs in one query to the queue. Never raises."""

    def signal(self, submission: Submission, name: str) -> None:
        """Send the lead a signal, such as USR2. Never raises."""

    def withdraw(self, run: RunDir, submission: Submission) -> None:
        """Take the job away from the scheduler. Idempotent, and does not wait."""


class Allocation(Protocol):
    job_id: str | None
    nodes: int

    def launch(self, arguments: Sequence[str]) -> list[subprocess.Popen[bytes]]:
        """Run Python with these arguments once per node. What is written to every stdin reaches every node."""

    def node_names(self) -> list[str]:
        """Return the nodes' names in any order: Slurm may number the tasks by topology."""

    def end(self, *, completed: bool) -> None:
        """Let the jobs that depend on this one see how the run has ended, just before the lead does. Never raises."""

    def status(self) -> JobStatus: ...

    def gpu_model(self) -> str | None:
        """Return the type of the job's GPUs, if it has a name, and is the same for all."""

    def moves_to_same_gpus(self) -> bool:
        """Hand the run to a new job if it has trained on another model of GPU. Return whether it has gone."""

    def due(self) -> bool:
        """Return whether the time-limit warning is due. Cheap enough to call in a loop."""

    def grace(self) -> tuple[float | None, str]:
        """Return the least time that the job may get to stop, and how to get more."""

    def requeue(self, exclude: Sequence[str]) -> Literal["here", "queued", "cancelled"]:
        """Arrange the next attempt. Idempotent. It may end this job at once, so record everything first."""

    def can_spare(self, nodes: Sequence[str]) -> bool:
        """Return whether the job could still run without these nodes."""


def lead_command(ticket: str, runs: Sequence[RunDir]) -> list[str]:
    return [sys.executable, "-m", "resumer.supervisor", ticket, *(str(run.path) for run in runs)]


def clean_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return this process's variables, less those that describe a job that it may itself be running in."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _SITE_NAMES or not (name.startswith(_STALE_PREFIXES) or name in _STALE_NAMES)
    } | dict(extra or {})


def shells_slurm() -> dict[str, str]:
    """Pack the variables of the Slurm task that this process runs in, if it does, for a local run's ranks."""
    if "SLURM_PROCID" not in os.environ:
        return {}
    names = os.environ.keys() - _SITE_NAMES
    return {
        ENV_SHELLS_SLURM: json.dumps({name: os.environ[name] for name in names if name.startswith("SLURM")})
    }
