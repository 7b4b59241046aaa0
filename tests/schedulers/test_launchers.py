"""Sweeps, and scripts that plain srun, submitit or Hydra starts, on the Slurm lab."""

import json
import sys

import pytest

from tests.support.project import wait_for
from tests.support.slurm import preempt, queue, shim

TRAIN = """
import os, pathlib, time, torch, resumer

def train(lr, hold):
    run = resumer.start(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 9))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(6):
        optimizer.zero_grad()
        (loss := model(torch.randn(3, 4)).square().mean()).backward()
        optimizer.step()
        run.log(loss=loss)
        while hold and step == 2 and not run._loop.checkpointer.stop.raised:
            pathlib.Path(f"holding-{run.rank}").touch()
            time.sleep(0.05)
    return run.world_size
"""
HYDRA = """
import os, torch, hydra, learn

@hydra.main(version_base=None)
def main(config):
    learn.train(config.lr, config.hold)

main()
"""
SUBMITIT = """
import sys, submitit, learn
executor = submitit.AutoExecutor("logs")
executor.update_parameters(nodes=1, tasks_per_node=3, timeout_min=30, slurm_wckey=None)
print(*(executor.submit(learn.train, 0.1, hold).job_id for hold in (False, True)))
"""


@pytest.fixture
def lab(lab):
    (lab.folder / "learn.py").write_text(TRAIN)
    (lab.folder / "app.py").write_text(HYDRA)
    return lab


def holding(lab, ranks):
    wait_for(lambda: len(list(lab.folder.glob("holding-*"))) == ranks, lambda: queue(lab))


def runs(lab):
    return json.loads(lab.resumer("status", "--json").stdout)


def assert_twins(lab, world_size):
    """Of two runs with the same settings, one was stopped."""
    wait_for(lambda: [each["state"] for each in runs(lab)] == ["completed"] * 2, lambda: runs(lab))
    calm, stopped = sorted(runs(lab), key=lambda each: len(each["attempts"]))
    assert [each["reason"] for each in stopped["attempts"]] == ["preempted", "completed"]
    assert (stopped["world_size"], stopped["exact"], stopped["warnings"]) == (world_size, True, [])
    assert stopped["values"] == calm["values"] and stopped["attempts"][1]["start_step"] == 3
    wait_for(lambda: not queue(lab), lambda: queue(lab))
    return stopped


@pytest.mark.long
def test_under_plain_srun(lab):
    """Task 0 is on the second node of the step's list, as it may be where Slurm numbers tasks by topology."""
    for name, hold in (("calm", False), ("held", True)):
        (lab.folder / f"{name}.py").write_text(f"import learn; learn.train(0.1, {hold})")
        command = f"srun env SLURM_STEP_NODELIST=n2,n3,n1 {sys.executable} {name}.py"
        lab.call("sbatch", "--nodes=3", "--exclusive", "--wrap", command)
    holding(lab, 3)
    assert lab.status("held")["state"] == "running"
    preempt(lab)
    assert len({each["job_id"] for each in assert_twins(lab, 3)["attempts"]}) == 1


@pytest.mark.long
def test_under_submitit(lab):
    (lab.folder / "launch.py").write_text(SUBMITIT)
    # The TERM of a requeue may reach the commands before they have ended.
    shim(lab, "scontrol", "[[ $1 == requeue ]] && kill -TERM $$")
    shim(lab, "squeue", "[[ $SLURM_JOB_ID ]] && kill -TERM $PPID")
    held = lab.call(sys.executable, "launch.py").stdout.split()[1]
    holding(lab, 3)
    lab.call("scancel", "--signal=USR2", held)
    assert assert_twins(lab, 3)["job_id"] == held
    assert "Requeued job" in (lab.folder / f"logs/{held}_0_log.out").read_text()


