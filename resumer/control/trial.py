"""Run a job to its end in a scratch directory, on behalf of another command."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from resumer.control import requests, submit
from resumer.control.prepare import Options
from resumer.control.status import Status
from resumer.errors import InputError
from resumer.job.load import JobFile
from resumer.job.spec import Job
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


def require_script(job: Job) -> None:
    if job.command:
        raise InputError(
            "a trial cannot keep a command's shell from changing your files. Name a `script` instead."
        )


def start(file: JobFile, job: Job, *, local: bool) -> submit.Submitted:
    return submit.submit(replace(file, job=job, members=(job,)), local=local, options=Options(listed=False))


def to_the_end(file: JobFile, job: Job, *, local: bool) -> Status:
    if start(file, job, local=local).local and (lead := submit.start_here(job).lead):
        lead.wait()
    return requests.wait([RunDir(job.run_dir)])[0]
