"""Start or continue runs."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from resumer.control import mirror, prepare
from resumer.control.prepare import Options
from resumer.control.status import statuses
from resumer.errors import InputError
from resumer.job import secrets
from resumer.job.load import JobFile, load, load_changed, load_recorded
from resumer.job.spec import Job
from resumer.rundir import code_snapshot, layout, presence, registry
from resumer.rundir.enums import RunState
from resumer.rundir.layout import RunDir, token
from resumer.rundir.records import Submission
from resumer.schedulers.local import Local
from resumer.schedulers.slurm import commands, own_script
from resumer.schedulers.slurm.options import arrays
from resumer.schedulers.slurm.queue import Slurm


@dataclass
class Submitted:
    local: bool
    jobs: list[Job] = field(default_factory=list)
    """On Slurm these are in the queue. On this machine each waits for `start_here`."""
    notes: list[str] = field(default_factory=list)


def runs_here(local: bool) -> bool:
    return local or not commands.installed()


def submit(file: JobFile, *, local: bool, options: Options) -> Submitted:
    result = Submitted(runs_here(local))
    runs = [RunDir(member.run_dir) for member in file.members]
    with starting(runs, file.job.run_dir) as undo:
        result.notes += prepare.make_room_for_sweep(file, options, undo)
        known = {status.run: status for status in statuses([run for run in runs if run.exists()])}
        for member, run in zip(file.members, runs, strict=True):
            start, notes = prepare.prepare(file, member, known.get(run), options, undo)
            result.jobs += [member] * start
            result.notes += notes + (mirror.try_out(member) if start else [])
        if result.jobs:
            result.notes += mirror.secrets_left_out(result.jobs[0])
        _hand_over(file.job.name, result, str(file.path), file.parallel, undo)
    if options.listed:
        registry.add(*(RunDir(job.run_dir) for job in result.jobs))
    return result


def resume(runs: Sequence[RunDir], *, local: bool, overrides: Sequence[str] = ()) -> list[Submitted]:
    """Submit the jobs that the runs have recorded, on the schedulers that they were on. A sweep stays one array."""
    groups: dict[object, list[RunDir]] = {}
    for run in runs:
        before = run.recorded_submission()
        sweep, _, member = run.identity().name.partition("/")
        if before and member:
            groups.setdefault((sweep, run.path.parent, before.scheduler, before.job_file), []).append(run)
        else:
            groups[run] = [run]
    return [_resume(group, local, overrides) for group in groups.values()]


def _resume(runs: Sequence[RunDir], local: bool, overrides: Sequence[str]) -> Submitted:
    before = runs[0].recorded_submission()
    result = Submitted(runs_here(local or (before is not None and before.scheduler != "slurm")))
    job_file, parallel = (before.job_file, before.parallel) if before else (None, None)
    with starting(runs) as undo:
        found = statuses(runs)
        for status in found:
            run = status.run
            name = status.identity.name
            recorded = before.job_file if before else None
            if status.active or status.state == RunState.COMPLETED:
                result.notes.append(f"{name} is already {status.state}.")
                continue
            if not run.job_file.exists():
                raise InputError(f"{name} was started without a job file. Start its script again to go on.")
            if status.state == RunState.CANCELLED:
                verb = "sbatch" if load_recorded(run.job_file).sbatch else "submit"
                raise InputError(
                    f"{name} was cancelled. To go on all the same: resumer {verb} {recorded or 'JOB'}"
                )
            job, there = prepare.relocated(load_recorded(run.job_file), run, undo)
            if overrides:
                job = _changed(job, run, overrides, undo)
            job_file = recorded and str(there(Path(recorded)))
            job = own_script.again(_with_secrets(job, job_file))
            result.jobs.append(job)
            prepare.require_fit(job, run)
            result.notes += mirror.try_out(job)
        name = result.jobs[0].name if len(result.jobs) == 1 else runs[0].path.parent.name
        _hand_over(name, result, job_file, parallel, undo, busy=sum(status.active for status in found))
    registry.add(*runs)
    return result


@contextlib.contextmanager
def new_runs(file: JobFile) -> Iterator[list[RunDir]]:
    """Make the job's run directories, and start nothing. If the block fails, they are removed again."""
    runs = [RunDir(member.run_dir) for member in file.members]
    with starting(runs) as undo:
        prepare.make_room_for_sweep(file, Options(), undo)
        for member, run in zip(file.members, runs, strict=True):
            if run.exists():
                raise InputError(f"{run.path} is a run already. Give the job another name or run_dir.")
            prepare.prepare(file, member, None, Options(), undo)
        yield runs
    registry.add(*runs)


