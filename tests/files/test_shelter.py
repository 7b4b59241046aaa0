"""The run's outputs outlast what a shell does ahead of the training."""

import errno
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from resumer.errors import Refused
from resumer.files import history, shelter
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


@pytest.fixture(params=["one file system", "two"])
def trained(request, tmp_path):
    """A run that has written into `work`, and whose next attempt is about to start its script."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if request.param == "two" else tmp_path) as folder:
        work = Path(folder)
        run = light.new_run(tmp_path / "run")
        shell(work, FIRST_LINES)
        light.attempt(run, work, train)
        yield run, run.new_attempt(), work
        shelter.release(run, run.attempt(2))


def shelters(run, work):
    folders = (run.path / ".files", work, *work.parents)
    return [path for folder in folders for path in folder.glob(".resumer-shelter-*")]


@pytest.mark.parametrize(
    "lines", [FIRST_LINES, ": >out/log.csv", "mv out old", "find out -type f -delete", ":"]
)
def test_what_is_removed_or_emptied_comes_back_as_the_run_had_left_it(trained, lines):
    run, attempt, work = trained
    before = contents(work / "out")
    inode = (work / "out/9.pt").stat().st_ino
    shelter.protect(run, attempt, str(work))
    shell(work, lines)
    assert bool(shelter.release(run, attempt).brought_back) == (lines != ":")
    assert contents(work / "out") == before and (work / "out/samples").is_dir()
    assert (work / "out/9.pt").stat().st_ino == inode, "it was copied"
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
    assert shelter.release(run, attempt) == shelter.Outcome(set_aside=[f"{work}/out/9.pt"])
    assert (work / "out/9.pt").read_text() == "theirs\n" and "3\nmore" in (work / "out/log.csv").read_text()
    assert Path(f"{attempt.path}/files/before{work}/out/9.pt").read_text() == "weights 0"


def test_after_a_kill_or_a_full_disk_the_next_attempt_brings_them_back(trained, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    run, attempt, work = trained
    before = contents(work / "out")
    shelter.protect(run, attempt, str(work))
    shell(work, FIRST_LINES)
    with monkeypatch.context() as patches, pytest.raises(Refused, match="None is lost"):
        patches.setattr(history, "keep", full)
        shelter.release(run, attempt)
    shelter.protect(run, attempt := run.new_attempt(), str(work))
    shell(work, FIRST_LINES)
    shelter.release(run, attempt)
    assert contents(work / "out") == before and shelters(run, work) == []


def test_a_fork_brings_back_nothing_that_its_parent_has_pruned(trained, tmp_path):
    run, _, work = trained
    fork = light.new_run(tmp_path / "fork")
    history.hand_down(run, fork, (1, 1))
    shelter.protect(fork, attempt := fork.new_attempt(), str(work))
    (work / "out/9.pt").unlink()
    assert shelter.release(fork, attempt) == shelter.Outcome() and not (work / "out/9.pt").exists()
