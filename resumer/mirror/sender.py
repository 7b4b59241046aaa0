"""Send a run's checkpoints to its mirror, and apply its retention there."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from resumer.checkpoint import check, retention
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import Manifest
from resumer.errors import InputError, ResumerError
from resumer.job.spec import Job
from resumer.log import log
from resumer.mirror import commits
from resumer.mirror.bucket import Bucket, Unreachable
from resumer.mirror.commits import CHUNK_BYTES, Commit, Owner, Place
from resumer.rundir import files, mirrored, typed
from resumer.rundir.layout import RunDir, token
from resumer.rundir.mirrored import Mirrored
from resumer.rundir.records import Settings

_RECORDS = (
    "run.json",
    "job.yaml",
    "metrics.jsonl",
    "rollbacks.json",
    "attempts/*/*.json*",
    "evaluations/*/evaluation.json",
)
_HELD = ".mirroring"


class TakenOver(InputError):
    """The mirror belongs to another run, or to another copy of this one."""


def url_of(job: Job, run: RunDir) -> str:
    """The members of a sweep share the job's."""
    return f"{job.mirror}/{run.path.name}" if run.identity().swept else str(job.mirror)


def claim(bucket: Bucket, run: RunDir) -> Mirrored:
    """Make sure that this copy of the run owns the mirror. Raises TakenOver."""
    record, identity = mirrored.read(run), run.identity()
    if record.url != bucket.url:
        mirrored.write(run, record := Mirrored(bucket.url, token()))
    ours = Owner(identity.id, record.token, f"{os.uname().nodename}:{run.path}")
    term = commits.last_term(bucket)
    owner = commits.owner(bucket, term) if term else None
    if owner is None or (owner.run_id == ours.run_id and owner.token != ours.token and record.may_take_over):
        term += 1
        if not bucket.create(commits.owner_key(term), typed.dumps(ours).encode()):
            return claim(bucket, run)
        if bucket.create(commits.owner_key(term), typed.dumps(ours).encode() + b" "):
            raise InputError(
                f"{bucket.url} ignores create-only writes, which a mirror needs. Use other storage."
            )
    elif owner.run_id != ours.run_id:
        raise TakenOver(
            f"{bucket.url} is the mirror of another run, {owner.where}. Give this one a prefix of its own."
        )
    elif owner.token != ours.token:
        raise TakenOver(
            f"{owner.where} has taken this run over, so this copy no longer writes to {bucket.url}."
        )
    if (record.term, record.may_take_over) != (term, False):
        mirrored.write(run, record := replace(record, term=term, may_take_over=False))
    return record


