"""A project whose own shell script starts the ranks of tests/scripts/unedited_ddp.py."""

import functools
import os
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

from resumer.rundir.layout import RunDir
from tests.support.project import Project
from tests.support.ranks import SCRIPTS


def prepare(project, *, holds):
    shutil.copy(SCRIPTS / "unedited_ddp.py", project.folder / "train.py")
    project.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    if holds:
        (project.folder / "marks").mkdir()
        (project.folder / "marks").chmod(0o777)
    return project


def write(project, text, *, holds=True):
    """Write train.sh, whose run is runs/train."""
    (project.folder / "train.sh").write_text("#!/bin/bash\n" + textwrap.dedent(text).lstrip("\n"))
    project.run = RunDir(project.folder / "runs/train")
    return prepare(project, holds=holds)


def holding(project, count):
    """Wait until the ranks hold in step 6, and return their process ids."""

    def ids():
        last = project.run.last_record()
        assert not (last and last.action in ("fail", "complete")), project.story()
        marks = [project.folder / "marks" / name for name in sorted(os.listdir(project.folder / "marks"))]
        return [int(text) for mark in marks if "holding" in mark.name and (text := mark.read_text())]

    project.wait_for(lambda: len(ids()) == count, "the ranks to hold")
    return ids()


def release(project):
    (project.folder / "marks/release").touch()


def outputs(folder):
    return {name: (folder / name).read_text() for name in ("log", "weights")}


@functools.cache
def reference(count):
    """Return the outputs of plain Python, or from three ranks on those of an undisturbed job."""
    with tempfile.TemporaryDirectory() as folder:
        project = prepare(Project(folder), holds=False)
        if count == 1:
            project.call("python", "train.py")
        else:
            project.job(script="train.py", port=True, procs_per_node=count).submit()
        return outputs(project.folder / "out")
