"""The journal and the view against plain Python, and the promise that no version of a file is lost."""

import errno
import logging
import multiprocessing
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import resumer.files
from resumer.errors import Refused
from resumer.files import history, journal
from tests.files import light
from tests.files.operations import OPERATIONS, fill, play
from tests.support.project import contents

STEPS = st.lists(st.lists(OPERATIONS, max_size=3), min_size=1, max_size=4)


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def run(tmp_path):
    return light.new_run(tmp_path / "run")


def without_modes(played):
    results, found, listed = played
    return results, {path: content for path, (_, content) in found.items()}, listed


def displaced(run):
    return sorted(path.read_text() for path in run.path.glob("attempts/*/files/**/*") if path.is_file())


@pytest.mark.long
@settings(max_examples=15, phases=[Phase.generate])
@given(STEPS, st.data(), st.booleans())
def test_any_operations_with_any_kills_end_as_in_plain_python(steps, data, all_are_large):
    """Each step follows a save. A later set-up sees the first tree, and the proof's step leaves no trace."""
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := Path(name))
        for module in (history, journal) if all_are_large else ():
            patch.setattr(module, "LARGE_BYTES", 0)
        first = without_modes(play(fill(root / "plain"), []))
        expected = [without_modes(play(root / "plain", operations)) for operations in steps]
        work, run, marks = fill(root / "work"), light.new_run(root / "run"), {0: history.BEGINNING}
        begin = 0
        for is_last in (False, False, True):
            end = len(steps) if is_last else data.draw(st.integers(begin, len(steps)))

            def script(attempt, begin=begin, end=end, mark=marks[begin]):
                assert without_modes(play(work, [])) == first
                attempt.resume(mark)
                for step in range(begin, end):
                    attempt.save()
                    assert without_modes(play(work, steps[step])) == expected[step]
                if end < len(steps):
                    attempt.view.prove()
                    assert without_modes(play(work, steps[end])) == expected[end]

            light.attempt(run, work, script)
            assert without_modes(play(work, []))[1:] == [first, *expected][end][1:]
            marks |= {step: (max(run.attempt_numbers()), step - begin + 1) for step in range(begin, end)}
            begin = data.draw(st.integers(0, max(begin, end - 1)))


def test_a_log_that_is_held_open_has_each_line_once(run, work):
    def script(attempt, mark=history.BEGINNING, steps=(0, 1, 2)):
        log = logging.Logger("train")
        log.addHandler(logging.FileHandler("log", "w"))
        log.error("head")
        attempt.roll_back(mark)
        if mark != history.BEGINNING:
            log.error("again")
        attempt.view.train()
        for step in steps:
            attempt.save()
            log.error(step)
        attempt.view.prove()
        log.error("proof")

    light.attempt(run, work, script)
    light.attempt(run, work, lambda attempt: script(attempt, (1, 2), (1, 2, 3)))
    assert (work / "log").read_text().split() == ["head", "0", "1", "2", "3"]
    assert displaced(run) == ["head\n0\n1\n2\n"]


def test_a_capture_that_was_dropped_is_no_mark(run, work):
    def script(attempt):
        file = open("log", "a")  # noqa: SIM115
        attempt.resume()
        attempt.view.mark(1)
        print("before", file=file)
        Path("best").write_text("before")
        attempt.save()
        print("after", file=file, flush=True)
        Path("best").write_text("after")

    light.attempt(run, work, script)
    shutil.copytree(work, work.with_name("newest"))
    light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
    assert [(work / name).read_text() for name in ("log", "best")] == ["before\n", "before"]
    light.attempt(run, work, lambda attempt: attempt.resume())
    assert {path.name: path.read_text() for path in work.iterdir()} == {"log": ""}


def write(**texts):
    def script(attempt):
        attempt.resume()
        attempt.save()
        for name, text in texts.items():
            Path(name).write_text(text)

    return script


def test_a_file_that_another_has_changed_is_left_alone(run, work):
    (work / "results").write_text("old")
    light.attempt(run, work, write(results="ours", own="ours"))
    (work / "results").write_text("ours and theirs")

    def script(attempt):
        assert attempt.resume((1, 1)).left_alone == [f"{work}/results"]

    light.attempt(run, work, script)
    assert {path.name: path.read_text() for path in work.iterdir()} == {"results": "ours and theirs"}


