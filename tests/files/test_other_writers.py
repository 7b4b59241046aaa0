"""A rollback tells the script's writes from another's, even if those come at the worst moment."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from resumer.attempts.log import AttemptLog, Rules
from resumer.files import history, journal, rollback
from resumer.rundir import presence
from resumer.rundir.records import Submission
from tests.files import light
from tests.support.project import wait_for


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
        assert str(path) not in outcome.displaced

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


@pytest.mark.parametrize(("minutes_ago", "text"), [(1, "saved\n"), (10, "saved\nlater\ntheirs\n")])
def test_lines_that_come_long_after_a_lost_node_are_anothers(run, work, minutes_ago, text):
    then = time.time() - 60 * minutes_ago
    run.attempt(1).sign_of_life.touch()
    os.utime(run.attempt(1).sign_of_life, (then, then))
    with open(work / "log", "a") as log:
        print("theirs", file=log)
    light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
    assert (work / "log").read_text() == text


def test_an_attempt_keeps_giving_signs_of_life(tmp_path, monkeypatch):
    monkeypatch.setattr(presence, "TOUCH_SECONDS", 0.01)
    submission = Submission(series="one", ticket="", scheduler="local", time=0)
    attempts = AttemptLog(light.new_run(tmp_path / "run"), submission, Rules(retries=0))
    sign = attempts.begin(processes=1).sign_of_life
    os.utime(sign, (0, 0))
    wait_for(lambda: sign.stat().st_mtime > 0, sign.stat)
    attempts.close_abandoned()


@pytest.mark.parametrize("large_bytes", [1, 100])
def test_the_scripts_own_writes_over_the_end_of_an_open_file_are_not_anothers(
    tmp_path, work, monkeypatch, large_bytes
):
    monkeypatch.setattr(journal, "LARGE_BYTES", large_bytes)

    def script(attempt):
        file = open("list", "w")  # noqa: SIM115
        file.write("[0]")
        is_first = attempt.folder.number == 1
        assert not attempt.resume((0, 0) if is_first else (1, 1)).left_alone
        for number in (1, 2) if is_first else (2,):
            file.seek(file.tell() - 1)
            file.write(f",{number}]")
            file.flush()
            if number == 1:
                attempt.save()
        os._exit(0)

    run = light.new_run(tmp_path / "run")
    for _ in range(3):
        light.attempt(run, work, script)
        assert (work / "list").read_text() == "[0,1,2]"
