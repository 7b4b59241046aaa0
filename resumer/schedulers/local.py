"""This machine as a scheduler: the lead is a child of the command, and each "node" a child of the lead."""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from resumer.ipc import network, processes
from resumer.job import gpus, secrets
from resumer.job.spec import Job
from resumer.rundir import files, presence
from resumer.rundir.enums import JobStatus, QueueState
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Submission
from resumer.rundir.states import Answer
from resumer.schedulers.base import (
    ENV_NODE,
    ENV_SHELLS_SLURM,
    NOTE_PATH,
    clean_environment,
    lead_command,
    shells_slurm,
)
from resumer.schedulers.slurm.options import step_command

ENV_SALLOC = "RESUMER_SALLOC"
"""As JSON: the variables of the user's allocation, in which a replay starts its nodes."""


def nodes_of_salloc() -> int:
    """Return how many nodes the allocation has that this command runs in."""
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 0)) if "SLURM_JOB_ID" in os.environ else 0


def salloc_for(job: Job) -> dict[str, str]:
    """Return the variable that has a local lead use the user's allocation, if that is large enough."""
    if nodes_of_salloc() < job.nodes.most:
        return {}
    kept = {name: os.environ[name] for name in ("SLURM_JOB_ID", "SLURM_JOB_NUM_NODES")}
    return {ENV_SALLOC: json.dumps(kept), ENV_SHELLS_SLURM: "{}"}


def _hold_stop_signals() -> None:
    """Blocked signals wait through `exec`, so none is lost or fatal before the child has its handlers."""
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)


def _prepare_lead() -> None:
    _hold_stop_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    processes.signal_on_parent_death(signal.SIGHUP)


class Local:
    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        """`env` has further variables for the lead."""
        self._env = dict(env or {})
        self.lead: subprocess.Popen[bytes] | None = None

    def submit(
        self, job: Job, runs: Sequence[RunDir], submission: Submission, parallel: int | None = None
    ) -> list[Submission]:
        (run,) = runs
        with run.lead_log.open("ab") as log:
            self.lead = subprocess.Popen(
                lead_command(submission.ticket, runs),
                cwd=job.workdir,
                env=clean_environment(secrets.among(job.env) | shells_slurm() | self._env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches the command alone, which asks for a pause.
                preexec_fn=_prepare_lead,
            )
        return [replace(submission, process=presence.of(self.lead.pid), handed_over=True)]

    def ask(self, submissions: Sequence[tuple[RunDir, Submission]]) -> list[Answer]:
        return [self._answer(run, submission) for run, submission in submissions]

    @staticmethod
    def _answer(run: RunDir, submission: Submission) -> Answer:
        if presence.alive(run, submission.process):
            return (
                Answer(QueueState.RUNNING)
                if submission.handed_over
                else Answer(QueueState.QUEUED, "its turn")
            )
        last_words = files.tail(run.lead_log, 1000).strip()
        return Answer(QueueState.ENDED, f"the process that carried the run was killed.\n{last_words}".strip())

    def signal(self, submission: Submission, name: str) -> None:
        """Do nothing: a lead on this machine sees a request at once."""

    def withdraw(self, run: RunDir, submission: Submission) -> None:
        """Do nothing: there is no queue here, and the lead reads the request by itself."""


class LocalAllocation:
    job_id: str | None = None

    def __init__(self, job: Job) -> None:
        self.job = job
        self.nodes = job.nodes.most
        self.started = time.monotonic()

    def launch(self, arguments: Sequence[str]) -> list[subprocess.Popen[bytes]]:
        command = [sys.executable, *arguments]
        environments = [self._environment(node) for node in range(self.nodes)]
        if ENV_SALLOC in os.environ:
            srun, *words = step_command(self.job, self.nodes, arguments)
            command = [srun, "--overlap", *words]
            environments = [json.loads(os.environ[ENV_SALLOC])]
        if self.job.setup and not self.job.command:
            # The supervisor's stdin and stdout are its line to the lead: keep them from the setup lines.
            script = "\n".join(["set -e", NOTE_PATH, "{ :", *self.job.setup, "} </dev/null >&2", 'exec "$@"'])
            command = ["bash", "-c", script, "setup", *command]
        return [
            subprocess.Popen(
                command,
                env=os.environ | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                preexec_fn=None if ENV_SALLOC in os.environ else _hold_stop_signals,
            )
            for env in environments
        ]

    def _environment(self, node: int) -> dict[str, str]:
        env = {ENV_NODE: str(node), network.GLOO: "lo", network.NCCL: "lo"}
        if per_node := gpus.per_node(self.job):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            devices = visible.split(",") if visible else list(map(str, range(self.nodes * per_node)))
            env["CUDA_VISIBLE_DEVICES"] = ",".join(devices[node * per_node : (node + 1) * per_node])
        return env

    def status(self) -> JobStatus:
        return JobStatus.NEAR_LIMIT if self.due() else JobStatus.RUNNING

    def gpu_model(self) -> None:
        return None

    def moves_to_same_gpus(self) -> bool:
        return False

    def due(self) -> bool:
        return time.monotonic() - self.started >= (self.job.time or math.inf) - self.job.preemption.warning

    def grace(self) -> tuple[float | None, str]:
        return None, ""  # Nothing here kills a job that is slow to stop.

    def requeue(self, exclude: Sequence[str]) -> Literal["here"]:
        self.started = time.monotonic()
        return "here"

    def node_names(self) -> list[str]:
        return [f"local-{index}" for index in range(self.nodes)]

    def end(self, *, completed: bool) -> None:
        pass

    def can_spare(self, nodes: Sequence[str]) -> bool:
        return False
