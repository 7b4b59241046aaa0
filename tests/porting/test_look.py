"""The look, under the real lead: what it finds, what it leaves behind, and what it refuses."""

import json
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support.marks import long_but
from tests.support.project import contents

START = """\
import io, os, signal, sys, torch
torch.manual_seed(0)

def once(number, name="mark", wait=False):
    if "RANK" in os.environ and not os.path.exists(mark := f"../{name}-{os.environ['RANK']}"):
        io.FileIO(mark, "w").close()
        signal.raise_signal(number)
        while wait:
            signal.pause()

def network():
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    return model, torch.optim.Adam(model.parameters(), 0.1)

def step(model, optimizer):
    loss = model(torch.randn(4, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss

def finish(model):
    open("result", "w").write(str(model[1].weight.tolist()))
"""


def write(project, text, **keys):
    (project.folder / "train.py").write_text(START + textwrap.dedent(text))
    return project.job(**{"script": "train.py", "port": True, "procs_per_node": 1, "retries": 0, **keys})


def own_files(folder):
    return {name: data for name, (_, data) in contents(folder).items() if not name.startswith("runs")}


def plain_files(project, *command):
    """Return what the project's folder would hold after a run with plain Python."""
    folder = shutil.copytree(project.folder, project.folder.parent / "plain/project")
    env = {"PYTHONPATH": project.env.get("PYTHONPATH", ""), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, *(command or ["train.py"])], cwd=folder, env=env, check=True)
    return own_files(folder)


def assert_ends_as_plain(project, reasons, *command):
    expected = plain_files(project, *command)
    project.submit()
    status = project.status()
    assert (project.reasons(), status["exact"], status["warnings"]) == (reasons, True, []), project.story()
    assert own_files(project.folder) == expected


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


LIBRARY = """
class Engine:
    def run(self, process, rounds, after_round=lambda: None):
        for self.round in range(rounds):
            for number in range(3):
                process(self.round, number)
            after_round()
"""
USES_LIBRARY = """
    model, optimizer = network()
    scores = []
    def process(round, number):
        step(model, optimizer)
        if (round, number) == (1, 0):
            once(signal.SIGUSR1)
            assert sys._getframe(1).f_lineno > 5
    evaluate = lambda: tool.Engine().run(lambda *_: scores.append(model(torch.ones(4)).item()), 1)
    tool.Engine().run(process, 3, evaluate)
    print(scores, file=open("scores", "w"))
    finish(model)
"""


