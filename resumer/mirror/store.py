"""A bucket as a store. Each of its checkpoints comes with the run's code and records, less the files with secrets."""

from __future__ import annotations

import functools
import os
import stat
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from resumer.checkpoint import check
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import FileEntry, Folder, Manifest
from resumer.errors import InputError, Superseded
from resumer.job import secrets
from resumer.mirror import contents
from resumer.mirror.bucket import Bucket, Unreachable
from resumer.mirror.contents import Chunks, Commit, Digests, Owner, Place
from resumer.rundir import copies, files
from resumer.rundir.code_snapshot import MAX_CONFIG_BYTES
from resumer.rundir.layout import RunDir, token
from resumer.rundir.records import Mirrored

_RECORDS = (
    "run.json",
    "job.yaml",
    "metrics.jsonl",
    "rollbacks.json",
    "loops.json",
    "attempts/*/*.json*",
    "evaluations/*/evaluation.json",
)

_GROUP_OR_OTHERS = stat.S_IRGRP | stat.S_IROTH


class TakenOver(Superseded, InputError):
    """The mirror belongs to another run, or to another copy of this one."""


class BucketFolder(Folder):
    """A file is fetched when it is first opened, and kept until `close`."""

    def __init__(self, bucket: Bucket, place: Place) -> None:
        self.bucket = bucket
        self.place = place
        self.step = place.step
        self.name = check.folder_name(place.step)
        self._copies: dict[str, tempfile.TemporaryDirectory[str]] = {}

    @functools.cached_property
    def commit(self) -> Commit:
        return contents.read_commit(self.bucket, self.place)

    def __str__(self) -> str:
        return f"step {self.step} in {self.bucket.url}"

    def open(self, name: str) -> BinaryIO:
        digests = self.commit.files.get(f"checkpoints/{self.name}/{name}")
        if digests is None:
            raise FileNotFoundError(name)
        if name not in self._copies:
            copy = tempfile.TemporaryDirectory(prefix="resumer-")
            contents.fetch(self.bucket, {name: digests}, Path(copy.name))
            self._copies[name] = copy
        return Path(self._copies[name].name, name).open("rb")

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].cleanup()


def listed(bucket: Bucket) -> list[BucketFolder]:
    """Return the checkpoints of the run as it goes on, newest first."""
    places = contents.places(bucket)
    left = contents.left_behind(bucket, places)
    current = contents.current([place for place in places if place not in left])
    return [BucketFolder(bucket, current[step]) for step in sorted(current, reverse=True)]


class BucketStore:
    """The store in a bucket, for one copy of a run."""

    def __init__(self, bucket: Bucket, run: RunDir) -> None:
        self.bucket = bucket
        self.run = run
        self._has_claimed = False

    def fence(self) -> Mirrored:
        if self._has_claimed and self.run.mirrored().url != self.bucket.url:
            raise TakenOver(f"the run was submitted again, and its mirror is no longer {self.bucket.url}.")
        record = claim(self.bucket, self.run)
        self._has_claimed = True
        return record

    def begin(self, serial: int, step: int) -> BucketDraft:
        return BucketDraft(self, serial, step)

    def list(self) -> Sequence[BucketFolder]:
        return listed(self.bucket)

    def delete(self, folder: BucketFolder) -> None:
        """Delete a commit, and those that it has replaced, which would count again. `sweep` frees the chunks."""
        self.fence()
        self._drop_replaced(contents.places(self.bucket))
        self.bucket.delete(folder.place.key)

    def _drop_replaced(self, places: Sequence[Place]) -> set[Place]:
        """Delete the commits that later ones have replaced, and return the others."""
        kept = contents.left_behind(self.bucket, places)
        kept.update(contents.current([place for place in places if place not in kept]).values())
        for place in places:
            if place not in kept:
                self.bucket.delete(place.key)
        return kept

    def sweep(self) -> None:
        """Remove the commits that no longer count, and then the chunks of none. No draft may be open."""
        present = Chunks(self.bucket)  # Listed ahead of the check of the owner, none is a later owner's.
        term = self.fence().term
        places = contents.places(self.bucket)
        if not places or places[-1].term != term:
            return
        current = self._drop_replaced(places)
        lists = (
            digests
            for place in current
            for digests in contents.read_commit(self.bucket, place).files.values()
        )
        present.keep_only({digest for digests in lists for digest in digests})


