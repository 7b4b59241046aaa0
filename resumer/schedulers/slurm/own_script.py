"""Submit a user's own sbatch script. Slurm gets its `#SBATCH` lines, and a lead that runs the script."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from resumer.errors import InputError
from resumer.job import secrets
from resumer.job.spec import Job
from resumer.rundir.layout import RunDir
from resumer.schedulers.base import SCRIPT_STARTS, clean_environment, lead_command
from resumer.schedulers.slurm import arguments, commands

OUTPUT = (3, 4)
"""In the lead: the descriptors of the job's own stdout and stderr."""
ARRAY = "--array="
_ONLY_AT_FIRST = ("--dependency=", "--begin=", "--hold")


def header_of(text: str) -> list[str]:
    """Return the lines ahead of the script's first command, in which sbatch looks for options."""
    lines = text.split("\n")[1:]
    return list(itertools.takewhile(lambda line: line.lstrip()[:1] in ("", "#"), lines))


def options_in(text: str) -> list[arguments.Option]:
    options = []
    for line in header_of(text):
        with contextlib.suppress(ValueError):  # sbatch will name the open quote.
            if line.startswith("#SBATCH"):
                options += arguments.split(
                    "sbatch", shlex.split(line.removeprefix("#SBATCH"), comments=True)
                )[0]
    return options


def asks_for_requeue(job: Job) -> bool:
    in_header = any(re.match(r"#SBATCH[^#]*\s--requeue\b", line) for line in header_of(str(job.command)))
    return in_header or "--requeue" in job.sbatch or "requeue" in job.slurm


def again(job: Job) -> Job:
    """Return the job without the options that held only for its first submit."""
    if not job.sbatch:
        return job
    kept = (word for word in job.sbatch if not word.startswith(_ONLY_AT_FIRST))
    return replace(job, sbatch=(*kept, "--dependency=", "--begin=now"))


def tell(job: Job, text: str) -> None:
    """Write a line to the job's own output. Only the lead can."""
    if job.sbatch:
        with contextlib.suppress(OSError):
            os.write(OUTPUT[1], os.fsencode(f"resumer: {text}\n"))


@dataclass(frozen=True)
class OwnScript:
    """Several runs are the tasks of an array, and each one's folder is named by its index."""

    job: Job
    runs: Sequence[RunDir]
    ticket: str
    parallel: int | None = None
    exclude: Sequence[str] = ()

    def indexes(self) -> list[str]:
        if len(self.runs) > 1:
            return [run.path.name for run in self.runs]
        return [word.removeprefix(ARRAY) for word in self.job.sbatch if word.startswith(ARRAY)]

    def options(self) -> list[str]:
        options = [word for word in self.job.sbatch if not word.startswith(ARRAY)]
        if self.indexes():
            options.append(ARRAY + ",".join(self.indexes()) + (f"%{self.parallel}" if self.parallel else ""))
        if self.exclude:
            given = [*map(str, options_in(str(self.job.command))), *options]
            own = [word.removeprefix("--exclude=") for word in given if word.startswith("--exclude=")]
            options.append("--exclude=" + ",".join([*own[-1:], *self.exclude]))
        return [*options, "--parsable"]

    def script(self) -> str:
        run = shlex.quote(str(self.runs[0].path))
        if len(self.runs) > 1:
            run = f"{shlex.quote(str(self.runs[0].path.parent))}/$SLURM_ARRAY_TASK_ID"
        lines = [
            "#!/bin/bash",
            "#SBATCH --requeue",
            "#SBATCH --open-mode=append",
            *header_of(str(self.job.command)),
            "trap '' USR1 USR2  # until the lead has its handlers",
            f"run={run}",
            f'exec {OUTPUT[0]}>&1 {OUTPUT[1]}>&2 >>"$run/{self.runs[0].lead_log.name}" 2>&1',
            f"echo {shlex.quote(SCRIPT_STARTS)} {self.ticket}",
        ]
        return "\n".join([*lines, f'exec {shlex.join(lead_command(self.ticket, []))} "$run"\n'])

    def submit(self) -> str:
        """Return the job's id."""
        env = clean_environment(secrets.among(secrets.without_hidden(self.job.env)))
        text, *options = secrets.reveal([self.script(), *self.options()], env)
        # With `--export=NONE` the script's own secrets would not reach the lead.
        exports = [
            f"export {name}={shlex.quote(env[name])}\n" for name in secrets.among(self.job.env) if name in env
        ]
        text = text.replace("\ntrap ''", f"\n{''.join(exports)}trap ''", 1)
        with tempfile.TemporaryDirectory(prefix="resumer-") as folder:
            path = Path(folder, "job.sh")
            path.write_bytes(os.fsencode(text))
            try:
                command = ["sbatch", *options, str(path)]
                printed = commands.run(command, env=env, patience=3, as_user_in=self.job.workdir)
            except commands.SlurmError as error:
                raise InputError(f"{error}\nNothing was submitted.") from None
        return printed.split()[-1].partition(";")[0]
