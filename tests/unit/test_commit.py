"""The commit rule: power cuts, superseded attempts and pruning."""

import itertools
import os
import shutil

import pytest
import torch

import resumer
from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.manifest import Manifest
from resumer.checkpoint.format.trees import State
from resumer.checkpoint.retention import Pruner, to_keep
from resumer.checkpoint.writer import Part
from resumer.errors import Superseded
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings

SERIALS = itertools.count()


def write(workspace, step, value, **values):
    (state := State()).add("value", torch.full([100], value))
    part = Part(state, tensors.fingerprint_all(state.tensors), {rank: State() for rank in range(2)}, 2)
    entries = part.write(draft := workspace.begin(next(SERIALS), step), step, None, False, lambda: None)
    return draft, Manifest(1, "id", step, 2, 0.0, entries, values=values)


def commit(draft, manifest):
    draft.commit(manifest)


def save(workspace, step, value, keep=1):
    commit(*write(workspace, step, value))
    Pruner(workspace, Settings(keep=keep)).prune(step)


def take_over(run):
    (workspace := DirectoryStore(run, run.new_attempt().number)).fence()
    return workspace


@pytest.fixture
def run(tmp_path):
    (run := RunDir(tmp_path / "run")).create("run")
    return run


class Disk:
    """Follows the real file operations, and knows what a power cut after each could leave.

    A file's bytes are safe once it is synced, and a folder's entries once that folder is. Until then the
    cut may show either the synced version or the current one, for each folder by itself.
    """

    def __init__(self, root, monkeypatch):
        self.root, self.synced, self.cuts, self.held = root, {}, [], []
        self.synced = self.look()
        for name in ("fsync", "rename", "replace", "mkdir", "unlink", "rmdir"):
            monkeypatch.setattr(os, name, self.watched(name, getattr(os, name)))

    def look(self):
        found = {}
        for path in [self.root, *self.root.rglob("*")]:
            self.held.append(os.open(path, os.O_RDONLY))  # so that no inode number is used again
            found[path.stat().st_ino] = (
                {p.name: p.stat().st_ino for p in path.iterdir()} if path.is_dir() else path.read_bytes()
            )
            if self.held[-1:] and [os.fstat(each).st_ino for each in self.held].count(path.stat().st_ino) > 1:
                os.close(self.held.pop())
        return found

    def watched(self, name, real):
        def call(*args, **kwargs):
            real(*args, **kwargs)
            now = self.look()
            if name == "fsync" and (inode := os.fstat(args[0]).st_ino) in now:
                self.synced[inode] = now[inode]
            self.cuts.append((dict(self.synced), now))

        return call

    def images(self):
        for synced, now in self.cuts:
            unsynced = [
                inode
                for inode, content in now.items()
                if isinstance(content, dict) and synced.get(inode) != content
            ]
            for count in range(len(unsynced) + 1):
                for lucky in itertools.combinations(unsynced, count):
                    yield (
                        {inode: type(content)() for inode, content in now.items()}
                        | synced
                        | {i: now[i] for i in lucky}
                    )

    def build(self, image, path, inode=None):
        content = image.get(inode or self.root.stat().st_ino, b"")
        if isinstance(content, bytes):
            path.write_bytes(content)
            return
        path.mkdir()
        for name, child in content.items():
            self.build(image, path / name, child)


def survivors(run, tmp_path, monkeypatch, step):
    """The value in the newest checkpoint after each possible power cut, or None if that is not whole."""
    save(workspace := take_over(run), 1, 1.0)
    with monkeypatch.context() as patch:
        disk = Disk(run.checkpoints, patch)
        save(workspace, step, 2.0)
    values = []
    for number, image in enumerate(disk.images()):
        (after := RunDir(tmp_path / f"cut-{number}")).create("run")
        disk.build(image, after.checkpoints)
        DirectoryStore(after, 2).fence()
        try:
            values.append(resumer.load(after.path)["value"][0].item())
        except resumer.ResumerError:
            values.append(None)
    for descriptor in disk.held:
        os.close(descriptor)
    return values


