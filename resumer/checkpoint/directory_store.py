"""The run directory as a store, and its commit rule.

Each attempt has a workspace of its own, `checkpoints/.attempt-N`. The ranks write and sync their files
in a folder there. One rank then checks that it sees every file, renames the manifest into that folder,
syncs it, and renames the folder to `checkpoints/step-N`. So a folder of that name is whole from the
moment that it appears. Removal is the same in reverse: a rename into the workspace, then the deletion.

A new attempt takes away the workspaces of all earlier ones. Every change to `checkpoints/` is a rename from
or to a workspace, so a superseded attempt can neither commit nor prune, and no lock is needed for that.
On NFS a client still reaches a folder that was renamed, until it is deleted. So an attempt also looks for a later one
just before it commits or prunes.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from resumer.checkpoint import check
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import DiskFolder, FileEntry, Folder, Manifest
from resumer.checkpoint.format.rankfile import RankFile
from resumer.errors import Damaged, ResumerError, Superseded
from resumer.rundir import files
from resumer.rundir.layout import RunDir, token

VISIBLE_SECONDS = 90.0
"""How long a file that another node has synced may take to show here. NFS caches for up to 60 s."""
_REMOVAL_TRIES = 3


class DirectoryStore:
    """The store in the run directory. One attempt makes every change to `checkpoints/` through its workspace."""

    def __init__(self, run: RunDir, attempt: int) -> None:
        self.run = run
        self.attempt = attempt
        self.path = run.checkpoints / f".attempt-{attempt:03}"

    def fence(self) -> Sequence[int]:
        """Shut earlier attempts out, and return the steps of the drafts that they had left. One rank calls it."""
        files.make_folder(self.run.checkpoints, parents=False)
        files.sync_directory(self.run.path)
        self.path.mkdir(exist_ok=True)
        # In this order: a later attempt either shows here, or has yet to look for this workspace.
        if self.run.last_attempt_number() > self.attempt:
            self.path.rmdir()
            raise Superseded
        unfinished: list[int] = []
        for name in files.folders(self.run.checkpoints):
            match = re.fullmatch(r"\.attempt-([0-9]+)", name)
            if match and int(match[1]) < self.attempt:
                unfinished += _steps_of_drafts(self.run.checkpoints / name)
                doomed = self._remove(self.run.checkpoints / name)
                for _ in range(_REMOVAL_TRIES):  # The earlier attempt may have added a file meanwhile.
                    shutil.rmtree(doomed, ignore_errors=True)
        for candidate in check.candidates(self.run.checkpoints):
            if candidate.path.suffix == check.REPLACEMENT:
                self._promote(candidate.path)
        return sorted(unfinished)

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def list(self) -> Sequence[DiskFolder]:
        return check.candidates(self.run.checkpoints)

    def draft(self, serial: int, step: int) -> DiskDraft:
        """Return the draft of this save, which may not be begun yet."""
        return DiskDraft(self, self.path / f"draft-{serial}-{check.folder_name(step)}")

    def begin(self, serial: int, step: int) -> DiskDraft:
        """Make the draft's folder, unless another rank has. Every rank calls it."""
        draft = self.draft(serial, step)
        deadline = time.monotonic() + VISIBLE_SECONDS
        while True:
            try:
                files.exists_now(self.path)
                files.make_folder(draft.path, parents=False)
                return draft
            except OSError as error:
                self.require_current()
                # The workspace may be new to this node's cache, or stand where an older run's did.
                unseen = error.errno in (errno.ENOENT, errno.ESTALE, errno.EEXIST) and self.run.exists()
                if not unseen or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def commit(self, draft: Path, manifest: Manifest) -> DiskFolder:
        """Make a draft a checkpoint. One rank calls it, once all have synced their files."""
        final = self.run.checkpoints / check.folder_name(manifest.step)
        _require_ours(final)
        try:
            self._await_files(draft, manifest)
            manifests.write(draft, manifest)
            # No rename replaces a folder, so a second save of a step stands beside the first for a moment.
            target = final.with_suffix(check.REPLACEMENT) if os.path.lexists(final) else final
            self.require_current()
            os.rename(draft, target)
        except FileNotFoundError:
            self.require_current()
            raise
        files.sync_directory(self.run.checkpoints)
        if target != final:
            self._promote(target)
        return DiskFolder(final, manifest.step)

    def keep(self, checkpoint: Path, name: str) -> None:
        """Give a committed checkpoint a second name, by links where that is possible. One rank calls it."""
        final = self.run.checkpoints / name
        draft = self.path / f"kept-{token()}"
        _require_ours(final)
        draft.mkdir()
        for file in filter(manifests.is_our_file, os.listdir(checkpoint)):
            files.link_or_copy(checkpoint / file, draft / file)
        files.sync_directory(draft)
        self._remove(final)
        os.rename(draft, final)
        files.sync_directory(self.run.checkpoints)

    def require_current(self) -> None:
        if self.run.last_attempt_number() > self.attempt:
            raise Superseded

    def delete(self, folder: DiskFolder) -> None:
        self.require_current()
        self._remove(folder.path)

    def _remove(self, folder: Path) -> Path:
        """Return the name under which it was deleted."""
        doomed = self.path / f"removed-{token()}"
        try:
            os.rename(folder, doomed)
        except FileNotFoundError:
            self.require_current()
            return doomed  # Someone else has deleted it.
        files.sync_directory(self.run.checkpoints)
        shutil.rmtree(doomed, ignore_errors=True)
        return doomed

    def set_aside(self, folder: Path) -> Path:
        aside = folder.with_name(f"damaged-{folder.name}-attempt-{self.attempt:03}")
        os.rename(folder, aside)
        files.sync_directory(self.run.checkpoints)
        return aside

    def _promote(self, replacement: Path) -> None:
        final = replacement.with_suffix("")
        for name in check.other_files(final):
            os.rename(final / name, replacement / name)
        self._remove(final)
        os.rename(replacement, final)
        files.sync_directory(self.run.checkpoints)

    def _await_files(self, draft: Path, manifest: Manifest) -> None:
        deadline = time.monotonic() + VISIBLE_SECONDS
        waiting = list(manifest.files)
        while waiting:
            try:
                check.check_sizes(draft, waiting[-1:])
                waiting.pop()
            except Damaged as problem:
                os.listdir(draft)  # It makes an NFS client look again, and fails if the workspace has gone.
                if time.monotonic() > deadline:
                    raise ResumerError(
                        f"rank {waiting[-1].rank} wrote its file, but as rank 0 sees it, {problem}. "
                        f"Every node must share {self.run.checkpoints}."
                    ) from None
                time.sleep(0.1)