def test_so_is_one_that_another_has_changed_between_two_writes_of_ours(run, work):
    def script(attempt):
        write(results="ours")(attempt)
        os.system("printf ' theirs' >> results")
        Path("results").write_text(Path("results").read_text() + " ours")

    light.attempt(run, work, script)
    light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
    assert (work / "results").read_text() == "ours theirs ours"


def test_ignored_and_temporary_files_and_the_caches_of_the_set_up_stay(run, work, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(work))

    def first(attempt):
        os.makedirs("out/cache")
        assert not os.path.exists("out/cache/tokens")
        Path("out/cache/tokens").write_text("costly")
        folder = tempfile.mkdtemp()
        assert list(resumer.files.temporary()) == [folder]
        write(**{"crashed": "", "out/log": "", f"{folder}/x": ""})(attempt)

    def second(attempt):
        assert not os.path.exists("out") and not os.path.exists("out/log")
        assert Path("out/cache/tokens").read_text() == "costly" and os.path.exists("crashed")
        os.mkdir("out")
        assert os.listdir("out") == ["cache"]
        attempt.resume()

    light.attempt(run, work, first, ignored=["./crashed", "out"])
    light.attempt(run, work, second)
    assert sorted(path.name for path in work.rglob("*") if path.is_file()) == ["crashed", "tokens", "x"]


@pytest.mark.parametrize("use", ["none", "looked for", "read", "large"])
def test_a_folder_with_only_the_set_ups_files_is_hidden_unless_it_may_be_a_cache(run, work, use):
    def script(attempt):
        number = attempt.folder.number
        assert os.path.exists("exp0") == (number > 1 and use != "none")
        folder = Path(f"exp{len(os.listdir())}")
        (folder / "inner").mkdir(parents=True)
        file = folder / "inner/args"
        assert use != "looked for" or file.exists() == (number > 1)
        file.write_bytes(b"x" * (history.LARGE_BYTES + 1 if use == "large" else 1))
        assert use != "read" or file.read_text() == "x"
        attempt.resume((number - 1, 1))
        attempt.save()
        if number == 3:
            (folder / "result").touch()
        attempt.view.remove_links()

    for _ in range(3):
        light.attempt(run, work, script)
    assert sorted(contents(work)) == ["exp0", "exp0/inner", "exp0/inner/args", "exp0/result"]


def test_names_that_differ_in_each_attempt_stand_for_the_first(run, work):
    def script(attempt):
        number = attempt.folder.number
        os.makedirs(f"out/day{number}/time{number}")
        log = open(f"out/log{number}", "a", buffering=1)  # noqa: SIM115
        attempt.resume((number - 1, 1))
        print(number, file=log)
        Path(f"out/day{number}/time{number}/{number}").touch()
        assert os.system(f"touch out/day{number}/time{number}/child{number}") == 0
        attempt.save()
        if number == 3:
            assert resumer.files.first_name_of(f"{work}/out/day3/best") == f"{work}/out/day1/best"
            attempt.view.remove_links()

    for _ in range(3):
        light.attempt(run, work, script)
    assert sorted(os.listdir(work / "out")) == ["day1", "log1"]
    assert os.listdir(work / "out/day1") == ["time1"]
    assert sorted(os.listdir(work / "out/day1/time1")) == ["1", "2", "3", "child1", "child2", "child3"]
    assert (work / "out/log1").read_text() == "1\n2\n3\n"


def test_a_counted_name_that_another_run_has_taken_since_is_not_written_to(run, work):
    def script(attempt):
        folder = f"exp{len(os.listdir())}"
        os.mkdir(folder)
        attempt.resume((attempt.folder.number - 1, 1))
        Path(folder, str(attempt.folder.number)).touch()
        attempt.save()

    light.attempt(run, work, script)
    (work / "exp1").mkdir()
    light.attempt(run, work, script)
    assert sorted(contents(work)) == ["exp0", "exp0/1", "exp0/2", "exp1"]


def test_large_versions_are_linked_and_only_those_that_a_checkpoint_needs_are_kept(run, work):
    size = history.LARGE_BYTES + 1

    def script(attempt):
        attempt.resume()
        marks = []
        for epoch in range(8):
            Path("latest").write_bytes(bytes([epoch]) * size)
            os.chmod("latest", 0o640) if epoch == 0 else None
            marks.append(attempt.save())
            attempt.prune(marks[-3:])
        inode = os.stat("latest").st_ino
        Path("latest").write_bytes(b"torn")
        assert inode in {path.stat().st_ino for path in run.path.glob(".files/kept/*")}

    light.attempt(run, work, script)
    assert len(list(run.path.glob(".files/kept/*"))) == 3
    assert (work / "latest").stat().st_mode & 0o777 == 0o640
    light.attempt(run, work, lambda attempt: attempt.resume((1, 6)))
    assert (work / "latest").read_bytes() == bytes([5]) * size

    def too_far(attempt):
        assert list(attempt.resume((1, 2)).stale) == [f"{work}/latest"]

    light.attempt(run, work, too_far)
    assert (work / "latest").read_bytes() == bytes([5]) * size