class BucketDraft:
    """A checkpoint on its way to the bucket. The chunks of one that is given up serve the next try, or are swept."""

    def __init__(self, store: BucketStore, serial: int, step: int) -> None:
        self._store = store
        self._serial = serial
        self._step = step
        self.sent: Digests = {}
        """The checkpoint's files that are in the bucket. Other nodes may have sent them."""
        code = copies.files_in(store.run.code)
        self._withheld = withheld(store.run)
        self._code = sorted(set(code) - set(self._withheld))
        store.bucket.restrict(_modes(store.run, [*self._code, *_records(store.run)])["."])

    @functools.cached_property
    def _chunks(self) -> Chunks:
        return Chunks(self._store.bucket)

    def add(self, source: Folder, entries: Sequence[FileEntry]) -> None:
        self.sent |= self._chunks.send_checked(source, entries)

    def commit(self, manifest: Manifest) -> BucketFolder:
        bucket = self._store.bucket
        run = self._store.run
        text = manifests.text_of(manifest).encode()
        size = contents.CHUNK_BYTES
        pieces = [self._chunks.put(text[start : start + size]) for start in range(0, len(text), size)]
        own = {**self.sent, manifests.NAME: pieces}
        paths = {str(path.relative_to(run.path)): path for path in (*self._code, *_records(run))}
        sent = self._chunks.send(
            {name: functools.partial(files.open_plain, path) for name, path in paths.items()}
        )
        sent |= {
            f"checkpoints/{check.folder_name(self._step)}/{name}": digests for name, digests in own.items()
        }
        executable = [name for name, path in paths.items() if os.access(path, os.X_OK)]
        brief = replace(manifest, files=[], audit={}, platform={})
        withheld = [str(path.relative_to(run.path)) for path in self._withheld]
        modes = _modes(run, paths.values())
        commit = Commit(contents.FORMAT, brief, sent, _links(run), executable, modes, withheld)
        place = Place(self._store.fence().term, self._step, self._serial)
        if not bucket.create(place.key, files.record_text(commit).encode()):
            raise Unreachable(f"something else writes to the mirror {bucket.url}.")
        return BucketFolder(bucket, place)


def _records(run: RunDir) -> list[Path]:
    """Return the run's records, and the files of the ends of earlier loops."""
    records = [
        path for pattern in _RECORDS for path in run.path.glob(pattern) if not path.name.startswith(".")
    ]
    ends = [path for path in run.checkpoints.glob("end-of-loop-*/*") if manifests.is_our_file(path.name)]
    return [path for path in (*records, *ends) if path.is_file() and not path.is_symlink()]


def _links(run: RunDir) -> dict[str, str]:
    paths = copies.links_in(run.code)
    return {str(path.relative_to(run.path)): str(path.readlink()) for path in paths}


def _modes(run: RunDir, paths: Collection[Path]) -> dict[str, int]:
    """Return the modes of these files and their folders. That of "." admits only who can read them all."""
    folders = {folder for path in paths for folder in path.parents if run.path in folder.parents}
    if run.checkpoints.exists():
        folders.add(run.checkpoints)
    modes = {
        str(path.relative_to(run.path)): stat.S_IMODE(path.stat().st_mode) for path in (*paths, *folders)
    }
    return modes | {".": allowed_mode(run, [*paths, *folders])}


