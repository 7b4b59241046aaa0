"""`resumer pull`, and what `submit` and `resume` do about a job's mirror before they start it."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from resumer.control import prepare
from resumer.errors import InputError
from resumer.job import secrets
from resumer.job.load import load_recorded
from resumer.job.render import render
from resumer.job.spec import Job
from resumer.mirror import contents, sender, store
from resumer.mirror import pull as pulling
from resumer.mirror.bucket import Bucket, Unreachable, is_url
from resumer.rundir import code_snapshot, copies, files, registry
from resumer.rundir.layout import RunDir, drafted

MOST_LISTED = 20


def try_out(job: Job) -> list[str]:
    """Claim the mirror. Storage that is down is worth a note, and so is a later owner. Another run's is refused."""
    if not job.mirror:
        return []
    run = RunDir(job.run_dir)
    try:
        store.claim(Bucket(sender.url_of(job, run), job.env, retries=1), run)
    except Unreachable as error:
        return [f"warning: {error} The run starts all the same, and keeps trying."]
    except store.TakenOver as error:
        if not run.mirrored().term:
            raise
        return [f"warning: {error}"]
    return []


def secrets_left_out(job: Job) -> list[str]:
    """Say which files the mirror will lack, while the user still has them."""
    run = RunDir(job.run_dir)
    names = [str(path.relative_to(run.code)) for path in store.withheld(run)] if job.mirror else []
    if not names:
        return []
    return [f"These files seem to hold secrets, and stay out of the mirror: {', '.join(names)}. Keep a copy."]


def pull(url: str, folder: Path, step: int | str | None, owner: int | None) -> tuple[RunDir, Job, list[str]]:
    """Rebuild a run in a new folder. Also returns what to tell the user."""
    run = RunDir(Path(os.path.realpath(folder)))
    if os.path.lexists(run.path) and (not run.path.is_dir() or any(run.path.iterdir())):
        raise InputError(f"{run.path} exists already. Name a new folder.")
    if not is_url(url) and not os.path.isdir(url):
        raise InputError(f"{url} is neither a folder nor a URL such as s3://bucket/prefix.")
    bucket = Bucket(url.rstrip("/") if is_url(url) else os.path.abspath(url))
    source = pulling.choose(bucket, step, owner)
    with drafted(run.path, "pull") as path:
        path.mkdir(parents=True)
        draft = RunDir(path)
        pulling.download(source, draft)
        job = load_recorded(draft.job_file)
        for name in source.commit.withheld:  # As for data, a link into the project stands for each.
            link = draft.path / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(code_snapshot.root_of(job) / name.removeprefix("code/"))
        job = _at_home(job, draft, run.path)
        job = replace(job, mirror=bucket.url.rpartition("/")[0] if draft.identity().swept else bucket.url)
        files.replace(draft.job_file, render(job))
    submission = run.recorded_submission()
    assert submission is not None
    run.write_submission(submission)  # It names the folder.
    registry.add(run)
    return run, job, [*_to_supply(run, source.commit.withheld), *_later_steps(source)]


def _to_supply(run: RunDir, withheld: list[str]) -> list[str]:
    """Say which of the project's files neither the mirror nor this machine has."""
    keys = []
    others = []
    for link in copies.links_in(run.code):
        if os.path.exists(link):
            continue
        if str(link.relative_to(run.path)) in withheld or secrets.is_secret_file(link.name):
            keys.append(str(link.readlink()))
        else:
            others.append(str(link.readlink()))
    if len(others) > MOST_LISTED:
        others[MOST_LISTED:] = [f"and {len(others) - MOST_LISTED} more, to which links in {run.code} lead"]
    notes = []
    if keys:
        notes.append("\n  ".join(["A mirror holds no secrets. Supply these files before you resume:", *keys]))
    if others:
        notes.append("\n  ".join(["A mirror holds no data. Supply those that the script needs:", *others]))
    return notes


def _later_steps(source: store.BucketFolder) -> list[str]:
    """Say which checkpoints a resume from this one leaves behind, and how to get them."""
    later: dict[int, set[int]] = {}
    for place in contents.places(source.bucket):
        if place.step > source.step:
            later.setdefault(place.term, set()).add(place.step)
    return [
        f"The mirror keeps the later steps {sorted(steps)}. To pull one, pass --owner {term} --step N."
        for term, steps in later.items()
    ]


def _at_home(job: Job, draft: RunDir, home: Path) -> Job:
    """Return the job for its new place. If the project's folder does not exist, make an empty one beside the run."""
    old = code_snapshot.root_of(job)
    new = home.with_name(f"{home.name}-project")
    job = replace(job, run_dir=home)
    if os.path.isdir(job.workdir):  # False too where this user may not look.
        return job
    if os.path.lexists(new):
        raise InputError(f"{new} exists already, and the script would write there. Name another folder.")
    if not job.code.snapshot:
        raise InputError(
            f"the run has no copy of its code, and {job.workdir} does not exist here. Put the project there."
        )
    code_snapshot.relink(draft, old, new)
    job = prepare.moved(job, lambda path: new / path.relative_to(old) if path.is_relative_to(old) else path)
    job.workdir.mkdir(parents=True, exist_ok=True)
    return job
