"""Start, watch and cancel the jobs of `after_checkpoint`. The lead does, and after its end a command that waits."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import replace

from resumer.checkpoint import check
from resumer.errors import ResumerError
from resumer.job import secrets
from resumer.job.spec import Job
from resumer.job.values import Nodes
from resumer.rundir import evaluations, files, presence
from resumer.rundir.evaluations import MOST_TRIES, Carrier, Evaluation, Stage
from resumer.rundir.layout import RunDir
from resumer.schedulers.base import NOTE_PATH, clean_environment
from resumer.schedulers.slurm import commands

_OF_THE_TRAINING = (
    *("dependency", "begin", "array", "exclusive", "nodelist"),
    *("gres", "gpus", "gpus-per-task", "tres-per-task", "cpus-per-gpu"),
)
"""The options of sbatch that an evaluation does not inherit."""
_MEMORY = {"mem-per-cpu", "mem-per-gpu"}


class Dispatcher:
    def __init__(self, job: Job, run: RunDir, *, on_slurm: bool) -> None:
        self._job = job
        self._run = run
        self._on_slurm = on_slurm
        self._settled: set[int] = set()
        self._children: list[subprocess.Popen[bytes]] = []

    def dispatch(self, *, look_for_lost: bool = True) -> int:
        """Start the evaluations that are due, and return how many are open. `look_for_lost` may ask Slurm."""
        run = self._run
        wanted = self._job.after_checkpoint
        self._children = [child for child in self._children if child.poll() is None]
        known = set(evaluations.steps_of(run))
        found = (evaluations.read(run, step) or Evaluation(step) for step in sorted(known - self._settled))
        open_ = [evaluation for evaluation in found if evaluation.stage == Stage.OPEN]
        self._settled = known - {evaluation.step for evaluation in open_}
        for step in _lost(run, [evaluation.step for evaluation in open_]) if look_for_lost else ():
            self._start_again(step)
        if not (wanted.script and wanted.every):
            return len(open_)
        saved = {folder.step for folder in check.candidates(run.checkpoints)}
        due = [step for step in sorted(saved - known) if evaluations.holds(run, step, wanted.every)]
        for step in due:
            if len(open_) >= wanted.backlog:
                error = (
                    f"the backlog was full, with {len(open_)} jobs. Raise after_checkpoint.every or .backlog."
                )
                evaluations.write(run, Evaluation(step, Stage.DROPPED, error=error))
            else:
                open_.append(Evaluation(step))
                self._start(open_[-1])
        return len(open_)

    def is_mirroring(self) -> bool:
        """Return whether a job may still be sending its result to the mirror. This may ask Slurm."""
        steps = evaluations.steps_of(self._run) if self._job.mirror else []
        return _lost(self._run, steps) != steps

    def _start_again(self, step: int) -> None:
        evaluation = evaluations.read(self._run, step) or Evaluation(step)
        if evaluation.stage == Stage.OPEN:  # It may have ended well just now.
            error = evaluation.error or "its job was lost."
            self._start(replace(evaluation, failures=evaluation.failures + 1, error=error))

    def _start(self, evaluation: Evaluation) -> None:
        if evaluation.failures >= MOST_TRIES:
            evaluations.write(self._run, replace(evaluation, stage=Stage.FAILED))
            return
        evaluations.write(self._run, evaluation)
        folder = evaluations.folder_of(self._run, evaluation.step)
        command = [
            sys.executable,
            "-m",
            "resumer.supervisor.evaluation",
            str(self._run.path),
            self._run.identity().id,
            str(evaluation.step),
        ]
        start = self._submit if self._on_slurm else self._spawn
        try:
            carrier = start(command, evaluation.step)
        except (ResumerError, OSError) as error:
            evaluations.write(self._run, replace(evaluation, error=str(error)))
            return
        files.write_record(folder / "job.json", carrier)

    def _submit(self, command: list[str], step: int) -> Carrier:
        from resumer.schedulers.slurm.batch import Batch  # submitit is slow to import

        job = self._job
        wanted = self._job.after_checkpoint
        slurm = {name: value for name, value in job.slurm.items() if name not in _OF_THE_TRAINING}
        if wanted.memory or wanted.slurm.keys() & _MEMORY:  # sbatch takes only one of these.
            slurm = {name: value for name, value in slurm.items() if name not in _MEMORY}
        if not (wanted.gpus_per_node or "gres" in wanted.slurm):
            slurm.pop("mem-per-gpu", None)
        slurm |= wanted.slurm
        # The job inherits the secrets from this process. The recorded job has only their placeholders.
        own = replace(
            job,
            name=f"{job.name}-step-{step}",
            slurm=slurm,
            sbatch=(),
            env=secrets.without_hidden(job.env),
            nodes=Nodes(wanted.nodes, wanted.nodes),
            procs_per_node=wanted.procs_per_node,
            gpus_per_node=wanted.gpus_per_node,
            cpus_per_proc=wanted.cpus_per_proc,
            memory=wanted.memory,
            time=wanted.time or job.time,
        )
        log = evaluations.folder_of(self._run, step) / "output.log"
        return Carrier(job_id=Batch(own, [self._run], "", command=command, log=log).submit())

    def _spawn(self, command: list[str], step: int) -> Carrier:
        script = "\n".join(["set -e", NOTE_PATH, *self._job.setup, f"exec {shlex.join(command)}"])
        with (evaluations.folder_of(self._run, step) / "output.log").open("ab") as log:
            child = subprocess.Popen(
                ["bash", "-c", script],
                cwd=self._job.workdir,
                env=clean_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._children.append(child)
        return Carrier(process=presence.of(child.pid))


def carrier_of(run: RunDir, step: int) -> Carrier:
    return files.read_record(evaluations.folder_of(run, step) / "job.json", Carrier) or Carrier()


def _lost(run: RunDir, steps: list[int]) -> list[int]:
    """Return the steps whose evaluation's job has ended, or was never started."""
    carriers = {step: carrier_of(run, step) for step in steps}
    queued: list[str] = []
    if any(carrier.job_id for carrier in carriers.values()):
        queued = commands.run(
            ["squeue", "--all", "--noheader", "--format=%i", f"--user={os.getuid()}"]
        ).split()
    return [
        step
        for step, carrier in carriers.items()
        if carrier.job_id not in queued and not presence.alive(run, carrier.process)
    ]


def cancel(run: RunDir) -> None:
    for evaluation in evaluations.newest_first(run):
        if evaluation.stage != Stage.OPEN:
            continue
        evaluations.write(run, replace(evaluation, stage=Stage.CANCELLED))
        carrier = carrier_of(run, evaluation.step)
        with contextlib.suppress(ResumerError, ProcessLookupError):
            if carrier.job_id and not _lost(run, [evaluation.step]):
                commands.run(["scancel", f"--user={os.getuid()}", carrier.job_id])
            elif (
                carrier.process
                and carrier.process.host == os.uname().nodename
                and presence.alive(run, carrier.process)
            ):
                os.kill(carrier.process.pid, signal.SIGTERM)