class DiskDraft:
    """Implements `Draft`."""

    def __init__(self, store: DirectoryStore, path: Path) -> None:
        self._store = store
        self.path = path
        self.parts = path.with_name(f"{path.name}-parts")
        """Copies that are under way. Several nodes may add the same file at once."""

    def place_for(self, name: str) -> Path:
        return self.path / name

    def link(self, source: DiskFolder, entry: FileEntry, *, thorough: bool) -> bool:
        """Link an earlier checkpoint's file. The two share its fate, so with `thorough` it is checked whole first."""
        try:
            file = RankFile(source, entry)
            if thorough:
                check.check_blocks(file, file.all_blocks())
            os.link(source.path / entry.name, self.path / entry.name)
        except (OSError, Damaged):
            return False
        return True

    def add(self, source: Folder, entries: Sequence[FileEntry]) -> None:
        files.make_folder(self.parts, parents=False)
        for entry in entries:
            with tempfile.TemporaryDirectory(dir=self.parts, ignore_cleanup_errors=True) as folder:
                with source.open(entry.name) as original:
                    files.copy(original, Path(folder, entry.name))
                check.check_bytes(DiskFolder(Path(folder)), [entry])
                os.rename(Path(folder, entry.name), self.path / entry.name)

    def commit(self, manifest: Manifest) -> DiskFolder:
        folder = self._store.commit(self.path, manifest)
        with contextlib.suppress(OSError):
            self.parts.rmdir()
        return folder

    def abort(self) -> None:
        for folder in (self.path, self.parts):
            shutil.rmtree(folder, ignore_errors=True)


def _steps_of_drafts(workspace: Path) -> list[int]:
    matches = (re.fullmatch(r"draft-\d+-step-(\d+)", name) for name in files.folders(workspace))
    return [int(match[1]) for match in matches if match]


def _require_ours(folder: Path) -> None:
    if os.path.lexists(folder) and not check.is_ours(folder):
        raise ResumerError(f"{folder} exists, and resumer did not write it. Give that folder another name.")