@pytest.mark.parametrize("step", [1, 2], ids=["the same step again", "the next step"])
def test_a_power_cut_at_any_operation_leaves_the_old_or_the_new_checkpoint_whole(
    run, tmp_path, monkeypatch, step
):
    values = survivors(run, tmp_path, monkeypatch, step)
    assert set(values) == {1.0, 2.0} and values[-1] == 2.0 and len(values) > 30


def test_without_the_syncs_of_folders_a_power_cut_would_lose_both(run, tmp_path, monkeypatch):
    monkeypatch.setattr("resumer.rundir.files.sync_directory", lambda path: None)
    assert None in survivors(run, tmp_path, monkeypatch, 2)


def test_a_superseded_attempt_can_neither_commit_nor_prune(run):
    stale = take_over(run)
    for step in (1, 2):
        save(stale, step, 1.0, keep=2)
    draft, manifest = write(stale, 3, 1.0)
    asleep_since_start = DirectoryStore(run, run.new_attempt().number)
    current = take_over(run)
    for act in (
        lambda: draft.commit(manifest),
        lambda: write(stale, 4, 1.0),
        lambda: Pruner(stale, Settings(keep=1)).prune(2),
        asleep_since_start.fence,
    ):
        with pytest.raises(Superseded):
            act()
    assert [candidate.step for candidate in check.candidates(run.checkpoints)] == [2, 1]
    save(current, 3, 2.0)


def test_pruning_goes_on_when_someone_deletes_an_old_checkpoint_meanwhile(run, monkeypatch):
    workspace, rename = take_over(run), os.rename
    save(workspace, 1, 1.0)
    commit(*write(workspace, 2, 2.0))
    monkeypatch.setattr(os, "rename", lambda source, target: (shutil.rmtree(source), rename(source, target)))
    Pruner(workspace, Settings(keep=1)).prune(2)
    assert [candidate.step for candidate in check.candidates(run.checkpoints)] == [2]


def test_retention_keeps_the_last_every_nth_and_the_best(run):
    workspace = take_over(run)
    pruner = Pruner(workspace, Settings(keep=2, keep_every=4, keep_best="min val loss"))
    for step, loss in enumerate([5, float("nan"), 1, 3, 1, 4, 4, 4, 4, 4], 1):
        commit(*write(workspace, step, 0.0, **{"val loss": loss}))
        pruner.prune(step)
    assert [candidate.step for candidate in check.candidates(run.checkpoints)] == [10, 9, 8, 4, 3]
    found = {1: saved(accuracy=2.0), 2: saved(accuracy=1.0), 3: saved()}
    assert to_keep(found, 3, Settings(keep=1, keep_best="max accuracy")) == {1, 3}


def saved(accuracy=None, **facts):
    return Manifest(2, "id", 0, 1, 0.0, [], values={"accuracy": accuracy} if accuracy else {}, **facts)


def test_what_an_earlier_submit_kept_on_purpose_stays():
    rules = {"keep": 4, "keep_every": 5, "keep_best": "max accuracy"}
    found = {step: saved(accuracy=9 if step == 3 else 1, **rules) for step in range(1, 12)}
    found |= {step: saved(accuracy=10, keep=1) for step in range(12, 17)}
    assert to_keep(found, 16, Settings(keep=1)) == {3, 5, 8, 9, 10, 11, 16}


def test_a_checkpoint_that_only_repeats_the_best_value_is_not_the_best():
    found = {1: saved(accuracy=1, logged_here=["accuracy"]), 3: saved(accuracy=2, logged_here=[]), 4: saved()}
    assert to_keep(found, 4, Settings(keep=1, keep_best="max accuracy")) == {1, 4}


def test_a_file_that_never_shows_is_not_committed(run, monkeypatch):
    monkeypatch.setattr("resumer.checkpoint.directory_store.VISIBLE_SECONDS", 0.2)
    draft, manifest = write(take_over(run), 1, 1.0)
    (draft.path / "rank-00001.safetensors").unlink()
    with pytest.raises(resumer.ResumerError, match=r"rank 1 wrote its file.*Every node must share"):
        draft.commit(manifest)
    assert check.candidates(run.checkpoints) == []