def install_library(project, text=LIBRARY):
    site = project.folder.parent / "site-packages"
    site.mkdir(exist_ok=True)
    (site / "tool.py").write_text(text)
    project.env |= {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    return site


@pytest.mark.cold
@pytest.mark.parametrize("where", long_but(["the fork server", "the rank"], "the fork server"))
def test_a_librarys_loops_are_held_only_where_they_train(project, where):
    site = install_library(project)
    write(project, USES_LIBRARY)
    script = project.folder / "train.py"
    first = "import torch, tool\n" if where == "the fork server" else "pass; import tool\n"
    script.write_text(first + script.read_text())
    assert_ends_as_plain(project, ["looked", "preempted", "completed"])
    assert project.status()["step"] == 9 and contents(site).keys() == {"tool.py"}
    assert (site / "tool.py").read_text() == LIBRARY
    shown = project.resumer("port", "job.yaml")
    assert "tool.py:4  for self.round in range(rounds)\n  tool.py:5" in shown.stderr
    assert '+            for number in __import__("resumer").ported.steps(range(3)):' in shown.stdout


UPGRADED = {
    "lines": ("import os\n\n" + LIBRARY, []),
    "a loop more": (LIBRARY.replace("        for self", "        for _ in (): pass\n        for self"), []),
    "other heads": (
        LIBRARY.replace("        for self", "        for _ in (): pass\n        for self").replace(
            "(3)", "(0, 3)"
        ),
        ["looked", "looked"],
    ),
}


@pytest.mark.long
@pytest.mark.cold
@pytest.mark.parametrize("case", UPGRADED)
def test_after_an_upgrade_the_loops_are_found_again_and_the_change_is_listed(project, case):
    install_library(project)
    pausing = USES_LIBRARY.replace("once(signal.SIGUSR1)", "os.path.exists('../fail') and 1 / 0")
    write(project, "    import tool" + pausing, checkpoint={"every": "2 steps", "background": False})
    expected = plain_files(project)
    (project.folder.parent / "fail").touch()
    assert 'tool.py", line 6, in run\n    process(self.round, number)' in project.submit(status=1).stdout
    (project.folder.parent / "fail").unlink()
    text, looks = UPGRADED[case]
    install_library(project, text)
    project.submit()
    assert project.reasons() == ["looked", "crashed", *looks, "completed"]
    assert project.status()["changes"] == ["the installed tool.py changed at step 2."]
    assert own_files(project.folder) == expected


@pytest.mark.long
@pytest.mark.cold
@pytest.mark.parametrize("way", ["script", "module", "named"])
def test_an_installed_console_script_or_module_is_ported(project, way):
    site = install_library(project)
    (site / "program.py").write_text(START + "import tool\n" + textwrap.dedent(USES_LIBRARY))
    (site / "launch").write_text(f"#!{sys.executable}\nimport runpy\nrunpy.run_path('{site}/program.py')\n")
    (site / "launch").chmod(0o755)
    keys = {
        "script": {"script": "launch", "env": {"PATH": f"{site}:/usr/bin:/bin"}},
        "module": {"script": None, "module": "program"},
        "named": {"script": None, "module": "program", "port": ["tool.py:4", "tool.py:5"]},
    }
    project.env["PATH"] = f"{site}:/usr/bin:/bin"
    write(project, "", **keys[way])
    assert_ends_as_plain(project, ["looked"] * (way != "named") + ["preempted", "completed"], "-m", "program")


TWO_PHASES = """
    model, optimizer = network()
    log = open("log", "w")
    for number in range(3):
        print(step(model, optimizer).item(), file=log)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(2):
        for number in range(3):
            print(step(model, optimizer).item(), file=log)
            STOP
    finish(model)
"""


@pytest.mark.parametrize("stop", long_but(["pass", "epoch and once(signal.SIGUSR1)"], "pass"))
def test_a_later_phase_brings_its_own_loops_and_the_restart_for_them_is_proved(project, stop):
    write(project, TWO_PHASES.replace("STOP", stop))
    assert_ends_as_plain(project, ["looked", "looked", *["preempted"] * (stop != "pass"), "completed"])
    assert project.status()["step"] == 9


@pytest.mark.long
def test_a_loop_of_only_one_rank_is_left_alone(project):
    text = """
        def probe():
            model, optimizer = network()
            for number in range(3):
                step(model, optimizer)
        torch.distributed.init_process_group("gloo")
        os.environ["RANK"] == "0" and probe()
        torch.distributed.barrier()
        model, optimizer = network()
        for number in range(4):
            step(model, optimizer)
            torch.distributed.barrier()
        os.environ["RANK"] == "0" and probe()
    """
    write(project, text, procs_per_node=3).submit()
    assert (project.reasons(), project.status()["step"]) == (["looked", "completed"], 4)


TRAIN = "def train(*_):\n    model, optimizer = network()\n    while True:\n        step(model, optimizer)\n"
REFUSED = {
    "trains in a thread": TRAIN
    + "import threading; (thread := threading.Thread(target=train)).start(); thread.join()",
    "trains in a child process": TRAIN + "if __name__ == '__main__': torch.multiprocessing.spawn(train)",
    "in a child process": TRAIN + "torch.multiprocessing.start_processes(train, start_method='fork')",
    "in the body of no `for`": "parts = network()\n[step(*parts) for _ in iter(int, 1)]",
    "without that edit": f"open('made.py', 'w').write({TRAIN!r})\nexec(compile({TRAIN!r}, 'made.py', 'exec')); train()",
}


@pytest.mark.parametrize("why", long_but(REFUSED, "trains in a thread"))
def test_a_program_whose_loop_cannot_be_held_is_refused_with_the_cause(project, why):
    write(project, REFUSED[why], retries=3).submit(status=1, timeout=200)
    status = project.status()
    assert why in status["error"] and "Traceback" not in status["error"]
    assert set(project.reasons()[:-1]) <= {"looked"} and project.reasons()[-1] == "refused"
    project.assert_nothing_left()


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


@pytest.mark.long
@pytest.mark.cold
def test_a_model_that_only_a_library_has_is_named(project):
    install_library(project, START + "parts = network()\ndef advance(): step(*parts)")
    write(project, "import tool\nfor number in range(3):\n    tool.advance()").submit()
    (warning,) = project.status()["unrestored"]
    assert project.status()["exact"] is None and "none of the script's variables leads to it" in warning


def records(project):
    return [json.loads(line) for line in project.run.metrics.read_text().splitlines()]


LOGS = """
    class Stats: pass
    stats = Stats()
    model, optimizer = network()
    for epoch in range(3):
        for number in range(2):
            loss = step(model, optimizer)
            print("LOSS", loss.item())
            epoch and once(signal.SIGUSR1)
        stats.score = [0.5, 0.25, 0.75][epoch]
"""


def test_variables_are_logged_once_when_they_change_and_keep_best_reads_them(project):
    keys = {"log": ["loss", "stats.score"], "checkpoint": {"keep_best": "min stats.score"}}
    write(project, LOGS, **keys).submit()
    printed = [
        line[5:] for line in project.resumer("logs", "job.yaml").stdout.splitlines() if line[:5] == "LOSS "
    ]
    assert [str(record["loss"]) for record in records(project)] == list(dict.fromkeys(printed))
    scores = {record["step"]: record["stats.score"] for record in records(project) if "stats.score" in record}
    assert scores == {2: 0.5, 4: 0.25, 6: 0.75}
    assert (project.run.checkpoints / "step-000000004").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "near"), [("los", "loss"), ("stats.scor", "has no such"), ("model", "not a single")]
)
def test_a_wrong_name_under_log_is_an_error(project, name, near):
    write(project, LOGS, log=[name]).submit(status=1)
    assert project.reasons() == ["looked", "refused"] and near in project.status()["error"]


