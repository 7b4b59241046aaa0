"""`resumer fork`: a new, paused run that starts from a checkpoint of another. The parent is only read."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from resumer.checkpoint import check, retention
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import DiskFolder
from resumer.control import prepare, submit
from resumer.errors import Damaged, InputError
from resumer.files import history
from resumer.job import secrets
from resumer.job.load import load_changed, load_recorded
from resumer.job.spec import Job
from resumer.rundir import code_snapshot, files, loops, registry, rollbacks
from resumer.rundir.enums import Wanted
from resumer.rundir.layout import RunDir, drafted
from resumer.rundir.records import Identity, Origin, Saved

_LONGEST_PATH = 4096


def fork(
    parent: RunDir, folder: Path, step: int | str | None, overrides: Sequence[str], refresh_code: bool
) -> Identity:
    run = RunDir(Path(os.path.realpath(folder)))
    source = retention.choose(parent, step)
    if os.path.lexists(run.path) or run.path.is_relative_to(parent.path):
        raise InputError(
            f"{run.path} exists, or lies inside the run. Name a new folder, such as {parent.path}-2."
        )
    if (overrides or refresh_code) and not parent.job_file.exists():
        raise InputError(
            f"{parent.path} has no job file to change. Fork it as it is, and start your script on the fork."
        )
    job = _job(parent, run, overrides) if parent.job_file.exists() else None
    changed = bool(overrides) or refresh_code or not (job and job.code.snapshot)
    # Half a fork would look like a new run, and start from zero.
    with submit.starting([run]), drafted(run.path, f"fork-{run.path.name}") as draft:
        identity = fill(
            RunDir(draft),
            parent,
            source,
            job,
            name=run.path.name,
            is_changed=changed,
            refresh_code=refresh_code,
        )
    files.sync_directory(run.path.parent)
    if job and (before := parent.recorded_submission()):  # So that `resume` goes to the same scheduler.
        run.begin_empty_series(Wanted.PAUSE, before.scheduler, before.job_file)
    registry.add(run)
    return identity


def fill(
    run: RunDir,
    parent: RunDir,
    source: DiskFolder | None,
    job: Job | None,
    *,
    name: str = "",
    is_changed: bool,
    refresh_code: bool,
) -> Identity:
    """Make a run that goes on from a checkpoint of the parent, or with no `source` begins as the parent did."""
    old = parent.identity()
    identity = run.create(
        job.name if job else name,
        format=old.format,
        seed=old.seed,
        placeholders=old.placeholders,
        older_launch=old.older_launch,
        file_view=old.file_view,
        forked_from=source and Origin(str(parent.path), old.name, old.id, source.step, is_changed),
    )
    if source:
        saved = _link(source.path, run.checkpoints / source.path.with_suffix("").name, identity)
        run.write_saved(Saved(saved.step, time.time(), 0, 0.0, saved.size))
        for kept in files.folders(parent.checkpoints):
            with contextlib.suppress(Damaged):
                if (
                    kept.startswith("end-of-loop-")
                    and manifests.read(parent.checkpoints / kept).step <= saved.step
                ):
                    _link(parent.checkpoints / kept, run.checkpoints / kept, identity)
        _copy_metrics(parent, run, saved.step)
        history.hand_down(parent, run, history.mark_of(saved.attempt, saved.audit))
    if job:
        _record(job, parent, run, refresh_code)
    return identity


def _job(parent: RunDir, run: RunDir, overrides: Sequence[str]) -> Job:
    job = load_changed(parent.job_file, overrides, run.path)

    def own(text: str) -> str:
        """Redirect paths into the parent's directory, or the fork would write there."""
        return moved(text, job.workdir, parent.path, run.path)

    mirror = job.mirror if job.mirror != load_recorded(parent.job_file).mirror else None
    slurm = {name: value for name, value in job.slurm.items() if name not in ("dependency", "begin")}
    return replace(
        job,
        mirror=mirror,
        args=tuple(map(own, job.args)),
        env={k: own(v) for k, v in job.env.items()},
        slurm=slurm,
    )


def moved(text: str, workdir: Path, old: Path, new: Path) -> str:
    """Return the text, with `new` in place of each path to `old`: absolute, relative or through a link."""
    breaks = [match.start() for match in re.finditer(r"""[=,:\s'"\[\]]""", text)]
    ends = sorted({*breaks, *(index for index, character in enumerate(text) if character == "/"), len(text)})
    for start in (0, *(index + 1 for index in breaks)):
        for end in (end for end in ends if start < end <= start + _LONGEST_PATH):
            path = os.path.expanduser(os.path.expandvars(text[start:end]))
            if os.path.isdir(workdir / path) and os.path.samefile(workdir / path, old):
                return f"{text[:start]}{new}{moved(text[end:], workdir, old, new)}"
    return text


def _link(source: Path, target: Path, identity: Identity) -> manifests.Manifest:
    """Share a checkpoint's rank files, which never change. The manifest names the run, and is written anew."""
    manifest = manifests.read(source)
    check.check_sizes(source, manifest.files)
    target.mkdir(parents=True)
    for entry in manifest.files:
        files.link_or_copy(source / entry.name, target / entry.name)
    inputs = {key: value for key, value in manifest.audit.get("inputs", {}).items() if key != "refreshes"}
    started_with = {**manifest.started_with, "forked": True}
    audit = {**manifest.audit, "inputs": inputs}
    manifests.write(
        target, replace(manifest, run_id=identity.id, attempt=0, started_with=started_with, audit=audit)
    )
    files.sync_directory(target.parent)
    return manifest


def _copy_metrics(parent: RunDir, run: RunDir, step: int) -> None:
    """Copy the records up to this step byte for byte, since the checkpoint has an offset into them."""
    with (
        contextlib.suppress(FileNotFoundError),
        files.open_plain(parent.metrics) as lines,
        run.metrics.open("xb") as copy,
    ):
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] > step:
                    return
            copy.write(line)


def _record(job: Job, parent: RunDir, run: RunDir, refresh_code: bool) -> None:
    files.replace(run.job_file, prepare.recorded(job))
    prepare.require_fit(job, run)
    if skipped := rollbacks.read(parent).skipped:
        rollbacks.write(run, rollbacks.Rollbacks(skipped=skipped))
    takes_code = refresh_code or not parent.code.exists()
    found = loops.read(parent.path)
    if job.is_ported and (found or takes_code):
        loops.write(run.path, found or loops.Loops())
    if job.code.snapshot and takes_code:
        code_snapshot.take(job, run, secrets.among({**os.environ, **job.env}).values())
    elif job.code.snapshot:
        shutil.copytree(parent.code, run.code, symlinks=True)
