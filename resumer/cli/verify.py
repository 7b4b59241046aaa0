"""`resumer verify`: run a short stretch of a job with and without interruptions, and compare the two."""

from __future__ import annotations

import itertools
import random
import re
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

from resumer.control import trial
from resumer.control.status import attempts_of, status_of
from resumer.errors import InputError, ResumerError
from resumer.exactness import compare
from resumer.exactness.compare import Difference
from resumer.exactness.trace import Timing, TracedStep, TracePlan
from resumer.job.load import JobFile, load
from resumer.job.spec import Checkpointing, Job
from resumer.job.values import Every, Nodes
from resumer.reports.text import aside, print_json, say
from resumer.rundir import files, findings
from resumer.rundir.enums import Reason
from resumer.rundir.layout import RunDir

_HEADLINES = {
    "resume_differs": "The resume differs.",
    "not_deterministic": "This job is not deterministic even uninterrupted.",
}

_HOW = {"crashed": "killed", "preempted": "stopped", "paused": "stopped and resized"}

LEAST_STEPS = 4
TIMED_STEPS = 3
_DENIED = (
    "A trial may not change your files, and this write could not be sent to its scratch copy. Write that file "
    "under run.dir, or open a file that is only read with a read-only mode.\n"
)


def verify_command(arguments: Namespace) -> int:
    """Check that a job resumes exactly."""
    file = load(Path(arguments.job), arguments.set)
    verdict = _verify(file, arguments.steps, local=arguments.local)
    identical = verdict.result == "identical"
    if arguments.json:
        print_json({"identical": identical, **vars(verdict)})
        return int(not identical)
    if found := verdict.difference:
        say(f"{_HEADLINES[verdict.result]} It first does at step {found.step}, on rank {found.rank}.")
        say(f"  stage  {found.stage}: {found.name}")
        if found.size is not None:
            say(f"  size   {found.size:.3g}")
        say(f"  cause  {found.cause}\n  fix    {found.fix}")
    elif not identical:
        say(f"These {verdict.steps} steps gave the same bits, but a longer run may not.")
    else:
        how = ", ".join(
            f"{_HOW.get(str(i['reason']), i['reason'])} at step {i['step']}" for i in verdict.interruptions
        )
        ranks = "1 rank" if verdict.world_size == 1 else f"{verdict.world_size} ranks"
        say(f"identical: {verdict.steps} steps on {ranks}; {how}.")
    for text in verdict.unrestored:
        say(f"not restored: {text}")
    if timing := verdict.step_seconds:
        say(
            f"a step takes {timing.deterministic * 1000:.3g} ms with deterministic kernels, "
            f"and {timing.otherwise * 1000:.3g} ms without."
        )
    for note in verdict.notes:
        say(f"note: {note}")
    return int(not identical)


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


def _verify(file: JobFile, steps: int, *, local: bool) -> Verdict:
    if steps < LEAST_STEPS:
        raise InputError(f"--steps must be {LEAST_STEPS} or more, to leave room for the interruptions.")
    job = file.members[0]
    aside(trial.check_safety(job, local=local))
    with trial.scratch(job.run_dir, "verify") as folder:
        trials = _Trials(file, folder, local)
        aside(f"Running {steps} steps without interruption.")
        plain = TracePlan(steps, epoch_batches=steps // 2)
        reference = trials.run("reference", replace(plain, timed_steps=TIMED_STEPS))
        timed = RunDir(folder / "reference")
        timing = files.read_record(timed.attempt(timed.attempt_numbers()[-1]).path / "timing.json", Timing)
        reached = max(line.step for line in reference)
        aside("Running them again, with a clean stop, a stop at an epoch's end and a hard kill.")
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
            aside(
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


def _notes(job: Job, reference: list[TracedStep]) -> list[str]:
    notes = []
    if job.world_size < 3 and not job.logical_ranks:
        notes.append("With fewer than three ranks, a fault in the order of reduction cannot show.")
    if not any("reduced gradient" in line.stages for line in reference):
        notes.append("No optimizer stepped in this stretch. If gradients are accumulated, raise --steps.")
    return notes


class _Trials:
    def __init__(self, file: JobFile, folder: Path, local: bool) -> None:
        self.file = file
        self.folder = folder
        self.local = local
        self.seed = random.getrandbits(32)
        """All trials have the same, since a script that gives no seed takes its run's."""

    def run(
        self, name: str, script: TracePlan, *, resized: bool = False, ends: str = "completed"
    ) -> list[TracedStep]:
        job = trial.job_for(self.file.members[0], self.folder / name, script)
        job = replace(
            job,
            name=f"verify-{job.name}-{name}",
            nodes=job.nodes if job.logical_ranks else Nodes(job.nodes.most, job.nodes.most),
            checkpoint=Checkpointing(Every(seconds=float("inf")), background=job.checkpoint.background),
            retries=1 if script.kill_at else 0,
            prove=False,
            on_divergence="ignore",
        )
        if not RunDir(job.run_dir).exists():
            RunDir(job.run_dir).create(job.name, seed=self.seed)
        status = trial.to_the_end(self.file, _resized(job) if resized else job, local=self.local)
        if status.state != ends:
            hint = _DENIED if re.search("Permission denied|unable to open", status.error or "") else ""
            raise ResumerError(
                f"the job could not be verified, since it ended as {status.state}: {status.error}\n{hint}"
                f"Its logs are kept: resumer logs {status.run.path}"
            )
        traced = compare.read(status.run)
        if not traced:
            raise ResumerError(
                "the script made no step in a loop of resumer's, so there is nothing to verify."
            )
        return traced


def _resized(job: Job) -> Job:
    if job.nodes.most > 1:
        return replace(job, nodes=Nodes(job.nodes.most - 1, job.nodes.most - 1))
    if job.procs_per_node > 1:
        return replace(job, procs_per_node=job.procs_per_node - 1)
    return replace(job, nodes=Nodes(2, 2))
