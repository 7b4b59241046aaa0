"""Rebuild a run directory from its mirror alone."""

from __future__ import annotations

import contextlib
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from resumer.checkpoint import check, retention
from resumer.checkpoint.format import manifest as manifests
from resumer.errors import InputError
from resumer.mirror import contents
from resumer.mirror.bucket import Bucket, is_url
from resumer.mirror.store import BucketFolder
from resumer.rundir.enums import Action, Reason, Wanted
from resumer.rundir.layout import RunDir, token
from resumer.rundir.records import Mirrored, Saved


def offered(bucket: Bucket, owner: int | None = None) -> dict[int, BucketFolder]:
    """Return the last commit of each step, with those that were left behind. `owner` ignores later owners."""
    places = [place for place in contents.places(bucket) if owner is None or place.term <= owner]
    return {place.step: BucketFolder(bucket, place) for place in places}


def choose(bucket: Bucket, step: int | str | None, owner: int | None = None) -> BucketFolder:
    """Pick a checkpoint by its step, "best", or None for the last owner's newest."""
    current = offered(bucket, owner)
    if not current:
        raise InputError(f"{bucket.url} holds no checkpoint. Give the `mirror` of a run that has saved.")
    newest = max(current.values(), key=lambda folder: folder.place)
    if step == "best":
        found = {number: folder.commit.manifest for number, folder in current.items()}
        rule = newest.commit.manifest.keep_best
        step = retention.best_step(found, rule) if rule else None
        if step is None:
            raise InputError(
                f"{bucket.url} has no best checkpoint. Set checkpoint.keep_best, and log that value."
            )
    if step is not None and step not in current:
        raise InputError(
            f"{bucket.url} has no checkpoint of step {step}. It has {', '.join(map(str, sorted(current)))}."
        )
    return newest if step is None else current[int(step)]


def download(source: BucketFolder, run: RunDir, *, with_tensors: bool = True) -> None:
    """Download a commit into an empty folder. The run is then paused at its step."""
    bucket = source.bucket
    commit = source.commit
    usual_mode = stat.S_IMODE(run.path.stat().st_mode)
    run.path.chmod(usual_mode & ~0o077)  # Until each file has its own mode
    _fetch(bucket, commit.files, run, with_tensors=with_tensors)
    for name, mode in (dict.fromkeys(commit.executable, 0o755) | commit.modes).items():
        if name != "." and (run.path / name).exists():
            (run.path / name).chmod(mode & 0o777)
    run.path.chmod(usual_mode & (commit.modes.get(".", 0o777) | 0o7700))
    for name, target in commit.links.items():
        (run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (run.path / name).symlink_to(target)
    step = commit.manifest.step
    folder = run.checkpoints / check.folder_name(step)
    manifest = manifests.read(folder)
    if with_tensors:
        check.check_sizes(folder, manifest.files)
    run.write_saved(Saved(step, manifest.created, manifest.attempt, 0.0, manifest.size))
    if last := run.last_record():
        paused = replace(last, ended=last.ended or manifest.created, end_step=step, error=None)
        run.attempt(last.number).write_record(replace(paused, reason=Reason.PAUSED, action=Action.PAUSE))
    run.begin_empty_series(Wanted.PAUSE, "slurm")
    record = Mirrored(bucket.url, token(), step=step, time=manifest.created)
    run.write_mirrored(replace(record, may_take_over=True, from_term=source.place.term))


def _fetch(bucket: Bucket, listed: dict[str, list[str]], run: RunDir, *, with_tensors: bool) -> None:
    wanted = {
        name: digests for name, digests in listed.items() if with_tensors or not name.endswith(".safetensors")
    }
    contents.fetch(bucket, wanted, run.path)


@contextlib.contextmanager
def borrowed(
    url: str, step: int | str | None = None, *, with_tensors: bool, all_steps: bool = False
) -> Iterator[RunDir]:
    """Give the mirrored run, in a temporary folder."""
    if not is_url(url):
        raise InputError(f"{url} is no mirror's URL. Those begin with s3://, gs:// or az://.")
    bucket = Bucket(url)
    with tempfile.TemporaryDirectory(prefix="resumer-") as folder:
        run = RunDir(Path(folder))
        download(choose(bucket, step), run, with_tensors=with_tensors)
        for source in offered(bucket).values() if all_steps else ():
            own = {name: digests for name, digests in source.commit.files.items() if source.name in name}
            _fetch(bucket, own, run, with_tensors=with_tensors)
        for candidate in () if with_tensors else check.candidates(run.checkpoints):
            for entry in candidate.manifest().files:  # Holes of the right sizes
                with (candidate.path / entry.name).open("wb") as file:
                    file.truncate(entry.size)
        yield run