class Sender:
    """Any thread may call `send`."""

    def __init__(self, job: Job, run: RunDir) -> None:
        self._run = run
        self._url = url_of(job, run)
        self._env = job.env
        self._settings = Settings.of(job)
        self._lock = threading.Lock()
        self._sent: dict[int, tuple[float, dict[str, float]]] | None = None
        """By step: when the checkpoint that the mirror has was made, and its values."""
        self._commits: dict[Place, Commit] = {}
        self._is_fenced = False

    def send(self) -> bool:
        """The newest checkpoint, the milestones and the best, as far as the mirror lacks them. Never raises."""
        with self._lock:
            try:
                if not self._is_fenced and (self._sent is None or self._wanted()):
                    self._catch_up(Bucket(self._url, self._env))
            except (ResumerError, OSError) as error:
                self._is_fenced, self._sent = isinstance(error, TakenOver), None
                self._note_error(
                    f"{error} Training goes on." if isinstance(error, Unreachable) else str(error)
                )
                return False
            return True

    def _wanted(self) -> list[Manifest]:
        found = retention.manifests_of(self._run)
        steps = {*sorted(found)[-1:], *retention.kept_on_purpose(found, self._settings)}
        newest_first = (found[step] for step in sorted(steps, reverse=True))
        return [each for each in newest_first if (self._sent or {}).get(each.step) != _mark(each)]

    def _catch_up(self, bucket: Bucket) -> None:
        record = claim(bucket, self._run)
        places = commits.places(bucket)
        self._commits = {place: self._commits.get(place) or commits.read(bucket, place) for place in places}
        current = commits.current(places)
        self._sent = {step: _mark(self._commits[place].manifest) for step, place in current.items()}
        if (
            places and places[-1].term != record.term
        ):  # A new owner's first commit says where it goes on from.
            self._sent.pop(max(retention.manifests_of(self._run), default=0), None)
        chunks = set(bucket.names("chunks"))
        for manifest in self._wanted():
            with contextlib.suppress(FileNotFoundError):  # It was pruned before it could be held.
                self._commit(bucket, record.term, manifest, chunks)
        self._prune(bucket)
        newest = max(commits.current(sorted(self._commits)), default=None)
        mirrored.write(
            self._run, replace(record, step=newest, time=time.time() if self._commits else None, error=None)
        )

    def _commit(self, bucket: Bucket, term: int, manifest: Manifest, chunks: set[str]) -> None:
        run = self._run
        with self._held(manifest.step) as held, ThreadPoolExecutor(commits.THREADS) as pool:
            code = [
                Path(folder, name) for folder, inner, names in os.walk(run.code) for name in (*inner, *names)
            ]
            records = (
                path
                for pattern in _RECORDS
                for path in run.path.glob(pattern)
                if not path.name.startswith(".")
            )
            ends = (
                path for path in run.checkpoints.glob("end-of-loop-*/*") if manifests.is_our_file(path.name)
            )
            others = (path for path in (*code, *records, *ends) if path.is_file() and not path.is_symlink())
            paths = held | {
                str(path.relative_to(run.path)): path for path in others if "__pycache__" not in path.parts
            }
            sent = dict(zip(paths, self._send_files(bucket, pool, list(paths.values()), chunks), strict=True))
            links = {
                str(path.relative_to(run.path)): str(path.readlink()) for path in code if path.is_symlink()
            }
            executable = [name for name, path in paths.items() if os.access(path, os.X_OK)]
        commit = Commit(
            commits.FORMAT, replace(manifest, files=[], audit={}, platform={}), sent, links, executable
        )
        claim(bucket, run)
        place = Place(term, manifest.step, 1 + max((each.serial for each in self._commits), default=0))
        if not bucket.create(place.key, typed.dumps(commit).encode()):
            raise Unreachable(f"something else writes to the mirror {bucket.url}.")
        self._commits[place] = commit
        self._sent = {**(self._sent or {}), manifest.step: _mark(manifest)}

    @contextlib.contextmanager
    def _held(self, step: int) -> Iterator[dict[str, Path]]:
        """A second name for each file of the checkpoint, so that pruning cannot take it away meanwhile."""
        source, held = self._run.checkpoints / check.folder_name(step), self._run.path / _HELD
        shutil.rmtree(held, ignore_errors=True)
        held.mkdir()
        try:
            files.link_or_copy(source / manifests.NAME, held / manifests.NAME)
            entries = manifests.read(held).files
            for entry in entries:
                files.link_or_copy(source / entry.name, held / entry.name)
            check.check_bytes(held, entries)
            yield {f"checkpoints/{source.name}/{path.name}": path for path in held.iterdir()}
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _send_files(
        self, bucket: Bucket, pool: ThreadPoolExecutor, paths: list[Path], chunks: set[str]
    ) -> list[list[str]]:
        def send(path: Path, offset: int) -> str:
            with files.open_plain(path) as file:
                data = os.pread(file.fileno(), CHUNK_BYTES, offset)
            if (name := commits.digest(data)) not in chunks:
                bucket.put(f"chunks/{name}", data)
                chunks.add(name)
            return name

        work = [
            [pool.submit(send, path, at) for at in range(0, path.stat().st_size, CHUNK_BYTES)]
            for path in paths
        ]
        try:
            return [[each.result() for each in futures] for futures in work]
        finally:
            pool.shutdown(cancel_futures=True)

    def _prune(self, bucket: Bucket) -> None:
        """Commits first. What is listed ahead of the check of the owner cannot be a later owner's."""
        chunks = [name for name in bucket.names("chunks") if re.fullmatch(r"[0-9a-f]{32}", name)]
        term = claim(bucket, self._run).term
        current = commits.current(sorted(self._commits))
        if not any(place.term == term for place in current.values()):
            return
        found = {step: self._commits[place].manifest for step, place in current.items()}
        kept = {current[step] for step in retention.to_keep(found, max(found), self._settings)}
        for place in self._commits.keys() - kept:
            bucket.delete(place.key)
            del self._commits[place]
        used = {
            name for commit in self._commits.values() for names in commit.files.values() for name in names
        }
        with ThreadPoolExecutor(commits.THREADS) as pool:
            list(pool.map(bucket.delete, [f"chunks/{name}" for name in chunks if name not in used]))

    def _note_error(self, text: str) -> None:
        with contextlib.suppress(ResumerError, OSError):
            record = mirrored.read(self._run)
            if record.error is None or self._is_fenced:
                log.warning(text)
                mirrored.write(self._run, replace(record, error=text))


def _mark(manifest: Manifest) -> tuple[float, dict[str, float]]:
    """It changes if the step is saved again, or evaluated."""
    return manifest.created, {name: value for name, value in manifest.values.items() if math.isfinite(value)}