TRACKED = """
    os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    import mlflow, wandb
    from torch.utils.tensorboard import SummaryWriter
    mlflow.set_tracking_uri("mlruns")
    mlflow.start_run()
    wandb.init()
    model, optimizer = network()
    writer = None
    for number in range(5):
        loss = step(model, optimizer)
        if not number:
            writer = SummaryWriter("board")
        writer.add_scalar("board/number", number, number)
        wandb.log({"bias": {"loss": loss, "note": "text"}})
        mlflow.log_metric("flow", number, number)
        number == 2 and once(signal.SIGUSR1)
    writer.close()
    history = mlflow.MlflowClient().get_metric_history(mlflow.active_run().info.run_id, "flow")
    print("FLOW", [one.value for one in history])
    print("RUNS", len(mlflow.search_runs(output_format="list")))
"""


@pytest.mark.long
def test_what_goes_to_a_tracker_is_recorded_and_the_tracker_has_one_run_with_each_value_once(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    said = write(project, TRACKED).submit().stdout
    assert (project.reasons(), project.status()["exact"]) == (["looked", "preempted", "completed"], True)
    assert [(one["step"], one["board/number"], one["flow"]) for one in records(project)] == [
        (number + 1, number, number) for number in range(5)
    ]
    assert all(record.keys() == {"step", "board/number", "flow", "bias.loss"} for record in records(project))
    assert "FLOW [0.0, 1.0, 2.0, 3.0, 4.0]" in said and "RUNS 1" in said
    events = EventAccumulator(str(project.folder / "board")).Reload()
    assert [event.step for event in events.Scalars("board/number")] == [0, 1, 2, 3, 4]


@pytest.mark.long
def test_an_optimizer_that_the_first_step_makes_has_its_hooks_after_a_resume(project):
    text = """
        model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        made = []
        def train():
            made[:] = made or [torch.optim.Adam(model.parameters(), 0.1)]
            step(model, made[0])
        for number in range(6):
            train()
            number == 2 and once(signal.SIGUSR1)
        finish(model)
    """
    assert_ends_as_plain(write(project, text), ["looked", "preempted", "completed"])
