"""Someone else writes to one of the script's files at the worst moment for a rollback."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from resumer.files import history, rollback
from tests.files import light


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def run(tmp_path, work):
    """A run that was killed after it had added to a log, replaced a file and made a new one."""

    def script(attempt):
        attempt.resume()
        log = open("log", "a", buffering=1)  # noqa: SIM115
        print("saved", file=log)
        Path("replaced").write_text("saved")
        attempt.save()
        print("later", file=log)
        Path("replaced").write_text("later")
        Path("new").write_text("later")
        os._exit(0)

    run = light.new_run(tmp_path / "run")
    light.attempt(run, work, script)
    return run


def resume_without(path):
    def script(attempt):
        outcome = attempt.resume((1, 1))
        assert outcome.left_alone == list(outcome.stale) == [str(path)]

    return script


@pytest.mark.parametrize("name", ["log", "replaced", "new"])
@pytest.mark.parametrize("theirs", ["", "a longer text of theirs"])
@pytest.mark.parametrize("after", [(rollback, "_plan"), (history, "keep")], ids=["plan", "copy"])
def test_a_file_that_changes_in_a_rollback_is_left_alone_and_named(
    run, work, monkeypatch, name, theirs, after
):
    original = getattr(*after)

    def then_write(first, *others, **options):
        result = original(first, *others, **options)
        if first in (run, str(work / name)):
            (work / name).write_text(theirs)
        return result

    monkeypatch.setattr(*after, then_write)
    light.attempt(run, work, resume_without(work / name))
    found = {path.name: path.read_text() for path in work.iterdir()}
    assert found == {"log": "saved\n", "replaced": "saved", name: theirs}


@pytest.mark.parametrize("theirs", ["other\n", "other lines, and more\n"])
def test_a_log_that_was_written_anew_after_a_kill_is_not_cut(run, work, theirs):
    (work / "log").write_text(theirs)
    light.attempt(run, work, resume_without(work / "log"))
    assert (work / "log").read_text() == theirs


@pytest.mark.parametrize("has_lease", [True, False])
def test_a_line_that_comes_between_the_last_look_and_the_cut_waits_for_the_cut(run, work, has_lease):
    def script(attempt):
        take_lease, confirm = rollback._take_lease, rollback._confirm
        writers = []

        def confirm_then_append(*arguments):
            rollback._confirm = confirm
            is_as_found = confirm(*arguments)
            writers.append(subprocess.Popen(["sh", "-c", "echo theirs >> log"]))
            waits = re.compile(f"BREAKER.* {writers[0].pid} ")
            while writers[0].poll() is None and not waits.search(Path("/proc/locks").read_text()):
                os.sched_yield()
            return is_as_found

        def lease(file):
            if has_lease:
                take_lease(file)
            rollback._confirm = confirm_then_append

        rollback._take_lease = lease
        attempt.resume((1, 1))
        assert writers[0].wait() == 0

    light.attempt(run, work, script)
    assert (work / "log").read_text() == ("saved\ntheirs\n" if has_lease else "saved\n")


def test_a_log_that_another_keeps_open_is_cut_in_place(run, work):
    with open(work / "log") as follower:
        light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
        assert follower.read() == "saved\n"


def test_a_cut_is_not_taken_for_anothers_change_to_a_link_of_the_log(tmp_path, work):
    def script(attempt):
        attempt.resume()
        Path("log").write_text("saved\n")
        Path("newest").write_text("none")
        attempt.save()
        with open("log", "a") as log:
            print("later", file=log)
        os.unlink("newest")
        os.link("log", "newest")

    run = light.new_run(tmp_path / "run")
    light.attempt(run, work, script)
    light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
    assert [(work / name).read_text() for name in ("log", "newest")] == ["saved\n", "none"]
