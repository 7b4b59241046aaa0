"""The batch script, written and submitted through submitit. A dry run prints the very same text.

This is the one place that uses private names of submitit. Its public `submit` pickles a function into
the job's folder, reads `%` in that folder's path as a pattern, and installs a handler that requeues on a
guess. Handing it a command avoids all three, and keeps pickles out of run directories.
"""

from __future__ import annotations

import math
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from submitit.slurm.slurm import SlurmExecutor

from resumer.errors import InputError
from resumer.job import gpus, secrets
from resumer.job.spec import Job
from resumer.rundir.layout import RunDir
from resumer.schedulers.base import NOTE_PATH, SCRIPT_STARTS, clean_environment, lead_command
from resumer.schedulers.slurm import commands
from resumer.schedulers.slurm.options import flag_or_text, flags, job_name, model_to_keep

_CLASHING = re.compile(
    r"SBATCH_(GRES|GPUS\w*|CPUS_PER_GPU|GPU_BIND|TRES_BIND|TRES_PER_TASK|ARRAY_INX|WAIT|CLUSTERS|ERROR|NO_KILL)"
)
_HINTS = {
    "configuration (source|file)|DNS SRV": "Slurm is installed, but no cluster is set up here. Pass --local.",
    "partition": "`resumer doctor` lists the partitions; set one as slurm.partition.",
    "account|qos": "Check slurm.account and slurm.qos.",
    "time limit": "Lower time: the run goes on over as many attempts as it needs.",
    "configuration|memory|gres|count|processors": (
        "No node has that much. Compare the job with `sinfo -Nl`. "
        "A run asks for the model of GPU that it has trained on, unless it has `hardware: any`."
    ),
    "unrecognized": "Keys under slurm: are the long names of sbatch options.",
}


@dataclass(frozen=True)
class Batch:
    job: Job
    runs: Sequence[RunDir]
    ticket: str
    parallel: int | None = None
    exclude: Sequence[str] = ()
    command: Sequence[str] = ()
    """In place of the lead."""
    log: Path | None = None

    def options(self) -> dict[str, str | bool]:
        job = self.job
        count = len(self.runs)
        model = model_to_keep(job, self.runs[0]) if count == 1 and not self.command else None
        minutes = None
        if job.time is not None:
            minutes = 0 if math.isinf(job.time) else math.ceil(job.time / 60)
        options = {
            "job-name": job_name(job),
            "nodes": str(job.nodes),
            # With a range of nodes this option would pin the job to the least.
            "ntasks-per-node": 1 if job.nodes.least == job.nodes.most else None,
            "cpus-per-task": gpus.cpus_per_node(job),
            "mem": None if job.memory is None else f"{math.ceil(job.memory / 1024**2)}M",
            "time": minutes,
            "signal": f"{job.preemption.signal}@{min(65535, math.ceil(job.preemption.warning))}",
            "requeue": None if "no-requeue" in job.slurm else True,
            "export": "ALL",
            "chdir": job.workdir,
            "output": _literal(
                (self.log or self.runs[0].lead_log) if count == 1 else self.runs[0].path.parent / "array.log"
            ),
            "open-mode": "append",
            "array": f"0-{count - 1}%{self.parallel or count}" if count > 1 else None,
            **{name: flag_or_text(name, text) for name, text in job.slurm.items()},
            **gpus.sbatch_options(job, model),
            "cpus-per-gpu": None,
        }
        if self.exclude:
            options["exclude"] = ",".join(filter(None, [job.slurm.get("exclude"), *self.exclude]))
        return {k: v if v is True else str(v) for k, v in options.items() if v is not None and v is not False}

    def script(self) -> str:
        return self._executor(Path("/"))._make_submission_file_text(self._command(), "")

    def submit(self) -> str:
        """Submit the job, and return its id."""
        with tempfile.TemporaryDirectory(prefix="resumer-") as folder:
            return self._executor(Path(folder))._submit_command(self._command()).job_id

    def _command(self) -> str:
        if len(self.runs) == 1:
            return f"exec {shlex.join(self.command or lead_command(self.ticket, self.runs))}"
        return f'exec {shlex.join(lead_command(self.ticket, []))} "$run"'

    def _setup(self) -> list[str]:
        lines = ["trap '' USR1 USR2  # until the lead has its handlers"]
        if len(self.runs) > 1:
            lines += ["runs=(", *(f"  {shlex.quote(str(run.path))}" for run in self.runs), ")"]
            lines += ["run=${runs[SLURM_ARRAY_TASK_ID]}", f'exec >>"$run/{self.runs[0].lead_log.name}" 2>&1']
        return [
            *lines,
            f"echo {shlex.quote(SCRIPT_STARTS)} {self.ticket}",
            "set -e",
            *[NOTE_PATH] * bool(self.job.setup),
            *self.job.setup,
        ]

    def _executor(self, folder: Path) -> SlurmExecutor:
        executor = _Executor(folder)
        executor.request = self
        # `#SBATCH` lines cannot quote every text. All options also go on the command line, which can,
        # and which wins over any SBATCH_* variable in the user's shell.
        shown = {
            k: v for k, v in self.options().items() if v is True or not re.search(r"['\"\\\n\r]", str(v))
        }
        executor.update_parameters(
            **dict.fromkeys(("job_name", "time", "nodes", "wckey")),
            additional_parameters={"output": "/dev/null", **shown},
            stderr_to_stdout=True,
            use_srun=False,
            setup=self._setup(),
        )
        return executor

    def _would_clash(self, variable: str) -> bool:
        """Sites set an account or a partition by such variables, so only those that break the job are dropped."""
        about_memory = variable.startswith("SBATCH_MEM") and self.job.memory is not None
        return about_memory or bool(_CLASHING.fullmatch(variable))

    def call_sbatch(self, script: Path) -> str:
        env = clean_environment(secrets.among(self.job.env))
        env = {name: value for name, value in env.items() if not self._would_clash(name)}
        try:
            # If an answer is lost and two jobs result, the submission names one, and the other ends at once.
            return commands.run(["sbatch", *flags(self.options()), str(script)], env=env, patience=3)
        except commands.Unreachable as error:
            raise commands.Unreachable(
                f"Slurm's controller does not answer:\n{error}\n"
                "Nothing was submitted. Try again later, or pass --local to run on this machine."
            ) from None
        except commands.SlurmError as error:
            hints = (
                hint for pattern, hint in _HINTS.items() if re.search(pattern, str(error), re.IGNORECASE)
            )
            hint = next(hints, "`resumer submit --dry-run` shows what was asked for.")
            raise InputError(f"Slurm refused the job:\n{error}\nNothing was submitted. {hint}") from None


class _Executor(SlurmExecutor):
    request: Batch

    @classmethod
    def affinity(cls) -> int:
        return 1  # A dry run needs no Slurm.

    def _submit_command(self, command: str) -> Any:
        """Submit as the parent does, but with a time limit, a clean environment and no files left behind."""
        script = self.folder / "job.sh"
        script.write_text(self._make_submission_file_text(command, ""), errors="surrogateescape")
        job_id = self._get_job_id_from_submission_command(self.request.call_sbatch(script))
        return self.job_class(folder=self.folder, job_id=job_id)


def _literal(path: Path) -> str:
    """Escape a path. Slurm reads `%` in a file's name as a pattern, unless the name holds a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
