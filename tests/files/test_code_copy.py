"""Which runs read a file from their snapshot, and which from the project."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from resumer.files.code_copy import CodeCopy
from resumer.files.view import View
from resumer.job.load import load
from resumer.rundir import code_snapshot
from resumer.rundir.layout import RunDir


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text("script: train.py")
    Path("train.py").touch()
    edit({"old": 1})


def edit(results):
    """As a user does, some time before or after any run writes."""
    Path("results.json").write_text(json.dumps(results))
    for mark in Path("runs").glob("**/.written/*"):
        os.utime(mark, (0, 0))


def submit(name):
    job = load(Path("job.yaml"), [f"run_dir=runs/{name}"]).job
    run = RunDir(job.run_dir)
    run.create(name, swept={"--lr": "1"} if "/" in name else {})
    code_snapshot.take(job, run, [])
    return run


@contextlib.contextmanager
def running(run, is_resume=False, in_set_up=False):
    view = View(run, 1, 0, (), CodeCopy(Path.cwd(), run.code, is_resume=is_resume))
    undo = view.install()
    try:
        if not in_set_up:
            view.train()
        yield view
    finally:
        undo()


def read():
    return json.loads(Path("results.json").read_text())


def write_in_place(text):
    Path("results.json").write_text(text)


def write_by_renaming(text):
    Path("draft.json").write_text(text)
    os.replace("draft.json", "results.json")


def write_by_descriptor(text):
    with os.fdopen(os.open("results.json", os.O_WRONLY | os.O_TRUNC), "w") as file:
        file.write(text)


def add(run, key, write=write_in_place):
    with running(run):
        write(json.dumps({**read(), key: 1}))


@pytest.mark.parametrize("write", [write_in_place, write_by_renaming, write_by_descriptor])
def test_members_and_other_runs_keep_one_anothers_entries(write):
    runs = {name: submit(name) for name in ("sweep/a", "sweep/b", "other-sweep/a", "single")}
    for name, run in runs.items():
        add(run, name, write)
    assert list(read()) == ["old", *runs]
    assert list(Path("runs").glob("**/overwritten-*")) == []


VIEW = """
import pathlib, sys
from resumer.files import code_copy, trial, view
from resumer.rundir.layout import RunDir
run = RunDir(pathlib.Path(sys.argv[1]))
if "trial" in sys.argv:
    trial.install(run.path, str(run.path))
view.View(run, 1, 0, (), code_copy.CodeCopy(pathlib.Path.cwd(), run.code, is_resume=False)).install()
"""
WRITES = f"""{VIEW}
pathlib.Path("results.json").write_text("[]")
"""


def test_a_member_that_runs_meanwhile_and_a_later_submit_see_each_write():
    first, second = submit("sweep/a"), submit("sweep/b")
    with running(second):
        assert read() == {"old": 1}
        subprocess.run([sys.executable, "-c", WRITES, first.path], check=True)
        assert read() == []
    edit({})
    later = submit("later")
    add(first, "first")
    add(later, "later")
    assert list(read()) == ["first", "later"]


def test_a_file_that_a_run_wrote_before_the_submit_is_still_safe_from_edits():
    add(submit("earlier"), "earlier")
    edit({"as submitted": 1})
    run = submit("run")
    edit({"edited": 1})
    with running(run):
        assert read() == {"as submitted": 1}


def test_a_resumed_set_up_reads_what_the_first_one_read():
    paused, other = submit("paused"), submit("other")
    with running(paused, in_set_up=True):
        read()
    add(other, "other")
    with running(paused, is_resume=True, in_set_up=True) as view:
        assert list(read()) == ["old"]
        view.train()
        assert list(read()) == ["old", "other"]


def test_changes_that_a_script_could_not_see_are_kept_when_it_writes_over_them():
    run = submit("run")
    edit({"by hand": 1})
    add(run, "run")
    (kept,) = run.path.glob("overwritten-*-results.json")
    assert json.loads(kept.read_text()) == {"by hand": 1}


PICKLES = f"""{VIEW}
import copy, importlib.machinery, io, os, pickle, posix
import safetensors
functions = [open, io.open, io.open_code, safetensors.serialize_file]
functions += [getattr(os, name) for name in posix.__dict__ if name in os.__all__ and callable(getattr(os, name))]
for function in functions:
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function, function
pickle.dumps(importlib.machinery.SourceFileLoader("a", "a.py").get_filename)
sys.stdout.buffer.write(pickle.dumps([open, os.stat, os.utime]))
"""


@pytest.mark.parametrize("kind", ["run", "trial"])
def test_the_functions_that_are_replaced_can_be_pickled_and_load_in_plain_python(kind):
    pickled = subprocess.check_output([sys.executable, "-c", PICKLES, submit("run").path, kind])
    assert pickle.loads(pickled) == [open, os.stat, os.utime]
