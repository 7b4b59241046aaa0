"""A log that the shell writes anew in each attempt keeps its earlier lines, and no other file is touched."""

import errno
import os
import shutil
import subprocess

import pytest

from resumer.files.shell_logs import ShellLogs
from resumer.rundir.layout import RunDir
from tests.files import light

FIRST = "the loss of step 1\n"
SECOND = "the loss of step 2\n"


def logs_of(project, ignored=()):
    return ShellLogs(RunDir(project / "run"), project, ignored)


@pytest.fixture
def project(tmp_path):
    """A project whose first attempt has printed one line, which a process of its script has written to `log`."""
    project = tmp_path / "project"
    project.mkdir()
    run = light.new_run(project / "run")
    run.new_attempt().rank_log(0).write_text(FIRST)
    for name in ("log", "database"):
        (project / name).write_text(FIRST)
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        "exec >>log 3<>database; echo >&2; read _", shell=True, cwd=project, **pipes
    ) as shell:
        shell.stderr.readline()
        logs_of(project).note([shell.pid])
    run.new_attempt().rank_log(0).write_text(SECOND)
    return project


def test_the_next_lead_joins_what_a_killed_one_has_left(project):
    logs_of(project).copy()
    (project / "log").write_text(SECOND)
    logs_of(project).copy()
    (project / "log").write_text("")
    logs_of(project).join()
    logs_of(project).join()
    assert (project / "log").read_text() == FIRST + SECOND


def test_a_full_disk_loses_neither_part(project, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    logs_of(project).copy()
    (project / "log").write_text(SECOND)
    with monkeypatch.context() as patches, pytest.raises(OSError):
        patches.setattr(os, "fsync", full)
        logs_of(project).join()
    assert (project / "log").read_text() == SECOND and sorted(os.listdir(project)) == [
        "database",
        "log",
        "run",
    ]
    logs_of(project).join()
    assert (project / "log").read_text() == FIRST + SECOND


def test_a_log_that_one_attempt_has_only_removed_gets_its_lines_in_the_next(project):
    logs_of(project).copy()
    (project / "log").unlink()
    logs_of(project).join()
    logs_of(project).copy()
    (project / "log").write_text(SECOND)
    logs_of(project).join()
    assert (project / "log").read_text() == FIRST + SECOND


@pytest.mark.parametrize(("ignored", "left"), [(["./log"], FIRST), ([], ""), ([], "another job's lines\n")])
def test_a_log_that_is_ignored_or_that_the_user_has_replaced_is_left_to_the_shell(project, ignored, left):
    (project / "log").write_text(left)
    logs_of(project, ignored).copy()
    (project / "log").write_text(SECOND)
    logs_of(project, ignored).join()
    assert (project / "log").read_text() == SECOND


def test_a_copy_of_the_project_joins_only_its_own_log(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    logs_of(copy).copy()
    for folder in (project, copy):
        (folder / "log").write_text(SECOND)
    logs_of(copy).join()
    assert [(folder / "log").read_text() for folder in (project, copy)] == [SECOND, FIRST + SECOND]


def test_a_file_that_was_open_for_reading_too_is_no_log(project):
    logs_of(project).copy()
    (project / "database").write_text(SECOND)
    logs_of(project).join()
    assert (project / "database").read_text() == SECOND


def test_another_jobs_log_is_left_alone_and_the_lines_wait_for_a_later_attempt(project):
    logs_of(project).copy()
    (project / "log").write_text("another job's lines\n")
    logs_of(project).note([])
    logs_of(project).join()
    assert (project / "log").read_text() == "another job's lines\n"
    logs_of(project).copy()
    (project / "log").write_text(SECOND)
    logs_of(project).join()
    assert (project / "log").read_text() == FIRST + SECOND


def test_a_job_that_appends_to_the_same_log_loses_no_line(project):
    logs_of(project).copy()
    (project / "log").write_text(SECOND)
    with (project / "log").open("a") as other:
        logs_of(project).join()
        other.write("theirs\n")
    assert (project / "log").read_text() == f"{FIRST}{SECOND}theirs\n"
