"""Send a run's checkpoints to its mirror, and apply its retention there."""

from __future__ import annotations

import contextlib
import math
import random
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from resumer.checkpoint import check, retention
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import DiskFolder, Manifest
from resumer.errors import ResumerError
from resumer.job.spec import Job
from resumer.log import log
from resumer.mirror import contents
from resumer.mirror.bucket import Bucket, Unreachable
from resumer.mirror.contents import Digests
from resumer.mirror.store import BucketStore, TakenOver
from resumer.rundir import files, presence
from resumer.rundir.layout import RunDir, token
from resumer.rundir.records import Settings

FIRST_PAUSE_SECONDS = 10.0
LONGEST_PAUSE_SECONDS = 400.0

_HELD = ".mirroring"

Help = Callable[[str, Path], Digests]
"""Given the mirror's URL and a checkpoint's folder, it has other nodes send files. Returns those that were sent."""


def url_of(job: Job, run: RunDir) -> str:
    """Return the run's mirror. Each member of a sweep has a folder in the job's."""
    return f"{job.mirror}/{run.path.name}" if run.identity().swept else str(job.mirror)


class Sender:
    """Keeps one run's mirror up to date. Any thread may call `send`."""

    def __init__(self, job: Job, run: RunDir, get_help: Help = lambda *_: {}) -> None:
        self._run = run
        self._url = url_of(job, run)
        self._env = job.env
        self._settings = Settings.of(job)
        self._get_help = get_help
        self._lock = threading.Lock()
        self._sent: dict[int, tuple[float, dict[str, float]]] | None = None
        """By step: when the checkpoint that the mirror has was made, and its values."""
        self._proofs_sent: dict[int, set[tuple[str, int]]] = {}
        """By step: the proofs that went with the commit. A stop writes its proof only after its checkpoint."""
        self._is_fenced = False
        self._pause = 0.0

    def pause_after_failure(self) -> float:
        """Return how long to wait. Each try reads a whole checkpoint, and many runs may share the storage."""
        return self._pause * random.uniform(1, 1.5)

    def send(self) -> bool:
        """Send the newest checkpoint, the milestones and the best, as far as the mirror lacks them. Never raises."""
        with self._lock:
            try:
                if not self._is_fenced and (self._sent is None or self._wanted()):
                    with presence.lock_for_sending(self._run.path):
                        self._catch_up(BucketStore(Bucket(self._url, self._env), self._run))
            except (ResumerError, OSError) as error:
                self._is_fenced = isinstance(error, TakenOver)
                self._sent = None
                self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
                self._note_error(
                    f"{error} Training goes on." if isinstance(error, Unreachable) else str(error)
                )
                return False
            self._pause = 0.0
            return True

    def _wanted(self) -> list[Manifest]:
        found = retention.manifests_of(self._run)
        steps = {*sorted(found)[-1:], *retention.kept_on_purpose(found, self._settings)}
        newest_first = (found[step] for step in sorted(steps, reverse=True))
        lacking = [
            manifest for manifest in newest_first if (self._sent or {}).get(manifest.step) != _mark(manifest)
        ]
        newest = found[max(found)] if found else None
        if newest and newest not in lacking and newest.step in self._proofs_sent:
            has_new_proof = self._proofs(newest) != self._proofs_sent[newest.step]
            return [newest] * has_new_proof + lacking
        return lacking

    def _proofs(self, manifest: Manifest) -> set[tuple[str, int]]:
        """Return the name and the time of each proof that the checkpoint's attempt has written."""
        paths = self._run.attempt(manifest.attempt).path.glob("proof-*.json")
        return {(path.name, path.stat().st_mtime_ns) for path in paths}

    def _catch_up(self, store: BucketStore) -> None:
        record = store.fence()
        there = {folder.step: folder for folder in store.list()}
        self._sent = {step: _mark(folder.commit.manifest) for step, folder in there.items()}
        # A new owner's first commit says where it goes on from.
        if all(folder.place.term != record.term for folder in there.values()):
            self._sent.pop(max(retention.manifests_of(self._run), default=0), None)
        serial = max((place.serial for place in contents.places(store.bucket)), default=0)
        for manifest in self._wanted():
            serial += 1
            with contextlib.suppress(FileNotFoundError):  # It was pruned before it could be held.
                self._commit(store, serial, manifest.step)
                self._sent[manifest.step] = _mark(manifest)
        newest = self._prune(store, record.term)
        now = None if newest is None else time.time()
        self._run.write_mirrored(replace(record, step=newest, time=now, error=None))

    def _commit(self, store: BucketStore, serial: int, step: int) -> None:
        with self._held(step) as held:
            manifest = retention.completed(held.manifest(), self._run)
            draft = store.begin(serial, step)
            draft.sent |= self._get_help(self._url, held.path)
            draft.add(held, [entry for entry in manifest.files if entry.name not in draft.sent])
            self._proofs_sent[step] = self._proofs(manifest)
            draft.commit(manifest)

    @contextlib.contextmanager
    def _held(self, step: int) -> Iterator[DiskFolder]:
        """Give each file a second name, so that pruning cannot take it away. No node has that name in its cache."""
        source = self._run.checkpoints / check.folder_name(step)
        for name in files.folders(self._run.path):
            if re.fullmatch(rf"{_HELD}(-[0-9a-f]{{12}})?", name):
                shutil.rmtree(self._run.path / name, ignore_errors=True)
        held = self._run.path / f"{_HELD}-{token()}"
        held.mkdir()
        try:
            files.link_or_copy(source / manifests.NAME, held / manifests.NAME)
            for entry in manifests.read(held).files:
                files.link_or_copy(source / entry.name, held / entry.name)
            yield DiskFolder(held, step)
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _prune(self, store: BucketStore, term: int) -> int | None:
        """Prune the mirror, and return its newest step. An earlier owner's commits stay until this one has sent one."""
        there = store.list()
        if any(folder.place.term == term for folder in there):
            found = {folder.step: folder.commit.manifest for folder in there}
            kept = retention.to_keep(found, max(found), self._settings)
            for folder in there:
                if folder.step not in kept:
                    store.delete(folder)
            store.sweep()
        return there[0].step if there else None

    def _note_error(self, text: str) -> None:
        with contextlib.suppress(ResumerError, OSError):
            record = self._run.mirrored()
            if record.error is None or self._is_fenced:
                log.warning(text)
                self._run.write_mirrored(replace(record, error=text))


def _mark(manifest: Manifest) -> tuple[float, dict[str, float]]:
    """Return something that changes if the step is saved again, or evaluated."""
    return manifest.created, {name: value for name, value in manifest.values.items() if math.isfinite(value)}
