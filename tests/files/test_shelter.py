"""The run's outputs outlast what a shell does ahead of the training."""

import errno
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from resumer.errors import Refused
from resumer.files import history, journal, shelter
from resumer.rundir.layout import token
from tests.files import light
from tests.support.project import contents

FIRST_LINES = "rm -rf out; mkdir out; echo step >out/log.csv"


def train(attempt):
    os.makedirs("out/samples")
    attempt.resume()
    for step in range(4):
        Path(f"out/{9 - step}.pt").write_text(f"weights {step}")
        os.utime(f"out/{9 - step}.pt", (step, step))
        with open("out/log.csv", "a") as log:
            print(step, file=log)
    os.symlink("6.pt", "out/latest")
    attempt.save()


def shell(work, lines):
    subprocess.run(["bash", "-ec", lines], cwd=work, check=True)


@pytest.fixture(autouse=True)
def own_shelters(monkeypatch):
    """Name them by this process, since the tests that run beside it have theirs in /dev/shm too."""
    monkeypatch.setattr(shelter, "token", lambda: f"{os.getpid()}-{token()}")


@pytest.fixture(params=["one file system", "two"])
def trained(request, tmp_path):
    """A run that has written into `work`, and whose next attempt is about to start its script."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if request.param == "two" else tmp_path) as folder:
        work = Path(folder)
        run = light.new_run(tmp_path / "run")
        shell(work, FIRST_LINES)
        light.attempt(run, work, train)
        yield run, run.new_attempt(), work
        release(run, run.attempt(2), work)


def release(run, attempt, work):
    told = []
    shelter.release(run, attempt, str(work), told.append)
    return "\n".join(told)


def set_aside(run):
    return [path.read_text() for path in run.path.glob("attempts/*/files/**/*") if path.is_file()]


def shelters(run, work):
    folders = (run.path / ".files", work, *work.parents)
    return [path for folder in folders for path in folder.glob(f".resumer-shelter-{os.getpid()}-*")]


@pytest.mark.parametrize(
    "lines", [FIRST_LINES, ": >out/log.csv", "mv out old", "find out -type f -delete", ":"]
)
def test_what_is_removed_or_emptied_comes_back_as_the_run_had_left_it(trained, lines):
    run, attempt, work = trained
    before = contents(work / "out")
    inode = (work / "out/9.pt").stat().st_ino
    shelter.protect(run, attempt, str(work))
    shell(work, lines)
    assert ("brought back" in release(run, attempt, work)) == (lines != ":")
    assert contents(work / "out") == before and (work / "out/samples").is_dir()
    assert ((work / "out/9.pt").stat().st_ino == inode) == ("mv" not in lines), "only a backup needs a copy"
    by_ctime = sorted((work / "out").glob("*.pt"), key=lambda path: (path.stat().st_ctime_ns, path))
    assert [path.stem for path in by_ctime] == list("9876")
    assert shelters(run, work) == []

    def resume(attempt):
        assert attempt.resume((1, 1)).stale == {}

    light.attempt(run, work, resume, folder=attempt)


def test_other_content_is_never_overwritten_and_the_earlier_one_is_kept(trained):
    run, attempt, work = trained
    shelter.protect(run, attempt, str(work))
    shell(work, "rm out/9.pt; echo theirs >out/9.pt; echo more >>out/log.csv")
    assert "written anew" in release(run, attempt, work)
    assert (work / "out/9.pt").read_text() == "theirs\n" and "3\nmore" in (work / "out/log.csv").read_text()
    assert set_aside(run) == ["weights 0"]


def test_after_a_kill_or_a_full_disk_the_next_attempt_brings_them_back(trained, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    run, attempt, work = trained
    before = contents(work / "out")
    shelter.protect(run, attempt, str(work))
    shell(work, FIRST_LINES)
    with monkeypatch.context() as patches, pytest.raises(Refused, match="None is lost"):
        patches.setattr(history, "keep", full)
        release(run, attempt, work)
    release(run, attempt := run.new_attempt(), work)
    shelter.protect(run, attempt, str(work))
    shell(work, FIRST_LINES)
    release(run, attempt, work)
    assert contents(work / "out") == before and shelters(run, work) == []


def test_a_fork_brings_back_nothing_that_its_parent_has_pruned(trained, tmp_path):
    run, _, work = trained
    fork = light.new_run(tmp_path / "fork")
    history.hand_down(run, fork, (1, 1))
    shelter.protect(fork, attempt := fork.new_attempt(), str(work))
    (work / "out/9.pt").unlink()
    assert release(fork, attempt, work) == "" and not (work / "out/9.pt").exists()


def test_a_file_that_the_shell_copies_over_is_kept_whatever_its_size(tmp_path, monkeypatch):
    for module in (history, journal):
        monkeypatch.setattr(module, "LARGE_BYTES", 1)
    run = light.new_run(tmp_path / "run")
    shell(tmp_path, "echo first >init; cp init model")
    light.attempt(run, tmp_path, lambda attempt: (attempt.resume(), Path("model").write_text("trained")))
    shelter.protect(run, attempt := run.new_attempt(), str(tmp_path))
    shell(tmp_path, "cp init model")
    assert "written anew" in release(run, attempt, tmp_path) and set_aside(run) == ["trained"]


def test_a_linked_file_that_is_emptied_in_place_is_named(trained):
    run, attempt, work = trained
    shelter.protect(run, attempt, str(work))
    shell(work, ": >out/9.pt")
    assert f"not kept: {work}/out/9.pt" in release(run, attempt, work)


def test_a_project_that_is_copied_after_a_kill_gets_its_own_outputs_back(tmp_path):
    (first := tmp_path / "first").mkdir()
    run = light.new_run(first / "run")
    shell(first, FIRST_LINES)
    light.attempt(run, first, train)
    shelter.protect(run, run.new_attempt(), str(first))
    shell(first, FIRST_LINES)
    shutil.copytree(first, copy := tmp_path / "copy", symlinks=True)
    release(other := light.RunDir(copy / "run"), other.new_attempt(), copy)
    assert [(folder / "out/9.pt").exists() for folder in (first, copy)] == [False, True]
    assert len(shelters(run, first)) == 1


def test_a_changed_link_whose_second_name_is_gone_is_named(trained):
    run, attempt, work = trained
    shelter.protect(run, attempt, str(work))
    for folder in shelters(run, work):
        shutil.rmtree(folder)
    shell(work, "ln -sf 7.pt out/latest")
    assert f"not kept: {work}/out/latest" in release(run, attempt, work)
