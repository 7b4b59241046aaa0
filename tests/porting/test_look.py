"""A look leaves no trace."""

import json
import re
import subprocess

import pytest

from tests.porting.programs import assert_ends_as_plain, write
from tests.support.marks import long_but
from tests.support.project import contents

WRITES_EVERYWHERE = """
    assert not os.path.exists("guarded")
    os.mkdir("guarded")
    open("guarded/config.txt", "w").write("rate 0.1")
    number = 0
    while os.path.exists(f"exp{number}"):
        number += 1
    os.mkdir(f"exp{number}")
    print("started in", number, file=open("all-runs.log", "a"))
    os.rename("raw", "taken")
    log = open(f"exp{number}/log", "a")
    import numpy, subprocess
    generator = numpy.random.default_rng(0)
    if not os.path.exists("split.npy"):
        numpy.save("split.npy", generator.permutation(9))
    print(generator.random(), file=log)
    subprocess.run(["cp", "train.py", f"exp{number}/"], check=True)
    assert os.system("mkdir backup && cp train.py backup") == 0
    model, optimizer = network()
    save_last = lambda: torch.save(model.state_dict(), "last.pt")
    if os.path.exists("last.pt"):
        sys.exit("it has run before")
    else:
        torch.save(model.state_dict(), "last.pt")  # Not yet trained
    for epoch in range(2):
        print("epoch", epoch, file=log, flush=True)
        for number in range(2):
            print(step(model, optimizer).item(), file=log, flush=True)
            save_last()
    finish(model)
"""


def test_it_costs_no_retry_and_leaves_no_trace(project):
    write(project, WRITES_EVERYWHERE)
    (project.folder / "all-runs.log").write_text("an older line\n")
    (project.folder / "raw").mkdir()
    (project.folder / "raw/data").write_text("rows")
    assert_ends_as_plain(project, ["looked", "completed"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "before", "reason"),
    [
        ("SIGKILL", "save_last()", "crashed"),
        ("SIGKILL", "print(step(", "crashed"),
        ("SIGUSR1", "print(step(", "preempted"),
    ],
)
def test_a_look_that_is_interrupted_is_undone_too(project, number, before, reason):
    wait = "" if number == "SIGKILL" else ", wait=True"
    write(project, WRITES_EVERYWHERE.replace(before, f"once(signal.{number}{wait}); {before}"), retries=1)
    (project.folder / "raw").mkdir()
    assert_ends_as_plain(project, [reason, "looked", "completed"])


@pytest.mark.long
@pytest.mark.parametrize("before", long_but(["save_last()", "model, optimizer ="], "save_last()"))
def test_a_kill_before_the_first_checkpoint_leaves_no_trace_of_the_set_up(project, before):
    kill = "os.environ.get('RESUMER_ATTEMPT', '').endswith('2') and once(signal.SIGKILL); "
    text = WRITES_EVERYWHERE.replace("mkdir backup", "mkdir -p backup")  # A child sees the real files.
    write(project, text.replace(before, kill + before), retries=1)
    (project.folder / "raw").mkdir()
    assert_ends_as_plain(project, ["looked", "crashed", "completed"])


TRAINS = """
    model, optimizer = network()
    for number in range(3):
        step(model, optimizer)
"""


@pytest.mark.long
def test_a_cache_stays_if_it_is_ignored_or_the_script_fails(project):
    text = """
    for name in ("one.bin", "two.bin"):
        if not os.path.exists(name):
            print("BUILDING", name)
            open(name, "w").close()
    if not os.path.exists("../failed"):
        io.FileIO("../failed", "w").close()
        sys.exit(1)
    if not os.path.exists("cache/rows"):
        print("BUILDING rows")
        os.mkdir("cache")
        open("cache/rows", "w").close()
    """
    write(project, text + TRAINS, retries=1, ignore=["./cache"])
    project.submit()
    assert project.reasons() == ["crashed", "looked", "completed"]
    logs = [project.run.attempt(number).rank_log(0).read_text() for number in (1, 2, 3)]
    assert [log.count("BUILDING") for log in logs] == [2, 1, 0]


@pytest.mark.long
def test_anothers_lines_stay_and_a_changed_database_is_named(project):
    text = """
    import sqlite3
    log = open("all.log", "a", buffering=1)
    log.write("ours\\n")
    if not os.path.exists("../other"):
        io.FileIO("../other", "w").close()
        os.system("echo theirs >> all.log")
    log.write("ours again\\n")
    with sqlite3.connect("runs.db") as database:
        database.execute("create table if not exists runs (name)")
        database.execute("insert into runs values ('one')")
    os.system("mv raw taken")
    """
    write(project, text + TRAINS)
    (project.folder / "raw").write_text("rows")
    project.submit()
    assert (project.folder / "all.log").read_text().count("theirs") == 1
    assert (project.folder / "taken").read_text() == "rows"
    assert project.status()["exact"] is None
    assert "runs.db is a database" in json.dumps(project.status())


@pytest.mark.long
def test_the_command_finds_the_loops_with_no_run_and_changes_no_file(project):
    write(project, re.sub(r"(?m)^.*\bcp\b.*$", "", WRITES_EVERYWHERE))  # A trial's children may not write.
    (project.folder / "raw").mkdir()
    before = contents(project.folder)
    shown = project.resumer("port", "job.yaml", "--local")
    assert "for number in range(2)  # one iteration is a step" in shown.stderr
    assert contents(project.folder) == before
    subprocess.run(["git", "apply", "-p0"], input=shown.stdout, text=True, cwd=project.folder, check=True)
    project.job(script="train.py", procs_per_node=1).submit()
    assert (project.reasons(), project.status()["step"]) == (["completed"], 4)
