"""`resumer verify`: run a short stretch of a job with and without interruptions, and compare the two."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from resumer.control import submit, trial
from resumer.control.status import Status, attempts_of, status_of
from resumer.errors import InputError, ResumerError
from resumer.exactness import compare
from resumer.exactness.compare import Difference
from resumer.exactness.trace import ENV_PROBE, Timing, TracedStep, TracePlan
from resumer.files import landlock
from resumer.job.load import JobFile
from resumer.job.spec import AfterCheckpoint, Checkpointing, Job
from resumer.job.values import Every, Nodes
from resumer.rundir import files, findings, typed
from resumer.rundir.enums import Reason
from resumer.rundir.layout import RunDir

LEAST_STEPS = 4
TIMED_STEPS = 3
_DENIED = (
    "A trial may not change your files, and this write could not be sent to its scratch copy. Write that file "
    "under run.dir, or open a file that is only read with a read-only mode.\n"
)


@dataclass(frozen=True)
class Verdict:
    result: str
    """identical, resume_differs, not_deterministic, or not_restored if only a check of the resume found something."""
    steps: int
    world_size: int
    interruptions: list[dict[str, object]]
    difference: Difference | None
    notes: list[str]
    unrestored: list[str]
    step_seconds: Timing | None


def verify(file: JobFile, steps: int, *, local: bool, tell: Callable[[str], None]) -> Verdict:
    if steps < LEAST_STEPS:
        raise InputError(f"--steps must be {LEAST_STEPS} or more, to leave room for the interruptions.")
    job = file.members[0]
    trial.require_script(job)
    tell(safety(job, submit.runs_here(local)))
    with trial.scratch(job.run_dir, "verify") as folder:
        trials = _Trials(file, job, folder, local)
        tell(f"Running {steps} steps without interruption.")
        plain = TracePlan(steps, epoch_batches=steps // 2)
        reference = trials.run("reference", replace(plain, timed_steps=TIMED_STEPS))
        timed = RunDir(folder / "reference")
        timing = typed.read(timed.attempt(timed.attempt_numbers()[-1]).path / "timing.json", Timing)
        reached = max(line.step for line in reference)
        tell("Running them again, with a clean stop, a stop at an epoch's end and a hard kill.")
        first_stop = max(1, reached // 4)
        script = replace(
            plain, stop_after_epoch=True, save_at=max(1, reached - 3), kill_at=max(1, reached - 1)
        )
        if job.logical_ranks and job.logical_ranks > 1:
            trials.run("interrupted", replace(script, pause_at=first_stop), ends="paused")
            resumed = trials.run("interrupted", script, resized=True)
        else:
            resumed = trials.run("interrupted", replace(script, stop_at=first_stop))
        attempts = attempts_of(RunDir(folder / "interrupted"))
        interruptions: list[dict[str, object]] = [
            {"step": record.end_step, "reason": record.reason, "processes_after": after.processes}
            for (record, _), (after, _) in itertools.pairwise(attempts)
            if record.reason != Reason.LOOKED
        ]
        result = "identical"
        difference = compare.first_difference(reference, resumed, resumed=True)
        progress = status_of(RunDir(folder / "interrupted")).progress
        unrestored = findings.texts(progress.findings, *findings.DOUBTS) if progress else []
        if not difference and progress and (unrestored := unrestored + progress.inexact):
            result = "not_restored"
        if difference:
            tell(
                "They differ. Running without interruption once more, to see whether the resume is the cause."
            )
            inherent = compare.first_difference(reference, trials.run("again", plain), resumed=False)
            result, difference = (
                ("not_deterministic", inherent) if inherent else ("resume_differs", difference)
            )
    return Verdict(
        result,
        reached,
        job.logical_ranks or job.world_size,
        interruptions,
        difference,
        _notes(job, reference),
        unrestored,
        timing,
    )


def safety(job: Job, local: bool) -> str:
    """Return what the trials may still change, to be said before they start."""
    gaps = ["the download caches of Hugging Face and torch.hub", "services such as an experiment tracker"]
    gaps += ["the job's setup lines"] * bool(job.setup)
    if not local or not landlock.available():
        where = "since this kernel has no" if local else "on nodes whose kernel has no"
        gaps.append(f"files that child programs and compiled libraries write, {where} Landlock (Linux 5.19)")
    return (
        f"What the trials write goes to a scratch copy. That cannot be made sure of for: {'; '.join(gaps)}."
    )


def _notes(job: Job, reference: list[TracedStep]) -> list[str]:
    notes = []
    if job.world_size < 3 and not job.logical_ranks:
        notes.append("With fewer than three ranks, a fault in the order of reduction cannot show.")
    if not any("reduced gradient" in line.stages for line in reference):
        notes.append("No optimizer stepped in this stretch. If gradients are accumulated, raise --steps.")
    return notes


class _Trials:
    def __init__(self, file: JobFile, job: Job, folder: Path, local: bool) -> None:
        self.file = file
        self.job = job
        self.folder = folder
        self.local = local
        self.seed: int | None = None

    def run(
        self, name: str, script: TracePlan, *, resized: bool = False, ends: str = "completed"
    ) -> list[TracedStep]:
        job = replace(
            self.job,
            name=f"verify-{self.job.name}-{name}",
            run_dir=self.folder / name,
            nodes=self.job.nodes
            if self.job.logical_ranks
            else Nodes(self.job.nodes.most, self.job.nodes.most),
            env={**self.job.env, ENV_PROBE: json.dumps(vars(script))},
            checkpoint=Checkpointing(Every(seconds=float("inf")), background=self.job.checkpoint.background),
            retries=1 if script.kill_at else 0,
            notify=(),
            prove=False,
            after_checkpoint=AfterCheckpoint(),
            mirror=None,
            on_divergence="ignore",
        )
        self._share_seed(RunDir(job.run_dir), job.name)
        status = trial.to_the_end(self.file, _resized(job) if resized else job, local=self.local)
        self._require(status, ends)
        traced = compare.read(status.run)
        if not traced:
            raise ResumerError(
                "the script made no step in a loop of resumer's, so there is nothing to verify."
            )
        return traced

    def _share_seed(self, run: RunDir, name: str) -> None:
        """Give all trials one seed, since a script that gives none takes its run's."""
        if not run.exists():
            identity = run.create(name)
            self.seed = identity.seed if self.seed is None else self.seed
            files.replace(run.path / "run.json", json.dumps({**vars(identity), "seed": self.seed}))

    def _require(self, status: Status, state: str) -> None:
        if status.state != state:
            hint = _DENIED if re.search("Permission denied|unable to open", status.error or "") else ""
            raise ResumerError(
                f"the job could not be verified, since it ended as {status.state}: {status.error}\n{hint}"
                f"Its logs are kept: resumer logs {status.run.path}"
            )


def _resized(job: Job) -> Job:
    if job.nodes.most > 1:
        return replace(job, nodes=Nodes(job.nodes.most - 1, job.nodes.most - 1))
    if job.procs_per_node > 1:
        return replace(job, procs_per_node=job.procs_per_node - 1)
    return replace(job, nodes=Nodes(2, 2))