def test_a_full_disk_in_a_rollback_leaves_every_version_and_the_next_attempt_goes_on(run, work):
    for name in "abc":
        (work / name).write_text(f"old {name}")
    light.attempt(run, work, write(a="new a", b="new b", c="new c"))

    def full(attempt):
        copy = shutil.copyfile

        def copy_half(source, target, **options):
            copy(source, target, **options)
            if Path(source).read_text() == "old b":
                os.truncate(target, 2)
                raise OSError(errno.ENOSPC, "No space left on device")

        shutil.copyfile = copy_half
        with pytest.raises(Refused, match="No space left"):
            attempt.resume((1, 1))

    light.attempt(run, work, full)
    assert [path.read_text() for path in sorted(work.iterdir())] == ["old a", "new b", "new c"]
    light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
    assert [path.read_text() for path in sorted(work.iterdir())] == ["old a", "old b", "old c"]
    assert displaced(run) == ["new a", "new b", "new c"]


def test_a_run_of_an_earlier_release_has_nothing_hidden(tmp_path, work):
    run = light.RunDir(tmp_path / "old")
    run.create("old", file_view=False)

    def script(attempt):
        assert os.path.exists("log") == (attempt.folder.number > 1)
        attempt.view.end_set_up()
        with open("log", "a") as log:
            log.write("line ")

    light.attempt(run, work, script)
    light.attempt(run, work, script)
    assert (work / "log").read_text() == "line line " and not (run.path / ".files").exists()


def test_a_file_that_a_later_set_up_moves_onto_an_output_is_not_lost(run, work):
    def script(attempt):
        os.replace("incoming", "latest")
        assert Path("latest").read_text() == "weeks of work" and not os.path.exists("incoming")
        attempt.resume((1, 2))

    light.attempt(run, work, write(latest="trained"))
    (work / "incoming").write_text("weeks of work")
    light.attempt(run, work, script)
    assert [path.read_text() for path in sorted(work.iterdir())] == ["weeks of work", "trained"]


def test_two_ranks_that_hold_one_log_lose_no_line_from_before_the_checkpoint(run, work):
    def script(attempt, line):
        log = open("log", "a")  # noqa: SIM115
        attempt.resume()
        print(line, file=log)
        attempt.save()
        log.write("after" * line)

    folder = run.new_attempt()
    for rank in range(2):
        light.attempt(run, work, lambda attempt, rank=rank: script(attempt, rank), folder=folder, rank=rank)
    light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
    assert (work / "log").read_text() == "0\n1\n"


def test_the_run_directory_may_be_on_another_file_system(work):
    old = b"old" * history.LARGE_BYTES
    (work / "latest").write_bytes(old)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        run = light.new_run(Path(folder, "run"))
        light.attempt(run, work, write(latest="new"))
        light.attempt(run, work, lambda attempt: attempt.resume())
        assert (work / "latest").read_bytes() == old and displaced(run) == ["new"]


def test_a_folder_in_memory_is_taken_back_as_any_other(run, work):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        light.attempt(run, work, write(**{f"{folder}/latest": "new", "/dev/null": "nothing"}))
        light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
        assert os.listdir(folder) == [] and displaced(run) == ["new"]


def test_what_a_forked_child_writes_is_taken_back(run, work):
    def script(attempt):
        write()(attempt)
        child = multiprocessing.get_context("fork").Process(target=Path("plot").write_text, args=["new"])
        child.start()
        child.join()

    light.attempt(run, work, script)
    light.attempt(run, work, lambda attempt: attempt.resume((1, 1)))
    assert os.listdir(work) == [] and displaced(run) == ["new"]


def test_a_copy_of_a_project_takes_back_its_own_files(tmp_path):
    (tmp_path / "first").mkdir()
    light.attempt(light.new_run(tmp_path / "first/run"), tmp_path / "first", write(best="new"))
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    light.attempt(light.RunDir(tmp_path / "copy/run"), tmp_path / "copy", lambda attempt: attempt.resume())
    assert [(tmp_path / name / "best").exists() for name in ("first", "copy")] == [True, False]
