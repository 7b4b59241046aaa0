"""`port: true`: a script that never imports resumer gets all that a ported one has."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from tests.support.project import ROOT
from tests.support.ranks import SCRIPTS
from tests.support.slurm import ONE_NODE, finish, job_id, preempt


def unedited(project, **keys):
    shutil.copy(SCRIPTS / "unedited.py", project.folder)
    return project.job(script="unedited.py", port=True, retries=0, **keys)


def undisturbed(project):
    """Return the result of another run of the job, which nothing stops."""
    for name in ("result", "own.pt"):
        (project.folder / name).unlink()
    project.submit("--set", "name=undisturbed", "--wait")
    return (project.folder / "result").read_text()


@pytest.mark.long
def test_it_keeps_its_numbers_though_it_loads_its_own_checkpoint_on_a_restart(project, tmp_path):
    unedited(project, procs_per_node=1, env={"STOPS": "0.3 1.5 2.1"}).submit()
    assert project.reasons() == ["looked", *["preempted"] * 3, "completed"]
    assert project.status()["exact"] is True
    assert (project.folder / "unedited.py").read_bytes() == (SCRIPTS / "unedited.py").read_bytes()
    assert "changed since" not in project.submit().stdout
    alone = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    subprocess.run([sys.executable, SCRIPTS / "unedited.py"], cwd=tmp_path, env=alone, check=True)
    assert (project.folder / "result").read_text() == (tmp_path / "result").read_text()


@pytest.mark.long
def test_an_unedited_script_is_preempted_on_slurm(lab):
    (lab.folder / "hold").touch()
    unedited(lab, env={"ROWS": "1200"}, **ONE_NODE).submit()
    lab.wait_for(lambda: (lab.folder / "paused-1-0-0").exists(), "the second epoch")
    preempt(lab)
    lab.wait_for(lambda: lab.run.attempt(2).record().ended, "the stop")
    (lab.folder / "hold").unlink()
    finish(lab)
    assert (lab.reasons(), lab.status()["exact"]) == (["looked", "preempted", "completed"], True)
    assert (lab.folder / "result").read_text() == undisturbed(lab)


@pytest.mark.long
def test_a_script_that_reads_slurms_variables_is_preempted_on_three_nodes_and_ends_with_the_same_bits(lab):
    def take_results():
        paths = sorted(lab.folder.glob("result-*"))
        results = [path.read_text() for path in paths]
        for path in paths:
            path.unlink()
        return results

    def is_training():
        progress = lab.run.attempt(2).progress()
        return progress and progress.step > 1

    shutil.copy(SCRIPTS / "by_slurm.py", lab.folder)
    lab.job(script="by_slurm.py", port=True, retries=0, nodes=3, procs_per_node=2)
    lab.submit("--set", "name=undisturbed", "--wait")
    expected = take_results()
    assert len(expected) == 6 and len(set(expected)) == 1

    (lab.folder / "brake").touch()
    lab.submit()
    lab.wait_for(is_training, "a few steps")
    preempt(lab)
    lab.wait_for(lambda: lab.run.attempt(2).record().ended, "the stop")
    (lab.folder / "brake").unlink()
    finish(lab)
    status = lab.status()
    assert (lab.reasons(), status["exact"]) == (["looked", "preempted", "completed"], True)
    assert 0 < status["attempts"][2]["start_step"] < status["step"] == 200
    assert "Restarts=1" in lab.call("scontrol", "show", "job", job_id(lab)).stdout
    assert take_results() == expected
    for rank in range(6):
        said = f"task {rank} of 6 is number {rank % 2} on n{rank // 2 + 1}"
        assert said in lab.run.attempt(3).rank_log(rank).read_text()


NO_GROUP = """
import os, signal, torch, torch.distributed as dist
torch.manual_seed(int(os.environ["RANK"]))
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    assert not dist.is_initialized()
    model(torch.randn(2)).backward()
    optimizer.step()
    if step == 2 and os.environ["RESUMER_ATTEMPT"].endswith("2"):
        signal.raise_signal(signal.SIGUSR1)
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
assert total.item() == int(os.environ["WORLD_SIZE"])
"""


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.long(from_case=1)
def test_a_script_that_made_no_process_group_sees_none_and_can_make_its_own(project, count):
    (project.folder / "alone.py").write_text(NO_GROUP)
    project.job(script="alone.py", port=True, retries=0, procs_per_node=count).submit()
    assert (project.reasons(), project.status()["exact"]) == (["looked", "preempted", "completed"], True)


def test_a_wrong_line_is_refused_before_anything_is_made(project):
    (project.folder / "two.py").write_text("import os\nfor a in b:\n    opt.step()\n")
    said = project.job(script="two.py", port=["two.py:3"]).submit(status=2).stderr
    assert "where no loop begins" in said and "line 2: for a in b" in said
    assert not (project.folder / "runs").exists()
    assert "`port: true`" in project.job(script="two.py").submit("--dry-run").stderr


OLD_LIGHTNING = """
import importlib.util, os, signal
import pytorch_lightning as pl, torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 0.1)
    def training_step(self, batch):
        if self.global_step == 5 and os.path.exists("stop"):
            os.remove("stop")
            signal.raise_signal(signal.SIGUSR2)
        return self.net(batch).square().mean()

