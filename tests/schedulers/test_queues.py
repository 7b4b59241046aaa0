"""Queues that cut time limits, and stops in a long evaluation."""

import subprocess
import sys

import pytest

from resumer.training.save.gaps import Gaps
from tests.support.project import Project
from tests.support.slurm import job_id, queue, wait_for_steps

SCRIPT = """
import io, os, signal, time, torch
torch.manual_seed(0)
IS_JOB = "RANK" in os.environ
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return {rows}
    def __getitem__(self, number):
        time.sleep({seconds_per_row} * IS_JOB)
        return torch.randn(4) + number % 3
def evaluate(mark):
    print("evaluation", mark, file=open("evaluations", "a"))
    if IS_JOB and mark == {stop_in} and not os.path.exists("../stopped"):
        io.FileIO("../stopped", "w").close()
        os.kill(os.getpid(), signal.SIGUSR1)
        while True:
            signal.pause()
    time.sleep(5.5 * (IS_JOB and mark in {slow}))
model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Rows(), 2, shuffle=True, num_workers=1)
for epoch in range({epochs}):
    for number, x in enumerate(loader, 1):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if number % {every} == 0:
            evaluate(number)
    evaluate(-1 - epoch)
print(model[1].weight.tolist(), file=open("result", "w"))
"""
DEFAULTS = {"rows": 20, "seconds_per_row": 0, "epochs": 1, "every": 10**6, "stop_in": None, "slow": ()}


def write(project, keys=None, **values):
    (project.folder / "train.py").write_text(SCRIPT.format(**DEFAULTS | values))
    project.job(script="train.py", port=True, nodes=1, procs_per_node=1, retries=0, **keys or {})


def assert_as_plain(project, tmp_path):
    status = project.status()
    assert (status["state"], status["exact"]) == ("completed", True), project.story()
    plain = Project(tmp_path / "plain").folder
    subprocess.run([sys.executable, project.folder / "train.py"], cwd=plain, check=True)
    for name in ("result", "evaluations"):
        assert (project.folder / name).read_text() == (plain / name).read_text()


@pytest.mark.parametrize(
    ("values", "saved"),
    [
        ({"epochs": 3, "slow": (-1,), "stop_in": -2}, 19),
        pytest.param({"every": 4, "slow": (4,), "stop_in": 8}, 7, marks=pytest.mark.long),
        pytest.param({"seconds_per_row": 0.4, "epochs": 2, "stop_in": -1}, 9, marks=pytest.mark.long),
    ],
    ids=["after an epoch", "every fourth step", "after the first epoch"],
)
@pytest.mark.long
def test_a_stop_in_an_endless_evaluation_leaves_at_once_and_loses_one_step(project, tmp_path, values, saved):
    write(project, **values)
    project.submit()
    assert project.reasons() == ["looked", "preempted", "completed"], project.story()
    assert project.run.attempt(3).progress().start_step == saved
    assert project.run.attempt(3).record().earlier_losses == 0
    assert_as_plain(project, tmp_path)


def saves_asked(seconds_of_step, cost=0.0):
    gaps, now, asked = Gaps([]), 0.0, []
    for step in range(40):
        gaps.boundary_reached(step, now)
        asked += [step + 1] * gaps.wants_save(step, None, now, cost)
        gaps.boundary_left(now, pass_has_ended=False)
        now += seconds_of_step(step + 1)
    return asked


def test_only_gaps_that_recur_and_are_worth_a_save_get_one():
    assert saves_asked(lambda step: 60 if step % 10 == 0 else 1) == [19, 29, 39]
    assert saves_asked(lambda step: 60 if step % 10 == 0 else 1, cost=7) == []
    assert saves_asked(lambda step: 60) == saves_asked(lambda step: 60 if step == 1 else 1) == []


def limit_of(lab):
    return lab.call("squeue", "--noheader", "--format=%l", f"--jobs={job_id(lab)}").stdout.strip()


@pytest.mark.long
def test_a_limit_that_backfill_has_cut_is_asked_for_again_after_a_requeue(lab, tmp_path):
    """Backfill cuts the first job's two minutes to one, ahead of a reservation."""
    keys = {"time": "2m", "slurm": {"partition": "nograce", "time-min": 1}, "preemption": {"warning": "10s"}}
    write(lab, keys, rows=200, seconds_per_row=0.1)
    reservation = ["ReservationName=ahead", "StartTime=now+100", "Duration=60", "Nodes=ALL", "Users=root"]
    lab.call("scontrol", "create", "reservation", *reservation)
    try:
        lab.submit()
        wait_for_steps(lab, 2)
        assert limit_of(lab) == "1:00"
        lab.call("scontrol", "requeue", job_id(lab))
        lab.wait_for(lambda: "PENDING" in queue(lab) and limit_of(lab) == "2:00", "the full time")
    finally:
        lab.call("scontrol", "delete", "ReservationName=ahead")
    lab.wait_for(lambda: lab.status()["state"] in ("completed", "failed"), "the end")
    assert_as_plain(lab, tmp_path)
