"""What the run directory, the nodes' memory and a bucket all promise."""

import itertools
import shutil

import pytest
import torch

from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.format.trees import State
from resumer.checkpoint.interop import load
from resumer.checkpoint.memory_store import Holder, MemoryDraft, MemoryStore
from resumer.checkpoint.reader import Checkpoint
from resumer.checkpoint.writer import Part
from resumer.errors import Damaged, Superseded
from resumer.mirror.bucket import Bucket
from resumer.mirror.store import BucketStore
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Mirrored

SERIALS = itertools.count(1)


class InMemory(MemoryStore):
    """The memory with the calls that the other two have. The ranks need none of them."""

    def begin(self, serial, step):
        return DraftInMemory(self, super().begin(serial, step).generation)

    def fence(self):
        self.keep_only(None)

    def list(self):
        committed = [each for each in self.generations().values() if each.committed]
        return [*{each.step: each for each in reversed(committed)}.values()][::-1]

    def delete(self, folder):
        self.keep_only([name for name, each in self.generations().items() if each.step != folder.step])


class DraftInMemory(MemoryDraft):
    def add(self, source, entries):
        for entry in entries:
            with source.open(entry.name) as original, self.place_for(entry.name).open("wb") as copy:
                shutil.copyfileobj(original, copy)
        check.check_bytes(self.generation, entries)
        self.hand_in(entries)

    def commit(self, manifest):
        self.commit_text(manifests.text_of(manifest).encode())
        return self.generation

    def abort(self):
        self._store.keep_only([name for name in self._store.generations() if name != self.generation.name])


def new_run(path):
    run = RunDir(path)
    run.create("run")
    return run


@pytest.fixture(params=["directory", "memory", "bucket"])
def take_over(request, tmp_path):
    """A function that gives the next writer's store."""
    run = new_run(tmp_path / "run")
    numbers = itertools.count(1)
    if request.param == "memory":
        Holder(str(tmp_path))

    def next_store():
        number = next(numbers)
        if request.param == "directory":
            store = DirectoryStore(run, run.new_attempt().number)
        elif request.param == "memory":
            store = InMemory(str(tmp_path), number)
        else:
            url = request.getfixturevalue("url")
            copy = RunDir(shutil.copytree(run.path, tmp_path / f"copy-{number}"))
            copy.write_mirrored(Mirrored(url, f"copy {number}", may_take_over=True))
            store = BucketStore(Bucket(url), copy)
        store.fence()
        return store

    return next_store


@pytest.fixture
def source(tmp_path):
    """A function that makes a checkpoint of two ranks on disk."""
    store = DirectoryStore(new_run(tmp_path / "source"), 1)
    store.fence()

    def make(step, value):
        state = State()
        state.add("value", torch.full([100], value))
        part = Part(state, tensors.fingerprint_all(state.tensors), {0: State(), 1: State()}, 2)
        draft = store.begin(next(SERIALS), step)
        entries = part.write(draft, step, None, False, lambda: None)
        return draft.commit(Manifest(FORMAT, "id", step, 2, 0.0, entries))

    return make


def filled(store, folder):
    draft = store.begin(next(SERIALS), folder.step)
    draft.add(folder, folder.manifest().files)
    return draft


def save(store, folder):
    filled(store, folder).commit(folder.manifest())


def values(store):
    found = []
    for folder in store.list():
        found.append((folder.step, load.read(Checkpoint(folder, folder.manifest()))["value"][0].item()))
        folder.close()
    return found


def test_only_what_is_committed_is_listed_newest_first(take_over, source):
    store = take_over()
    save(store, source(1, 1.0))
    draft = filled(store, second := source(2, 2.0))
    assert values(store) == [(1, 1.0)]
    draft.commit(second.manifest())
    unfinished = filled(store, source(3, 3.0))
    if not isinstance(store, BucketStore):  # There it is just left.
        unfinished.abort()
    assert values(store) == values(take_over()) == [(2, 2.0), (1, 1.0)]


def test_a_second_save_of_a_step_replaces_the_first_for_good(take_over, source):
    store = take_over()
    for step, value in ((1, 1.0), (2, 2.0), (2, 5.0)):
        save(store, source(step, value))
    assert values(store) == [(2, 5.0), (1, 1.0)]
    store.delete(store.list()[0])
    assert values(store) == [(1, 1.0)]


def test_an_earlier_writer_can_neither_commit_nor_delete(take_over, source):
    earlier = take_over()
    save(earlier, source(1, 1.0))
    draft = filled(earlier, second := source(2, 2.0))
    later = take_over()
    with pytest.raises(Superseded):
        draft.commit(second.manifest())
    with pytest.raises(Superseded):
        earlier.delete(earlier.list()[0])
    save(later, source(3, 3.0))
    assert values(later) == [(3, 3.0), (1, 1.0)]


def test_a_damaged_file_is_not_taken_in(take_over, source):
    folder = source(1, 1.0)
    path = folder.path / "rank-00001.safetensors"
    data = bytearray(path.read_bytes())
    data[4100] ^= 1
    path.write_bytes(data)
    with pytest.raises(Damaged, match="checksum"):
        filled(take_over(), folder)


def test_a_checkpoint_goes_back_to_disk_whole(take_over, source, tmp_path):
    store = take_over()
    save(store, source(1, 1.0))
    home = DirectoryStore(new_run(tmp_path / "home"), 1)
    home.fence()
    save(home, store.list()[0])
    assert values(home) == [(1, 1.0)]
    with pytest.raises(FileNotFoundError):
        store.list()[0].open("rank-00002.safetensors")
