"""Make a run directory ready for a submit, in a way that can be taken back if the scheduler refuses."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from resumer.checkpoint import check
from resumer.checkpoint.format.manifest import require_world_size
from resumer.control.status import Status, status_of
from resumer.errors import InputError, Refused
from resumer.job import secrets
from resumer.job.load import JobFile, load_recorded, require_code
from resumer.job.render import render
from resumer.job.spec import Job
from resumer.porting import named
from resumer.rundir import code_snapshot, files, loops
from resumer.rundir.enums import RunState
from resumer.rundir.layout import RunDir
from resumer.schedulers import evaluations


@dataclass(frozen=True)
class Options:
    fresh: bool = False
    refresh_code: bool = False
    listed: bool = True
    """Whether commands will know the run by its name."""


def prepare(
    file: JobFile, job: Job, status: Status | None, options: Options, undo: contextlib.ExitStack
) -> tuple[bool, list[str]]:
    """Get a run ready, under its lock. Return whether there is anything to start, and what to tell the user."""
    run = RunDir(job.run_dir)
    notes = []
    if status and status.active:
        if options.fresh or options.refresh_code:
            raise InputError(f"{job.name} is {status.state}. Stop it first: resumer pause {run.path}")
        return False, [f"{job.name} is already {status.state}."]
    if status and options.fresh:
        require_code(file)
        last = run.last_record()
        evaluations.cancel(run)
        notes.append(f"The old run is now {_set_aside(run, undo)}.")
        _create(file, job, run, undo, path_used_at=last.ended or time.time() if last else None)
        return True, notes
    if status is None:
        _create(file, job, run, undo)
        return True, notes

    before = load_recorded(run.job_file) if run.job_file.exists() else None
    unchanged = before is not None and (before.args, before.env) == (job.args, secrets.hidden_in(job.env))
    edited = code_snapshot.edited(job, run, file.path.resolve()) if job.code.snapshot else []
    if status.state == RunState.COMPLETED and unchanged and not options.refresh_code:
        extend = "Pass --refresh-code to go on with the edited code, or" if edited else "Pass"
        return False, [f"{job.name} is complete, at step {status.step}. {extend} --fresh to start a new run."]
    require_fit(job, run)
    if before and before.run_dir != run.path:
        code_snapshot.relink(run, code_snapshot.root_of(before), code_snapshot.root_of(job))
    # With no checkpoint there is no run to keep the same, and the edit is most likely the fix.
    refresh = (
        options.refresh_code
        or not run.code.exists()
        or (status.state == RunState.FAILED and not status.saved)
    )
    if refresh or not job.code.snapshot:
        require_code(file)
        _take_code(job, run, undo)
    elif before and _entry(before) != _entry(job):
        raise InputError(
            f"{run.path} is a run of {_entry(before)}, but this job runs {_entry(job)}.\n"
            "Give the job another name, pass --refresh-code to go on with the new script, or pass --fresh."
        )
    elif before and before.is_ported != job.is_ported:
        raise InputError(
            f"port has changed, so {run.path} needs a new copy of the code. Pass --refresh-code or --fresh."
        )
    elif edited:
        listed = ", ".join(edited[:3]) + (f" and {len(edited) - 3} more" if len(edited) > 3 else "")
        notes.append(
            f"{listed} changed since the run's code was copied. The copy runs; --refresh-code renews it."
        )
    replace_until_undone(run.job_file, recorded(job), undo)
    return True, notes


def make_room_for_sweep(file: JobFile, options: Options, undo: contextlib.ExitStack) -> list[str]:
    """Refuse or set aside a single run in the job's run_dir, where a sweep's members are to lie."""
    if not file.is_sweep or not (run := RunDir(file.job.run_dir)).exists():
        return []
    if not options.fresh or status_of(run).active:
        raise InputError(
            f"{run.path} is a single run, so it cannot hold the members of a sweep.\n"
            "Give the sweep another name or run_dir. Or, once that run has stopped, pass --fresh to set it aside."
        )
    return [f"The old run is now {_set_aside(run, undo)}."]


def relocated(job: Job, run: RunDir, undo: contextlib.ExitStack) -> tuple[Job, Callable[[Path], Path]]:
    """Return the job of a run that was copied or moved, and a function that gives its project's paths now."""
    if job.run_dir == run.path:
        return job, lambda path: path
    old = Path(os.path.commonpath([job.run_dir, code_snapshot.root_of(job)]))
    depth = len(job.run_dir.relative_to(old).parts)
    new = run.path.parents[depth - 1] if 0 < depth <= len(run.path.parents) else old

    def there(path: Path) -> Path:
        return new / path.relative_to(old) if path.is_relative_to(old) else path

    if new != old and os.path.exists(there(job.own_script or job.workdir)):  # The whole project came along.
        root = code_snapshot.root_of(job)
        code_snapshot.relink(run, root, there(root))
        job = moved(job, there)
    elif run.is_copy_of(job.run_dir):
        raise InputError(
            f"{run.path} is a copy of {job.run_dir}, and would write into its project, {job.workdir}.\n"
            f"Submit a job file instead: resumer submit JOB --set run_dir={run.path}"
        )
    job = replace(job, run_dir=run.path)
    replace_until_undone(run.job_file, render(job), undo)
    return job, there


