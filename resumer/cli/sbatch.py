"""`resumer sbatch`: take what sbatch takes, and print what it prints. All of resumer's own words go to stderr."""

from __future__ import annotations

import os
import shlex
from argparse import Namespace

from resumer.cli.output import aside, say
from resumer.control import requests, sbatch, submit
from resumer.control.prepare import Options
from resumer.errors import InputError
from resumer.rundir.enums import RunState
from resumer.rundir.layout import RunDir
from resumer.schedulers.slurm import arguments, commands

_OUR_FLAGS = ("fresh", "refresh-code")
_NOT_PASSED_ON = (*_OUR_FLAGS, "set", "parsable", "quiet", "wait")
_SUBMIT_NOTHING = {"test-only", "usage", "version"}


def sbatch_command(given: Namespace) -> int:
    """Start a script's run, or continue it."""
    if not commands.installed():
        raise InputError(
            "there is no sbatch here. To run a line on this machine, put it under `command` in a job file."
        )
    options, words = arguments.split("sbatch", given.words, _OUR_FLAGS)
    names = {option.name for option in options}
    theirs = [option for option in options if option.name not in _NOT_PASSED_ON]
    if names & _SUBMIT_NOTHING:
        os.execvp("sbatch", ["sbatch", *map(str, theirs), *words])
    file = sbatch.job_file(theirs, words, [option.value or "" for option in options if option.name == "set"])
    result = submit.submit(file, local=False, options=Options("fresh" in names, "refresh-code" in names))
    runs = [RunDir(job.run_dir) for job in file.members]
    for note in result.notes:
        aside(f"resumer: {note}")
    for job in result.jobs:
        saved = RunDir(job.run_dir).saved()
        if saved:
            aside(f"resumer: {job.name} goes on from step {saved.step}. --fresh would start a new run.")
    submission = (RunDir(result.jobs[0].run_dir) if result.jobs else runs[0]).submission()
    job_id = (submission.job_id or "").partition("_")[0] if submission else ""
    if "parsable" in names:
        say(job_id)
    elif result.jobs and "quiet" not in names:
        say(f"Submitted batch job {job_id}")
        aside(f"resumer: follow it with: resumer status {shlex.quote(os.path.relpath(file.job.run_dir))}")
    if "wait" not in names:
        return 0
    ended = requests.wait(runs)
    for status in ended:
        if status.error:
            aside(f"error: {status.error}")
    return int(any(status.state != RunState.COMPLETED for status in ended))