def start_here(job: Job, env: Mapping[str, str] | None = None) -> Local:
    run = RunDir(job.run_dir)
    scheduler = Local(env)
    submission = run.submission()
    assert submission is not None
    run.write_submission(scheduler.submit(job, [run], submission)[0])
    return scheduler


@contextlib.contextmanager
def starting(runs: Sequence[RunDir], folder: Path | None = None) -> Iterator[contextlib.ExitStack]:
    """Hold the runs' locks. If anything fails, the steps on the yielded stack are taken back."""
    made = [folder for folder in runs[0].path.parents if not folder.exists()]
    try:
        with contextlib.ExitStack() as locks, contextlib.ExitStack() as undo:
            # A single run in a sweep's folder may be set aside, and would take the members' locks along.
            for path in [folder] if folder and RunDir(folder).exists() else [run.path for run in runs]:
                locks.enter_context(presence.lock_for_start(path))
            yield undo
            undo.pop_all()
    finally:
        for parent in made:
            with contextlib.suppress(OSError):
                parent.rmdir()  # It fails unless it is still empty.


def _hand_over(
    name: str,
    result: Submitted,
    job_file: str | None,
    parallel: int | None,
    undo: contextlib.ExitStack,
    busy: int = 0,
) -> None:
    """Record the submission, and give it to the scheduler. `busy` counts the sweep's members that are active."""
    scheduler = "local" if result.local else "slurm"
    process = presence.of(os.getpid())
    submission = Submission(
        token(), layout.new_ticket(), scheduler, time.time(), process, job_file=job_file, parallel=parallel
    )
    for job in result.jobs:
        if job.sbatch and result.local:
            raise InputError(f"{job.name} is the run of an sbatch script, so it needs Slurm.")
        prepare.remember(job.run_dir / "submission.json", undo)
        RunDir(job.run_dir).write_submission(submission)
    after = None
    for job, runs in () if result.local else arrays(name, result.jobs):
        if parallel and after:  # Slurm limits each array by itself, so they run one after another.
            dependency = ",".join(filter(None, [job.slurm.get("dependency"), f"afterany:{after}"]))
            job = replace(job, slurm={**job.slurm, "dependency": dependency})
        taken = Slurm().submit(job, runs, submission, parallel and max(1, parallel - busy))
        undo.pop_all()  # The job exists now, whatever else goes wrong.
        after = str(taken[0].job_id).partition("_")[0]
        for run, with_id in zip(runs, taken, strict=True):
            run.write_submission(with_id)


def _changed(job: Job, run: RunDir, overrides: Sequence[str], undo: contextlib.ExitStack) -> Job:
    """Return the job with the overrides.

    A new `workdir` is the same project in another place, so the script goes along.
    """
    new = replace(load_changed(run.job_file, overrides, run.path), name=job.name)
    prepare.require_fit(new, run)
    if new.workdir != job.workdir and new.script == job.script:
        if not new.workdir.is_dir():
            raise InputError(f"--set workdir: {new.workdir} is not a folder.")

        def there(path: Path) -> Path:
            return Path(os.path.normpath(new.workdir / os.path.relpath(path, job.workdir)))

        moved = prepare.moved(replace(new, workdir=job.workdir), there)
        old_root = code_snapshot.root_of(job)
        new_root = code_snapshot.root_of(moved)
        code_snapshot.relink(run, old_root, new_root)
        undo.callback(code_snapshot.relink, run, new_root, old_root)
        new = moved
    prepare.replace_until_undone(run.job_file, prepare.recorded(new), undo)
    return new


def _with_secrets(job: Job, job_file: str | None) -> Job:
    hidden = [name for name, value in job.env.items() if value == secrets.HIDDEN]
    known = dict(os.environ)
    if hidden and job_file:
        with contextlib.suppress(InputError, OSError):
            if job.sbatch:
                known |= secrets.conceal_script(os.fsdecode(Path(job_file).read_bytes()), os.environ)[1]
            else:
                known |= load(Path(job_file)).job.env
    if missing := [name for name in hidden if name not in known]:
        raise InputError(
            f"the run needs {', '.join(missing)}, and secrets are not recorded. Export it, or "
            "submit the job file again."
        )
    return replace(job, env=job.env | {name: known[name] for name in hidden})
