"""Start runs and continue them: `resumer init`, `submit` and `resume`."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from resumer.control.find import find_runs
from resumer.errors import InputError
from resumer.job import values
from resumer.job.load import JobFile, load, require_code
from resumer.job.render import render
from resumer.job.spec import Job
from resumer.porting import named
from resumer.reports.text import aside, say
from resumer.rundir.enums import RunState
from resumer.rundir.layout import RunDir

if TYPE_CHECKING:
    from resumer.control.submit import Submitted


def init_command(arguments: Namespace) -> None:
    """Write a job to start from."""
    folder = Path(arguments.folder)
    job, script = folder / "job.yaml", folder / "train.py"
    if taken := [str(target) for target in (job, script) if os.path.lexists(target)]:
        raise InputError(
            f"{' and '.join(taken)} would be overwritten. Name another folder: resumer init FOLDER"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for target in (job, script):
        shutil.copyfile(templates() / target.name, target)
    say(f"Wrote {job} and {script}. Run them with: resumer submit {shlex.quote(str(job))}")


def submit_command(arguments: Namespace) -> int:
    """Start or continue a run."""
    file = load(Path(arguments.job), arguments.set)
    ignored = [
        f"{name} is ignored. Ask for GPUs in the job file."
        for name in os.environ
        if name.startswith(("SBATCH_GRES", "SBATCH_GPUS"))
    ]
    for note in (*file.notes, *ignored):
        aside(f"note: {note}")
    if not file.job.is_ported and not file.job.port and not _imports_resumer(file.job):
        aside(
            "note: the script does not import resumer, so resumer saves nothing for it. `port: true` changes that."
        )
    for warning in file.warnings:
        aside(f"warning: {warning}")
    if arguments.dry_run:
        return _dry_run(file)
    from resumer.control import submit as submitting
    from resumer.control.prepare import Options

    result = submitting.submit(
        file, local=arguments.local, options=Options(arguments.fresh, arguments.refresh_code)
    )
    return _follow_up([result], [RunDir(member.run_dir) for member in file.members], arguments.wait)


def resume_command(arguments: Namespace) -> int:
    """Continue a paused or failed run."""
    from resumer.control import submit as submitting

    runs = find_runs(arguments.run)
    return _follow_up(
        submitting.resume(runs, local=arguments.local, overrides=arguments.set), runs, arguments.wait
    )


def _imports_resumer(job: Job) -> bool:
    """Return whether the script or a file of its project imports resumer, or True if that cannot be told."""
    if job.own_script is None:
        return not job.script
    folders = (job.own_script.parent, job.workdir, job.workdir / "src")
    files = [job.own_script]
    imported: set[str] = set()
    for file in files:  # It grows meanwhile.
        try:
            statements = re.findall(r"\b(?:import|from) ([\w, ]+)", file.read_text(errors="replace"))
        except OSError:
            return True
        for name in set(re.findall(r"\w+", " ".join(statements))) - imported:
            imported.add(name)
            for folder in folders:
                files += [
                    *folder.glob(f"{name}.py"),
                    *folder.glob(f"{name}/*.py"),
                    *folder.glob(f"{name}/*/*.py"),
                ]
    return "resumer" in imported


def _dry_run(file: JobFile) -> int:
    from resumer.schedulers.slurm.batch import Batch
    from resumer.schedulers.slurm.options import arrays, srun

    if not RunDir(file.members[0].run_dir).code.exists():
        require_code(file)
        named.check(file.members[0])
    say("# The job as understood\n" + render(file.job, file.origins))
    if file.is_sweep:
        say("".join(["# Its members\n", *(f"#   {m.name}: {shlex.join(m.args)}\n" for m in file.members)]))
    for job, runs in arrays(file.job.name, file.members):
        say("# The batch script\n" + Batch(job, runs, "TICKET", file.parallel).script())
        command = shlex.join(srun(job, job.nodes.most)).replace("\n", " ")
        say(f"# It starts a supervisor on each node with\n#   {command}")
    return 0


def _describe(job: Job, local: bool) -> str:
    limit = "" if local else ", with the partition's default time limit"
    if job.time is not None:
        seconds = job.time if local or math.isinf(job.time) else math.ceil(job.time / 60) * 60
        limit = f", time limit {values.show_time_limit(seconds)} per attempt"
    nodes = "node" + "s" * (job.nodes.most > 1)
    ranks = "rank" + "s" * (job.procs_per_node > 1)
    if job.command:
        return "its own script" if job.sbatch else f"a command on {job.nodes} {nodes}{limit}"
    return f"{job.nodes} {nodes} x {job.procs_per_node} {ranks}{limit}"


def _follow_up(results: Sequence[Submitted], runs: Sequence[RunDir], wait: bool) -> int:
    """Say what was submitted, run the local jobs in turn, and return the exit status."""
    from resumer.cli import foreground
    from resumer.control import requests

    here = []
    for result in results:
        for note in result.notes:
            say(note)
        for job in result.jobs:
            if result.local:
                here.append(job)
            elif submission := RunDir(job.run_dir).submission():
                say(f"Submitted {job.name} as Slurm job {submission.job_id}: {_describe(job, False)}.")
    for number, job in enumerate(here):
        say(f"Running {job.name} on this machine: {_describe(job, True)}. Ctrl-C saves and pauses.")
        if foreground.run(job):
            requests.pause([RunDir(waiting.run_dir) for waiting in here[number + 1 :]])
            break
    if not here and not wait:
        if len(runs) == 1 and results[0].jobs:
            say(f"Follow it with: resumer status --watch {shlex.quote(str(runs[0].path))}")
        return 0
    ended = requests.wait(runs if wait else [RunDir(job.run_dir) for job in here])
    for status in ended:
        requests.wait_for_evaluations(status)
        at = f" at step {status.step}" if status.progress else ""
        hint = (
            f" Go on with: resumer resume {shlex.quote(str(status.run.path))}"
            if status.state == RunState.PAUSED
            else ""
        )
        say(f"{status.identity.name}: {status.state}{at}.{hint}")
        if status.last and status.last.warning and not status.error:
            aside(f"warning: {status.last.warning}")
        if status.error:
            aside(f"error: {status.error}")
    return int(any(status.state in (RunState.FAILED, RunState.CANCELLED) for status in ended))


def templates() -> Path:
    """Return the templates' folder: inside the package when it is installed, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "templates" if (package / "templates").is_dir() else package.parent / "templates"