def moved(job: Job, there: Callable[[Path], Path]) -> Job:
    """Return the job with the paths of its project in another place."""
    code = replace(job.code, root=job.code.root and there(job.code.root))
    after = replace(
        job.after_checkpoint, script=job.after_checkpoint.script and there(job.after_checkpoint.script)
    )
    script = job.script and there(job.script)
    return replace(job, script=script, workdir=there(job.workdir), code=code, after_checkpoint=after)


def require_fit(job: Job, run: RunDir) -> None:
    """Make those checks of a restart that are possible before the job waits in a queue."""
    manifest = check.newest_manifest(run.checkpoints)
    if manifest is None:
        return
    try:
        if not job.command:  # Otherwise only the ranks know how many they are.
            require_world_size(
                manifest,
                run.path,
                nodes=job.nodes.most,
                processes=job.world_size,
                logical=job.logical_ranks,
                resize=job.resize,
            )
    except Refused as refusal:
        raise InputError(str(refusal)) from None
    before = load_recorded(run.job_file) if run.job_file.exists() else None
    args = secrets.hide_arguments(job.args, {})
    saved = secrets.hide_arguments(manifest.started_with.get("args", args), os.environ)
    # A script may rewrite sys.argv. Its own check, at start, is then the only one that can judge.
    if (
        saved != args
        and before
        and secrets.hide_arguments(before.args, os.environ) != args
        and "args" not in job.allow_changes
        and not manifest.forked
    ):
        raise InputError(
            f"{run.path} cannot go on as the same run: its args changed from {saved} to {args}.\n"
            "Change them back, accept them with --set allow_changes=args, or pass --fresh to start a new run."
        )


def replace_until_undone(path: Path, text: str, undo: contextlib.ExitStack) -> None:
    remember(path, undo)
    files.replace(path, text)


def remember(path: Path, undo: contextlib.ExitStack) -> None:
    if path.exists():
        undo.callback(files.replace, path, path.read_text(errors="surrogateescape"))
    else:
        undo.callback(path.unlink, missing_ok=True)


def recorded(job: Job) -> str:
    for name, value in secrets.among({**os.environ, **job.env}).items():
        if (
            any(value in text for text in (*job.setup, *job.notify, *job.slurm.values(), *job.srun.values()))
            and len(value) >= 12
        ):
            raise InputError(
                f"the value of {name} stands in setup, notify, slurm or srun, which the run directory records.\n"
                f"Read it from the environment instead, as ${name}."
            )
    return render(job)


def _entry(job: Job) -> str:
    if job.command:
        return "an sbatch script" if job.sbatch else "a command"
    if job.own_script:
        return os.path.relpath(job.own_script, code_snapshot.root_of(job))
    return str(job.script or f"module {job.module}")


def _create(
    file: JobFile, job: Job, run: RunDir, undo: contextlib.ExitStack, path_used_at: float | None = None
) -> None:
    require_code(file)
    if os.path.lexists(run.path) and (not run.path.is_dir() or any(run.path.iterdir())):
        raise InputError(f"{run.path} holds other files, and is not a run directory. Choose another run_dir.")
    undo.callback(_empty if run.path.exists() else shutil.rmtree, run.path)
    run.create(job.name, swept=file.swept.get(job.run_dir, {}), path_used_at=path_used_at)
    if path_used_at:  # Slurm fails a job whose node still has the old log in its cache, and finds none.
        run.lead_log.touch()
    files.replace(run.job_file, recorded(job))
    _take_code(job, run, undo)


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def _take_code(job: Job, run: RunDir, undo: contextlib.ExitStack) -> None:
    """Have the run use the project's code as it is now."""
    named.check(job)
    is_tied_to_loops = job.is_ported and run.saved() and loops.read(run.path)  # Only a checkpoint ties it.
    if job.is_ported and not is_tied_to_loops:
        remember(run.path / loops.FILE, undo)
        loops.write(run.path, loops.Loops())
    keys = secrets.among({**os.environ, **job.env}).values()
    earlier = code_snapshot.take(job, run, keys) if job.code.snapshot else None
    if earlier:
        undo.callback(earlier.rename, run.code)
        undo.callback(shutil.rmtree, run.code)


def _set_aside(run: RunDir, undo: contextlib.ExitStack) -> Path:
    stem = f"{run.path.name}.old-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (run.path.with_name(f"{stem}-{n}" if n else stem) for n in range(1000))
    aside = next(name for name in names if not name.exists())
    run.path.rename(aside)
    undo.callback(aside.rename, run.path)
    return aside