pl.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True)
model = Model()
pl.Trainer(accelerator="cpu", max_epochs=3, enable_checkpointing=False).fit(model, loader)
assert importlib.util.find_spec("lightning") is None
open("result", "w").write(str(model.net[1].weight.tolist()))
"""


def python_without(package, folder):
    """Make an environment that has all of this one's packages but one."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    for path in Path(torch.__file__).parent.parent.iterdir():
        if path.name.partition("-")[0] != package:
            (site / path.name).symlink_to(path)
    (site / "0-checkout.pth").write_text(str(ROOT))
    return str(folder / "bin/python")


@pytest.mark.cold
@pytest.mark.long
def test_pytorch_lightning_is_ported_where_lightning_is_not_installed(project, tmp_path):
    project.python = python_without("lightning", tmp_path / "environment")
    (project.folder / "train.py").write_text(OLD_LIGHTNING)
    project.call(project.python, "train.py")
    plain = (project.folder / "result").read_text()
    (project.folder / "result").unlink()
    (project.folder / "stop").touch()
    project.job(script="train.py", port=True, procs_per_node=1, retries=0).submit()
    assert (project.reasons(), project.status()["exact"]) == (["preempted", "completed"], True)
    assert (project.folder / "result").read_text() == plain


ENGINE = """
import torch
def train():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    for step in range({steps}):
        optimizer.step()
"""


def packaged(project, steps):
    (project.folder / "src/package").mkdir(parents=True)
    (project.folder / "src/package/__init__.py").touch()
    (project.folder / "src/package/engine.py").write_text(ENGINE.format(steps=steps))
    (project.folder / "train.py").write_text(
        "import sys, package.engine\nif sys.argv[1:]: package.engine.train()"
    )


@pytest.mark.long
def test_a_ported_run_that_never_reaches_its_loop_fails_and_one_that_does_completes(project):
    packaged(project, steps=3)
    keys = {"script": "train.py", "port": True, "procs_per_node": 1}
    keys["env"] = {"PYTHONPATH": str(project.folder / "src")}
    project.job(**keys).submit(status=None)
    status = project.status()
    assert (status["state"], project.reasons()) == ("failed", ["refused"])
    assert "nothing was saved" in status["error"] and "name its loops" in status["error"]
    project.job(args=["train"], **keys).submit()
    assert (project.status()["checkpoint_step"], project.status()["exact"]) == (3, True)


REPORTING = """
import queue, torch
model, reports = torch.nn.Linear(1, 1), {"up": queue.Queue()}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    model(torch.ones(1)).backward()
    optimizer.step()
    reports["up"].put(step)
"""


@pytest.mark.long
def test_the_line_that_a_warning_advises_makes_the_run_exact(project):
    (project.folder / "train.py").write_text(REPORTING)
    project.job(script="train.py", port=True, procs_per_node=1).submit()
    status = project.status()
    assert status["exact"] is None
    (warning,) = status["unrestored"]
    with (project.folder / "job.yaml").open("a") as job:
        print(warning.split("`")[1], file=job)
    project.submit("--fresh")
    assert project.status()["exact"] is True


LIMITED = """
import os, signal, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
deadline = 100 * int(os.path.basename(os.environ["RESUMER_ATTEMPT"]))
for step in range(4):
    model(torch.ones(1)).backward()
    optimizer.step()
    if step == 1:
        signal.raise_signal(signal.SIGUSR2)
print("DEADLINE", deadline)
"""


def test_an_ignored_number_of_the_set_up_stays_this_attempts(project):
    (project.folder / "train.py").write_text(LIMITED)
    done = project.job(script="train.py", port=True, procs_per_node=1, ignore=["deadline"]).submit()
    assert "DEADLINE 300" in done.stdout and project.status()["exact"] is True
