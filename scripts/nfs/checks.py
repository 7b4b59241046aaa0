"""The commit and the fence, from two mounts of one network file system: `checks.py ONE OTHER`."""

import os
import shutil
import sys
import time
from pathlib import Path

from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format.manifest import FORMAT, FileEntry, Manifest, file_name
from resumer.errors import Superseded
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Saved

RUNS = [RunDir(Path(mount, "run")) for mount in sys.argv[1:]]


def write(stores, step):
    """Have a rank on each client write its file. Return rank 0's draft, and the manifest."""
    for store in stores:
        assert not store.draft(step, step).path.exists()  # The client caches that.
    for rank, store in enumerate(stores):
        store.begin(step, step).place_for(file_name(rank)).write_bytes(b"1234")
    entries = [FileEntry(file_name(rank), rank, 4, "0" * 16) for rank in range(len(stores))]
    return stores[0].draft(step, step), Manifest(FORMAT, "id", step, len(stores), 0.0, entries)


def steps(run):
    return [folder.step for folder in check.candidates(run.checkpoints)]


def no_save_waits_for_a_cache():
    stores = [DirectoryStore(run, 1) for run in RUNS]
    assert not stores[1].path.exists() and RUNS[1].saved() is None and not steps(RUNS[1])
    began = time.monotonic()
    stores[0].fence()
    for step in range(1, 21):
        draft, manifest = write(stores, step)
        draft.commit(manifest)
        RUNS[0].write_saved(Saved(step, 0.0, 1, 0.0, 8))
        assert steps(RUNS[1])[0] == RUNS[1].saved().step == step
    assert time.monotonic() - began < 20


def a_fenced_attempt_neither_commits_nor_prunes():
    old = DirectoryStore(RUNS[0], 1)
    draft, manifest = write([old], 21)
    oldest = old.list()[-1]
    remove = shutil.rmtree
    shutil.rmtree = lambda *_, **__: None  # The fence has renamed the workspace, and has yet to delete it.
    DirectoryStore(RUNS[1], RUNS[1].new_attempt().number).fence()
    shutil.rmtree = remove
    for change in (lambda: draft.commit(manifest), lambda: old.delete(oldest)):
        try:
            change()
        except Superseded:
            continue
        sys.exit("A fenced attempt has changed the checkpoints.")
    assert steps(RUNS[1]) == list(range(20, 0, -1))


RUNS[0].create("run")
RUNS[0].new_attempt()
os.listdir(sys.argv[2])
no_save_waits_for_a_cache()
a_fenced_attempt_neither_commits_nor_prunes()
print("All holds on NFS.")
