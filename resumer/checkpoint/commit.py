"""The commit rule.

Each attempt has a workspace of its own, `checkpoints/.attempt-N`. The ranks write and sync their files
in a folder there. One rank then checks that it sees every file, renames the manifest into that folder,
syncs it, and renames the folder to `checkpoints/step-N`. So a folder of that name is whole from the
moment that it appears. Removal is the same in reverse: a rename into the workspace, then the deletion.

A new attempt takes away the workspaces of all earlier ones. Every change to `checkpoints/` is a rename from
or to a workspace, so a superseded attempt can neither commit nor prune, and no lock is needed for that.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import time
from pathlib import Path

from resumer.checkpoint import check
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import Manifest
from resumer.errors import Damaged, Refused, ResumerError
from resumer.rundir import files
from resumer.rundir.layout import RunDir, token

VISIBLE_SECONDS = 90.0
"""How long a file that another node has synced may take to show here. NFS caches for up to 60 s."""


class Superseded(Refused):
    def __init__(self) -> None:
        super().__init__("a later attempt has taken over this run, so this one ends without saving.")


class AttemptWorkspace:
    """The folder through which one attempt makes every change to `checkpoints/`."""

    def __init__(self, run: RunDir, attempt: int) -> None:
        self.run, self.attempt = run, attempt
        self.path = run.checkpoints / f".attempt-{attempt:03}"

    def take_over(self) -> list[int]:
        """Called by one rank. Returns the steps of the unfinished checkpoints that were thrown away."""
        self.run.checkpoints.mkdir(exist_ok=True)
        files.sync_directory(self.run.path)
        self.path.mkdir(exist_ok=True)
        # In this order: a later attempt either shows here, or has yet to look for this workspace.
        if max(self.run.attempt_numbers(), default=0) > self.attempt:
            self.path.rmdir()
            raise Superseded
        unfinished = []
        for name in files.folders(self.run.checkpoints):
            if (match := re.fullmatch(r"\.attempt-([0-9]+)", name)) and int(match[1]) < self.attempt:
                drafts = files.folders(self.run.checkpoints / name)
                unfinished += [int(m[1]) for d in drafts if (m := re.fullmatch(r"draft-\d+-step-(\d+)", d))]
                self.remove(self.run.checkpoints / name)
        for candidate in check.candidates(self.run.checkpoints):
            if candidate.path.suffix == check.REPLACEMENT:
                self._promote(candidate.path)
        return sorted(unfinished)

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def draft(self, serial: int, step: int) -> Path:
        return self.path / f"draft-{serial}-{check.folder_name(step)}"

    def open_draft(self, serial: int, step: int) -> Path:
        """Called by every rank."""
        draft, deadline = self.draft(serial, step), time.monotonic() + VISIBLE_SECONDS
        while True:
            try:
                draft.mkdir(exist_ok=True)
                return draft
            except OSError as error:
                self.require_current()
                # The workspace may be new to this node's cache, or stand where an older run's did.
                unseen = error.errno in (errno.ENOENT, errno.ESTALE, errno.EEXIST) and self.run.exists()
                if not unseen or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def commit(self, draft: Path, manifest: Manifest) -> Path:
        """Called by one rank, once all have synced their files."""
        final = self.run.checkpoints / check.folder_name(manifest.step)
        _require_ours(final)
        try:
            self._await_files(draft, manifest)
            manifests.write(draft, manifest)
            # No rename replaces a folder, so a second save of a step stands beside the first for a moment.
            target = final.with_suffix(check.REPLACEMENT) if os.path.lexists(final) else final
            os.rename(draft, target)
        except FileNotFoundError:
            self.require_current()
            raise
        files.sync_directory(self.run.checkpoints)
        if target != final:
            self._promote(target)
        return final

    def keep(self, checkpoint: Path, name: str) -> None:
        """Called by one rank. Give a committed checkpoint a second name, by links where that is possible."""
        final, draft = self.run.checkpoints / name, self.path / f"kept-{token()}"
        _require_ours(final)
        draft.mkdir()
        for file in filter(manifests.is_our_file, os.listdir(checkpoint)):
            files.link_or_copy(checkpoint / file, draft / file)
        files.sync_directory(draft)
        self.remove(final)
        os.rename(draft, final)
        files.sync_directory(self.run.checkpoints)

    def require_current(self) -> None:
        if max(self.run.attempt_numbers(), default=0) > self.attempt:
            raise Superseded

    def remove(self, folder: Path) -> None:
        doomed = self.path / f"removed-{token()}"
        try:
            os.rename(folder, doomed)
        except FileNotFoundError:
            self.require_current()
            return  # Someone else has deleted it.
        files.sync_directory(self.run.checkpoints)
        shutil.rmtree(doomed, ignore_errors=True)

    def set_aside(self, folder: Path) -> Path:
        aside = folder.with_name(f"damaged-{folder.name}-attempt-{self.attempt:03}")
        os.rename(folder, aside)
        files.sync_directory(self.run.checkpoints)
        return aside

    def _promote(self, replacement: Path) -> None:
        for name in check.other_files(final := replacement.with_suffix("")):
            os.rename(final / name, replacement / name)
        self.remove(final)
        os.rename(replacement, final)
        files.sync_directory(self.run.checkpoints)

    def _await_files(self, draft: Path, manifest: Manifest) -> None:
        deadline, waiting = time.monotonic() + VISIBLE_SECONDS, list(manifest.files)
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


def _require_ours(folder: Path) -> None:
    if os.path.lexists(folder) and not check.is_ours(folder):
        raise ResumerError(f"{folder} exists, and resumer did not write it. Give that folder another name.")
