"""`resumer debug` and `breakpoint()`, through a real terminal."""

import os
import re
import select
import sys

import pytest

from tests.support import own_scripts
from tests.support.project import contents, wait_for

LOSS = "        loss = (model"


class Terminal:
    def __init__(self, project, *words):
        self.outer, inner = os.openpty()
        self.process = project.popen(*words, stdin=inner, stdout=inner, stderr=inner)
        self.inner, self.text, self.seen = inner, "", 0

    def expect(self, pattern):
        """Wait for new output that matches."""

        def found():
            is_over = self.process.poll() is not None
            while select.select([self.outer], [], [], 0)[0]:
                self.text += os.read(self.outer, 65536).decode(errors="replace")
            match = re.compile(pattern, re.DOTALL).search(self.text, self.seen)
            assert match or not is_over, self.text
            return match

        match = wait_for(found, lambda: self.text, timeout=120)
        self.seen = match.end()
        return match

    def ask(self, line, answer=""):
        self.expect(r"\(Pdb\) ")
        os.write(self.outer, f"{line}\n".encode())
        return self.expect(re.escape(line) + r"\r*\n" + answer)

    def quit(self):
        self.ask("q")
        return self.process.wait(120)


def resumer(project, *words):
    return Terminal(project, sys.executable, "-m", "resumer", *words)


def write(project, ranks=1, before_loss="pass", holds=False, **keys):
    own_scripts.prepare(project, holds=holds)
    script = project.folder / "train.py"
    script.write_text(script.read_text().replace(LOSS, f"        {before_loss}\n{LOSS}"))
    saving = {"every": "4 steps", "background": False}
    return project.job(script="train.py", port=True, procs_per_node=ranks, checkpoint=saving, **keys)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.long
def test_the_debugger_opens_with_the_steps_batch_and_the_files_of_then(project, ranks):
    write(project, ranks, "print('batch', epoch, number, x.sum().item())").submit()
    expected = re.search(r"batch 2 1 (\S+)", project.run.attempt(2).rank_log(ranks - 1).read_text())[1]
    before = contents(project.folder)
    terminal = resumer(project, "debug", "job", "--step", 10, "--rank", ranks - 1)
    terminal.expect("has 1 step to replay before step 10, from its checkpoint of step 8")
    terminal.expect(r"train.py\(\d+\)<module>")
    assert terminal.ask("p epoch, number, x.sum().item()", r"\((.*?)\)")[1] == f"2, 1, {expected}"
    assert (
        terminal.ask("p len(open('out/log').readlines()), os.listdir('out')", r"(.*?\))")[1] == "(9, ['log'])"
    )
    for _ in range(5):  # Past the backward pass, in which the other ranks take part
        terminal.ask("n")
    terminal.ask("p all(weight.grad is not None for weight in model.parameters())", "True")
    assert terminal.quit() == 0 and "differ" not in terminal.text
    assert contents(project.folder) == before
    project.assert_nothing_left()


@pytest.mark.long
def test_a_run_that_is_debugged_while_it_trains_ends_unchanged(project):
    training = write(project, holds=True).start()
    own_scripts.holding(project, 1)
    terminal = resumer(project, "debug", "job", "--step", 5)
    terminal.ask("p open('out/log', 'w').write('spoiled'), os.remove('train.py')", r"\(7, None\)")
    own_scripts.release(project)
    assert training.wait() == 0 and terminal.quit() == 0
    assert own_scripts.outputs(project.folder / "out") == own_scripts.reference(1)
    assert project.status()["exact"] is True and (project.folder / "train.py").exists()


@pytest.mark.long
def test_with_no_step_it_goes_to_the_crash(project):
    write(project, 3, "assert (rank, epoch, number) != (1, 1, 2), 'bad batch'", retries=0).submit(status=1)
    assert f"resumer debug {project.run.path}" in project.status()["error"]
    terminal = resumer(project, "debug", "job")
    terminal.expect("AssertionError: bad batch")
    terminal.ask("p rank, epoch, number", r"\(1, 1, 2\)")
    assert terminal.quit() == 0


@pytest.mark.long
def test_with_no_step_it_goes_to_the_divergence(project):
    write(project, 1, "x = x * float('nan') if (epoch, number) == (1, 2) else x").submit(status=1)
    terminal = resumer(project, "debug", "job")
    terminal.ask("p epoch, number, model[0].weight.isfinite().all().item()", r"\(1, 2, True\)")
    assert terminal.quit() == 0


OWN_DEBUGGER = """
import sys
def enter():
    print("own debugger sees", sys._getframe(1).f_locals["number"])
    sys.exit()
"""


@pytest.mark.long
def test_new_code_is_told_where_it_differs_and_another_debugger_is_used(project):
    write(project).submit()
    write(project, 1, "x = x + ((epoch, number) == (0, 1))")
    (project.folder / "mine.py").write_text(OWN_DEBUGGER)
    project.env["PYTHONBREAKPOINT"] = "mine.enter"
    terminal = resumer(project, "debug", "job", "--step", 4, "--refresh-code")
    terminal.expect("has 3 steps to replay before step 4, from its start")
    terminal.expect("the bits first differ from the run's at step 2")
    terminal.expect("own debugger sees 3")


@pytest.mark.long
def test_breakpoint_works_in_a_local_run(project):
    write(project, 3, "(epoch, number) == (1, 0) and breakpoint()", hang_timeout="2s")
    terminal = resumer(project, "submit", "job.yaml", "--local")
    terminal.ask("p __import__('time').sleep(4), epoch, number", r"\(None, 1, 0\)")
    terminal.ask("c")
    terminal.expect("job: completed at step 12")
    assert own_scripts.outputs(project.folder / "out") == own_scripts.reference(3)


@pytest.mark.long
def test_on_slurm_breakpoint_fails_at_once_and_the_replay_runs_in_an_allocation(lab):
    write(lab, 1, "(epoch, number, rank) == (1, 1, 0) and breakpoint()", nodes=2, gpus_per_node=0)
    lab.submit("--wait", status=1)
    assert lab.reasons() == ["looked", "refused"]
    assert lab.status()["error"].endswith(f"resumer debug {lab.run.path} --step 6")
    words = ["debug", "job", "--step", 5, "--rank", 1]
    terminal = Terminal(
        lab, "setsid", "--ctty", "--wait", "salloc", "--nodes=2", sys.executable, "-m", "resumer", *words
    )
    terminal.ask("p rank, number, os.uname().nodename", r"\(1, 0, 'n\d'\)")
    assert terminal.quit() == 0


@pytest.mark.long
def test_what_is_needed_is_named(project):
    write(project).submit()
    project.resumer("fork", "job", "runs/fork", "--step", "8")
    project.resumer("resume", "fork")
    for words, message in {
        "job": "has not failed in its loop",
        "job --step 3 --rank 1": "there is no rank 1",
        "fork --step 3": "Replay its parent",
    }.items():
        assert message in project.resumer("debug", *words.split(), status=2).stderr
    with project.run.job_file.open("a") as job:
        job.write("gpus_per_node: 64\n")
    assert (
        "salloc --nodes 1 --gpus-per-node 64"
        in project.resumer("debug", "job", "--step", "3", status=2).stderr
    )
    assert sorted(os.listdir(project.folder / "runs")) == ["fork", "job"]
