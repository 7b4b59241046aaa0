"""Loops are found wherever they are, and a program whose loop cannot be held is refused."""

import sys
import textwrap

import pytest

from tests.porting.programs import START, assert_ends_as_plain, own_files, plain_files, write
from tests.support.marks import long_but
from tests.support.project import contents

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


@pytest.mark.long
@pytest.mark.cold
@pytest.mark.parametrize("where", ["the fork server", "the rank"])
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
@pytest.mark.long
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
@pytest.mark.cold
def test_a_model_that_only_a_library_has_is_named(project):
    install_library(project, START + "parts = network()\ndef advance(): step(*parts)")
    write(project, "import tool\nfor number in range(3):\n    tool.advance()").submit()
    (warning,) = project.status()["unrestored"]
    assert project.status()["exact"] is None and "none of the script's variables leads to it" in warning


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
