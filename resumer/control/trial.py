"""Run a job to its end in a scratch directory, on behalf of another command."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from resumer.control import requests, submit
from resumer.control.prepare import Options
from resumer.control.status import Status
from resumer.errors import InputError
from resumer.exactness.trace import ENV_PROBE, TracePlan
from resumer.files import sandbox
from resumer.job.load import JobFile
from resumer.job.spec import AfterCheckpoint, Job
from resumer.rundir import registry
from resumer.rundir.layout import RunDir, token


@contextlib.contextmanager
def scratch(beside: Path, purpose: str) -> Iterator[Path]:
    """Give a folder on the run's own file system, which the nodes share. It is kept if something goes wrong."""
    folder = beside.with_name(f".{purpose}-{beside.name}-{token()}")
    made_parent = not beside.parent.exists()
    try:
        yield folder
    except KeyboardInterrupt:
        requests.cancel(registry.under(folder))
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
    if made_parent:
        with contextlib.suppress(OSError):
            beside.parent.rmdir()


def job_for(job: Job, folder: Path, plan: TracePlan) -> Job:
    """Return the job for a trial in this folder. It follows the plan, is not retried, and tells nobody."""
    return replace(
        job,
        run_dir=folder,
        env=job.env | {ENV_PROBE: json.dumps(plan, default=vars)},
        retries=0,
        notify=(),
        after_checkpoint=AfterCheckpoint(),
        mirror=None,
    )


def start(file: JobFile, job: Job, *, local: bool) -> submit.Submitted:
    return submit.submit(replace(file, job=job, members=(job,)), local=local, options=Options(listed=False))


def to_the_end(file: JobFile, job: Job, *, local: bool) -> Status:
    if start(file, job, local=local).local and (lead := submit.start_here(job).lead):
        lead.wait()
    return requests.wait([RunDir(job.run_dir)])[0]


def check_safety(job: Job, *, local: bool) -> str:
    """Refuse a job whose trial could change the user's files. Return what to say of the risks that remain."""
    if job.command:
        raise InputError(
            "a trial cannot keep a command's shell from changing your files. Name a `script` instead."
        )
    local = submit.runs_here(local)
    gaps = ["the download caches of Hugging Face and torch.hub", "services such as an experiment tracker"]
    gaps += ["the job's setup lines"] * bool(job.setup)
    if not local or not sandbox.has_landlock():
        where = "since this kernel has no" if local else "on nodes whose kernel has no"
        gaps.append(f"files that child programs and compiled libraries write, {where} Landlock (Linux 5.19)")
    return (
        f"What the trials write goes to a scratch copy. That cannot be made sure of for: {'; '.join(gaps)}."
    )
