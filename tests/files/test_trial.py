"""In a trial, file operations behave as they do on a real copy, and the originals stay as they are."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from resumer.files import functions, sandbox
from resumer.files.trial import Trial
from tests.files.operations import OPERATIONS, fill, late, play
from tests.support.project import contents


@settings(max_examples=200)
@given(st.lists(OPERATIONS, max_size=8))
@example([(late("rename"), "d", "moved"), (late("remove"), "d/../a")])
@pytest.mark.long
def test_any_operations_give_what_they_give_on_a_copy(operations):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := Path(name))
        expected = play(fill(root / "copy"), operations)
        before = contents(fill(root / "original"))
        undo = functions.install(Trial(f"{name}/scratch/.files/trial", [f"{name}/scratch"]))
        try:
            found = play(root / "original", operations)
        finally:
            undo()
        assert found == expected
        assert contents(root / "original") == before


@pytest.mark.skipif(not sandbox.has_landlock(), reason="this kernel has no Landlock")
def test_the_kernel_refuses_a_write_that_is_not_redirected(tmp_path):
    (tmp_path / "run").mkdir()
    script = (
        "import pathlib, sqlite3; from resumer.files import trial; trial.install(pathlib.Path('run'), 'run')\n"
        "sqlite3.connect('run/own.db').execute('create table t (x)')\n"
        "sqlite3.connect('other.db').execute('create table t (x)')"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "line 3" in done.stderr and "unable to open" in done.stderr
    assert os.listdir(tmp_path) == ["run"]


def test_removing_a_scratch_folder_does_not_reach_the_files_that_it_mirrors(tmp_path):
    (tmp_path / "run/own").mkdir(parents=True)
    (tmp_path / f"run/.files/scratch-1/tree{tmp_path}/run/own").mkdir(parents=True)
    (tmp_path / "run/own/file").touch()
    undo = functions.install(Trial(f"{tmp_path}/run/.files/trial", [f"{tmp_path}/run"]))
    try:
        shutil.rmtree(tmp_path / "run/.files/scratch-1")
    finally:
        undo()
    assert sorted(contents(tmp_path / "run")) == [".files", "own", "own/file"]
