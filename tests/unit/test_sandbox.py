"""Under the overlay, file operations behave as they do on a real copy, and the originals stay as they are."""

import glob
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resumer.patches.sandbox import landlock, redirect
from resumer.patches.sandbox.overlay import Overlay
from tests.support.project import contents

FILES = st.sampled_from(
    ["a", "new", "d/b", "d/new", "d/e/c", "to-a", "to-d/b", "made/x", "d/../a", "moved/b"]
)
FOLDERS = st.sampled_from(["d", "d/e", "made", "empty", "moved"])


def late(name):
    return lambda *paths: getattr(os, name)(*paths)


def append(path):
    with open(path, "a") as file:
        file.write("+")


def through_a_temporary_file(path):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path) or ".", delete=False) as file:
        file.write("swapped")
    try:
        os.replace(file.name, path)
    finally:
        Path(file.name).unlink(missing_ok=True)


OPERATIONS = st.one_of(
    st.tuples(st.sampled_from([append, late("remove"), through_a_temporary_file, os.path.islink]), FILES),
    st.tuples(
        st.sampled_from([lambda path: Path(path).write_text("w"), lambda path: os.chmod(path, 0o600)]), FILES
    ),
    st.tuples(
        st.sampled_from([late("mkdir"), late("rmdir"), shutil.rmtree, lambda path: sorted(os.listdir(path))]),
        FOLDERS,
    ),
    st.tuples(
        st.sampled_from([late("rename"), shutil.copy2]), FILES, st.sampled_from(["new", "d/new", "d/e/c"])
    ),
    st.tuples(st.just(late("rename")), st.just("d"), st.just("moved")),
    st.tuples(st.just(shutil.copytree), st.just("d"), st.just("made")),
)


def fill(folder):
    (folder / "d/e").mkdir(parents=True)
    (folder / "empty").mkdir()
    for name in ("a", "d/b", "d/e/c"):
        (folder / name).write_text(name)
    (folder / "to-a").symlink_to("a")
    (folder / "to-d").symlink_to("d")
    return folder


def play(folder, operations):
    os.chdir(folder)
    results = []
    for function, *paths in operations:
        try:
            results.append(function(*paths))
        except OSError as error:
            results.append(type(error))
    return results, contents("."), sorted(glob.glob("**", recursive=True))


@settings(max_examples=200)
@given(st.lists(OPERATIONS, max_size=8))
def test_any_operations_give_what_they_give_on_a_copy(operations):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := Path(name))
        expected = play(fill(root / "copy"), operations)
        before = contents(fill(root / "original"))
        undo = redirect.install(Overlay(f"{name}/scratch/overlay", [f"{name}/scratch"]))
        try:
            found = play(root / "original", operations)
        finally:
            undo()
        assert found == expected
        assert contents(root / "original") == before


@pytest.mark.skipif(not landlock.available(), reason="this kernel has no Landlock")
def test_the_kernel_refuses_a_write_that_is_not_redirected(tmp_path):
    (tmp_path / "run").mkdir()
    script = (
        "import pathlib, sqlite3; from resumer.patches import sandbox; sandbox.install(pathlib.Path('run'), 'run')\n"
        "sqlite3.connect('run/own.db').execute('create table t (x)')\n"
        "sqlite3.connect('other.db').execute('create table t (x)')"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "line 3" in done.stderr and "unable to open" in done.stderr
    assert os.listdir(tmp_path) == ["run"]