def claim(bucket: Bucket, run: RunDir) -> Mirrored:
    """Make sure that this copy of the run owns the mirror. Raises TakenOver."""
    record = run.mirrored()
    identity = run.identity()
    if record.url != bucket.url:
        record = Mirrored(bucket.url, token())
        run.write_mirrored(record)
    term = contents.last_term(bucket)
    owner = contents.owner(bucket, term) if term else None
    if owner and owner.token == record.token:
        record = _follow_move(run, record, term, owner.where.partition(":")[2])
    if record.copy_of:
        raise TakenOver(
            f"this run is a copy of {record.copy_of}, so it does not write to that run's mirror, {bucket.url}. "
            "Give it one of its own, with --set mirror=URL."
        )
    origin = None if record.step is None else (record.from_term, record.step)
    ours = Owner(identity.id, record.token, f"{os.uname().nodename}:{run.path}", origin)
    if owner is None or (owner.run_id == ours.run_id and owner.token != ours.token and record.may_take_over):
        term += 1
        if not bucket.create(contents.owner_key(term), files.record_text(ours).encode()):
            return claim(bucket, run)
        if bucket.create(contents.owner_key(term), files.record_text(ours).encode() + b" "):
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
        record = replace(record, term=term, may_take_over=False)
        run.write_mirrored(record)
    return record


def _follow_move(run: RunDir, record: Mirrored, term: int, claimed_at: str) -> Mirrored:
    """Record whether the run was copied or moved since it claimed the mirror.

    One that was moved takes the mirror over anew, which shuts out any copy that cannot be seen from here.
    """
    if record.copy_of or os.path.realpath(claimed_at) == os.path.realpath(run.path):
        return record
    if run.is_copy_of(claimed_at):
        record = replace(record, term=term, copy_of=claimed_at, step=None, time=None)
    else:
        record = replace(record, token=token(), may_take_over=True, from_term=term, step=record.step or 0)
    run.write_mirrored(record)
    return record


def withheld(run: RunDir) -> list[Path]:
    """Return the files of the code snapshot that hold secrets.

    A run cannot be rebuilt without its source, so that stays out only if it spells out a secret, and its mode or
    its name marks it too.
    """
    suffixes = copies.SOURCE | copies.CONFIG
    copied = [
        path for path in copies.files_in(run.code) if path.suffix in suffixes or path.name.startswith(".")
    ]
    is_private = {path: not path.stat().st_mode & _GROUP_OR_OTHERS for path in copied}
    source = [path for path in copied if path.suffix in copies.SOURCE]
    # Under umask 077 all files are private, and a mode says nothing.
    modes_tell = 2 * sum(is_private[path] for path in source) <= len(source)
    secret = []
    for path in copied:
        is_guarded = modes_tell and is_private[path]
        is_marked = is_guarded or any(map(secrets.is_secret_file, path.relative_to(run.code).parts))
        if path.suffix in copies.SOURCE - {".sh"}:
            stays_out = is_marked and _holds_secret(path, path.stat().st_ctime_ns)
        else:
            stays_out = is_marked or _holds_secret(path, path.stat().st_ctime_ns)
        if stays_out:
            secret.append(path)
    return secret


@functools.cache
def _holds_secret(path: Path, version: int) -> bool:
    """Read the file, once for each `version`. One with no suffix, such as `.wandb`, may be a key and nothing else."""
    with files.open_plain(path) as file:
        text = file.read(MAX_CONFIG_BYTES).replace(b"\0", b"").decode(errors="replace")
    return secrets.are_in(text, bare=not path.suffix)


def allowed_mode(run: RunDir, paths: Iterable[Path]) -> int:
    """Return the mode bits of those who can reach the run, and can read all of these paths."""
    needs = [(folder, stat.S_IXOTH) for folder in (run.path, *run.path.parents)]
    needs += [(path, stat.S_IROTH) for path in paths]
    allowed = 0o777
    for path, bit_of_others in needs:
        mode = path.stat().st_mode
        if not mode & bit_of_others:
            allowed &= ~stat.S_IRWXO
            if not mode & (bit_of_others << 3):
                allowed &= ~stat.S_IRWXG
    return allowed
