"""A job whose `command` starts the ranks itself, on this machine."""

import itertools
import os
import re
import signal
import subprocess
import sys

import pytest

from resumer.supervisor.attach import arguments, hook
from tests.support import own_scripts


def write(project, command, *, holds=False, **keys):
    return own_scripts.prepare(
        project.job(script=None, procs_per_node=None, command=command, **keys), holds=holds
    )


def test_the_hook_imports_nothing_outside_our_jobs():
    code = "import sys; print([name for name in sys.modules if name.startswith('resumer')])"
    assert subprocess.check_output([sys.executable, "-I", "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("words", "options", "target"),
    [
        ("-u -X dev train.py -m 1", ["-u", "-X", "dev"], ["script", "train.py", "-m", "1"]),
        ("-u -m train -m 1", ["-u"], ["module", "train", "-m", "1"]),
        ("-um train", ["-u"], ["module", "train"]),
        ("-mtrain 1", [], ["module", "train", "1"]),
    ],
)
def test_pythons_command_line_is_taken_apart(words, options, target):
    argv = target[1:] if target[0] == "script" else ["-m", *target[2:]]
    assert hook.split(["python", *words.split()], argv) == (options, target)


def test_only_addresses_secrets_and_paths_that_are_gone_are_this_attempts():
    first = "--url tcp://n1:2 --seed 7 --data=/gone/1 --token <hidden> --last"
    now = "--url tcp://n2:3 --seed 8 --data=/gone/2 --token <hidden> --last --resume x"
    record = arguments.First("", first.split(), ["--data=/gone/1"])
    chosen = arguments.merge(record, now.split(), now.replace("<hidden>", "secret").split(), ["n2"])
    assert " ".join(chosen.to_use) == "--url tcp://n2:3 --seed 7 --data=/gone/2 --token secret --last"
    assert chosen.of_run == first.split()


@pytest.mark.parametrize(("number", "reason"), [(signal.SIGKILL, "crashed"), (signal.SIGTERM, "preempted")])
@pytest.mark.long
def test_the_lines_after_the_training_run_only_once_it_is_complete(project, number, reason):
    write(project, "python train.py --prepare; python train.py || true; echo once >>after", holds=True)
    command = project.start()
    os.kill(own_scripts.holding(project, 1)[0], number)
    own_scripts.release(project)
    assert command.wait() == 0, project.story()
    assert (project.reasons(), project.status()["exact"]) == (["looked", reason, "completed"], True)
    assert (project.folder / "after").read_text() == "once\n" and (project.folder / "rows.txt").exists()
    assert own_scripts.outputs(project.folder / "out") == own_scripts.reference(1)
    project.assert_nothing_left()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.long(from_case=1)
def test_lines_that_clear_the_outputs_ahead_of_the_training_lose_nothing_on_a_resume(project, number):
    lines = "rm -rf out; mkdir out; echo epoch batch loss >out/log; python train.py"
    write(project, lines, holds=True, checkpoint={"every": "2 steps"})
    command = project.start()
    rank = own_scripts.holding(project, 1)[0]
    project.wait_for(project.run.saved, "a checkpoint")
    os.kill(rank, number)
    own_scripts.release(project)
    assert command.wait() == 0, project.story()
    plain = own_scripts.reference(1)
    assert own_scripts.outputs(project.folder / "out") == plain | {"log": "epoch batch loss\n" + plain["log"]}
    assert project.status()["exact"] and "had removed or emptied: ./out/log" in project.story()


@pytest.mark.parametrize(
    "lines",
    [
        "python -u train.py 2>&1 | tee train.log",
        "python -u train.py >train.log",
        "date >train.log; python -u train.py | sed -u 's/^/0: /' >>train.log",
        "python -u train.py >>train.log",
    ],
)
@pytest.mark.long
def test_a_log_that_the_shell_empties_in_each_attempt_ends_with_all_steps(project, lines):
    write(project, f"(echo row $RANDOM $RANDOM; sleep 600) >data.txt & {lines}", holds=True)
    command = project.start()
    os.kill(own_scripts.holding(project, 1)[0], signal.SIGTERM)
    own_scripts.release(project)
    assert command.wait() == 0, project.story()
    steps = re.findall(r"step (\d) (\d)$", (project.folder / "train.log").read_text(), re.MULTILINE)
    expected = list(itertools.product("012", "0123"))
    assert [step for step, _ in itertools.groupby(steps)] == expected, (
        "only the proof's step may be there twice"
    )
    assert (project.folder / "data.txt").read_text().count("row") == 1, "what is no log is not joined"


ROTATES = """
rm -rf out.old; mv out out.old; mv -f notes notes.old; mkdir out; touch notes scratch; rm scratch
echo "# $RANDOM $RANDOM" >out/log
python train.py
"""


@pytest.mark.long
def test_lines_that_rotate_results_and_date_a_log_lose_nothing_when_they_run_again(project):
    write(project, ROTATES, holds=True)
    (project.folder / "out").mkdir()
    for name in ("out/result", "notes"):
        (project.folder / name).write_text(f"earlier {name}")
    command = project.start()
    os.kill(own_scripts.holding(project, 1)[0], signal.SIGTERM)
    own_scripts.release(project)
    assert command.wait() == 0, project.story()
    kept = [
        path.read_text()
        for path in project.run.path.glob("attempts/*/files/removed-*/**/*")
        if path.is_file()
    ]
    assert sorted(kept) == ["earlier notes", "earlier out/result"]
    assert (project.folder / "out/log").read_text().partition("\n")[2] == own_scripts.reference(1)["log"]


@pytest.mark.long
def test_a_new_folder_with_a_header_in_it_gets_the_whole_log(project):
    lines = "out=out-$RANDOM$RANDOM; mkdir $out; echo head >$out/log; python train.py --out $out; cp $out/log last"
    write(project, lines, holds=True)
    command = project.start()
    os.kill(own_scripts.holding(project, 1)[0], signal.SIGTERM)
    own_scripts.release(project)
    assert command.wait() == 0, project.story()
    assert (project.folder / "last").read_text() == "head\n" + own_scripts.reference(1)["log"]


LIGHTNING = """
import io, os, signal, lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    def training_step(self, batch):
        if self.global_step == 3 and os.environ.get("RESUMER_ATTEMPT", "").endswith("job/attempts/002"):
            signal.raise_signal(signal.SIGTERM)
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
lightning.seed_everything(0)
model = Model()
trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(12, 4), 4, shuffle=True))
print("weights", model.net[1].weight.tolist())
"""


@pytest.mark.long
def test_a_trainer_in_another_folder_is_saved_and_can_be_debugged(project):
    (project.folder / "inside").mkdir()
    (project.folder / "inside/fit.py").write_text(LIGHTNING)
    write(project, "echo first line; cd inside && python fit.py")
    weights = project.call("python", "inside/fit.py").stdout.splitlines()[-1]
    shown = project.submit().stdout
    assert weights in shown and "first line" in shown
    assert (project.reasons(), project.status()["exact"]) == (["looked", "preempted", "completed"], True)
    debug = project.popen(
        sys.executable, "-m", "resumer", "debug", "job", "--step", "5", stdin=subprocess.PIPE
    )
    shown = debug.communicate("p batch.shape, self.global_step, os.getcwd()[-6:]\nq\n")[0]
    assert "(torch.Size([4, 4]), 4, 'inside')" in shown and "differ" not in shown


SPAWNS = """
import torch.multiprocessing
def main(rank):
    import train
if __name__ == "__main__":
    torch.multiprocessing.spawn(main)
"""
ENDINGS = {
    "python spawns.py": ("failed", "a child of torch.multiprocessing"),
    "python train.py --wrong; true": ("failed", "ended with status 2 before it trained"),
    "python train.py; python train.py --out other": ("completed", "trains after the run's own program"),
    "python train.py; exit 3": ("completed", "the script then ended with status 3"),
    "mkdir out; python train.py": ("failed", "run again in every attempt"),
    "echo nothing": ("completed", "nothing is saved"),
}


@pytest.mark.long
@pytest.mark.parametrize("command", ENDINGS)
def test_what_is_not_protected_is_named(project, command):
    (project.folder / "spawns.py").write_text(SPAWNS)
    write(project, command).submit(status=None)
    status = project.status()
    state, words = ENDINGS[command]
    assert status["state"] == state and words in f"{status['error']} {status['warnings']}", project.story()
    project.assert_nothing_left()


@pytest.mark.long
def test_a_script_that_is_ported_by_hand_needs_no_edit_either(project):
    project.job(
        script=None,
        command=f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 3 toy.py",
    )
    project.submit()
    project.assert_identical()