@pytest.mark.long
def test_under_submitit_a_plain_function_outlasts_its_time_limit_and_a_second_submit_goes_on(lab):
    """With so short a limit, submitit takes any signal for the limit's."""
    launch = SUBMITIT.replace("timeout_min=30", "timeout_min=9").replace("(False, True)", "[True]")
    (lab.folder / "launch.py").write_text(launch.replace("tasks_per_node=3", "tasks_per_node=1"))
    (lab.folder / "learn.py").write_text(
        TRAIN.replace("step == 2", "step in (1, 3)").replace("{run.rank}", "{step}")
    )
    first = lab.call(sys.executable, "launch.py").stdout.strip()
    holding(lab, 1)
    lab.call("scancel", "--signal=USR2", first)
    holding(lab, 2)
    lab.popen(sys.executable, "-m", "resumer", "pause", f"logs/{first}_run")
    wait_for((lab.folder / f"logs/{first}_run/request.json").exists, "the request")
    lab.call("scancel", "--signal=USR2", first)
    wait_for(lambda: not queue(lab), lambda: queue(lab))
    lab.call(sys.executable, "launch.py")
    wait_for(lambda: [each["state"] for each in runs(lab)] == ["completed"], lambda: runs(lab))
    assert [each["start_step"] for each in runs(lab)[0]["attempts"]] == [0, 2, 4]


@pytest.mark.long
def test_a_hydra_multirun_with_one_member_preempted(lab):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.tasks_per_node=3"]
    multirun = lab.popen(sys.executable, "app.py", "--multirun", *launcher, "+lr=0.1", "+hold=false,true")
    holding(lab, 3)
    wait_for(lambda: "completed" in [each["state"] for each in runs(lab)], "the first member")
    preempt(lab)
    assert_twins(lab, 3)
    assert multirun.wait(100) == 0


@pytest.mark.long
def test_a_sweep_of_a_hydra_script_over_job_keys_keeps_its_limit_on_a_resume(lab):
    members = [{"+hold=": "false", "time": "20m"}, {"+hold=": "true", "time": "20m"}]
    args = ["+lr=0.1", "hydra.run.dir=<run_dir>/hydra"]
    lab.job(script="app.py", args=args, nodes=1, procs_per_node=3, sweep={"list": members, "parallel": 1})
    blocker = preempt(lab, seconds=600)
    lab.submit()
    lab.resumer("pause", "job")
    lab.resumer("resume", "job")
    assert "ArrayTaskThrottle=1" in lab.call("scontrol", "show", "job", runs(lab)[1]["job_id"]).stdout
    lab.call("scancel", blocker)
    holding(lab, 3)
    preempt(lab)
    assert_twins(lab, 3)
    table = [line.split()[:3] for line in lab.resumer("status", "job", "--sort", "+hold").stdout.splitlines()]
    assert [row[1:] for row in table] == [["+hold", "time"], ["false", "20m"], ["true", "20m"]]
    assert len(list(lab.run.path.glob("*/hydra"))) == 2


def test_members_that_need_other_resources_form_arrays_that_follow_one_another(lab):
    grid = {"nodes": [1, 2], "args": [["--a"], "--b 1"], "--lr=": ["1e-3"]}
    lab.job(sweep={"grid": grid, "parallel": 1}, nodes=1, slurm={"hold": True}).submit()
    rows = lab.call("squeue", "--noheader", "--sort=i", "--format=%F %D %E").stdout.splitlines()
    first, second = (row.split() for row in rows)
    assert (first[1], second[1]) == ("1", "2") and second[2].startswith(f"afterany:{first[0]}")
    recorded = [path.read_text() for path in lab.run.path.glob("*/job.yaml")]
    assert sum("args: [--b, 1, --lr=1e-3]" in text for text in recorded) == 2
    order = json.loads(lab.resumer("status", "job", "--sort", "max nodes", "--json").stdout)
    assert [each["swept"]["nodes"] for each in order] == ["2", "2", "1", "1"]
