"""`after_checkpoint`: each checkpoint is evaluated once, beside training."""

import pytest

import resumer
from resumer.job import secrets
from resumer.job.spec import Job
from resumer.mirror import pull
from resumer.mirror.bucket import Bucket
from resumer.rundir import evaluations
from resumer.rundir.layout import RunDir
from resumer.schedulers.evaluations import Dispatcher
from tests.support import toy
from tests.support.slurm import assert_idle, finish, preempt

EVALUATE = """
import json, os, pathlib, signal, sys, time
checkpoint, step, result = sys.argv[1], int(sys.argv[2]), sys.argv[3]
first_time = not os.path.exists(f"began-{step}")
pathlib.Path(f"began-{step}").touch()
while os.path.exists("hold"):
    time.sleep(0.05)
if step == 6 and first_time and "CRASHES" in os.environ:
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(9)
assert step != 9 or "CRASHES" not in os.environ
assert json.load(open(f"{checkpoint}/manifest.json"))["step"] == step
print(step, file=open("evaluated", "a"))
json.dump({"distance": abs(step - 4), "note": "text"}, open(result, "w"))
"""


def job(project, case=None, backlog=8, **keys):
    (project.folder / "evaluate.py").write_text(EVALUATE)
    (project.folder / "hold").touch()
    after = {"script": "evaluate.py", "args": ["<checkpoint>", "<step>", "<result>"], "every": "3 steps"}
    checkpoint = {"keep": 1, "keep_best": "min distance"}
    return project.job(
        {"length": 16, **(case or {})},
        after_checkpoint={**after, "backlog": backlog},
        checkpoint=checkpoint,
        **keys,
    )


def stages(project):
    return {each["step"]: each["stage"] for each in project.status()["evaluations"]}


@pytest.mark.long
def test_through_crashes_of_either_job_and_the_results_drive_keep_best(project):
    process = job(project, {"stop": [4], "kill": [8]}, procs_per_node=1, env={"CRASHES": "1"}).start()
    project.wait_for(lambda: project.run.exists() and project.status()["state"] == "completed", "training")
    assert toy.steps_saved(project.run.path) == [3, 6, 9, 12] and process.poll() is None
    (project.folder / "hold").unlink()
    assert process.wait() == 0
    assert stages(project) == {3: "done", 6: "done", 9: "failed", 12: "done"}
    assert sorted((project.folder / "evaluated").read_text().split()) == ["12", "3", "6"]
    status = project.status()
    assert status["values"]["distance"] == 8 and "step 9 was not evaluated" in status["warnings"][0]
    project.resumer("prune", "job.yaml")
    assert toy.steps_saved(project.run.path) == [3, 12]
    assert (
        resumer.load(project.run.path, step="best")["tally"]
        == resumer.load(project.run.path, step=3)["tally"]
    )


@pytest.mark.long
def test_a_result_that_comes_after_training_takes_the_best_checkpoint_to_the_mirror(project, tmp_path):
    process = job(project, procs_per_node=1, mirror=str(tmp_path / "mirror")).start()
    project.wait_for(lambda: project.run.exists() and project.status()["state"] == "completed", "training")
    (project.folder / "hold").unlink()
    assert process.wait() == 0
    assert (
        "paused at step 3." in project.resumer("pull", tmp_path / "mirror", "best", "--step", "best").stdout
    )
    assert sorted(pull.offered(Bucket(str(tmp_path / "mirror")))) == [3, 12]


def test_a_job_on_slurm_inherits_the_secrets_and_not_their_placeholders(tmp_path, monkeypatch):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text(
        f'#!/bin/sh\necho "$AWS_SECRET_ACCESS_KEY" >{tmp_path}/seen\necho Submitted batch job 1'
    )
    sbatch.chmod(0o755)
    (tmp_path / "srun").symlink_to(sbatch)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-key")
    (run := RunDir(tmp_path / "run")).create("job")
    evaluations.write(run, evaluations.Evaluation(3))
    recorded = Job(name="job", workdir=tmp_path, env={"AWS_SECRET_ACCESS_KEY": secrets.HIDDEN})
    Dispatcher(recorded, run, on_slurm=True).dispatch()
    assert (tmp_path / "seen").read_text() == "made-up-key\n"


def test_the_backlog_has_a_bound_and_cancel_ends_the_jobs(project):
    process = job(project, backlog=2, procs_per_node=1).start()
    project.wait_for(lambda: project.run.exists() and project.status()["state"] == "completed", "training")
    project.resumer("cancel", "job.yaml", status=None)
    process.wait()
    assert stages(project) == {3: "cancelled", 6: "cancelled", 9: "dropped", 12: "dropped"}
    assert "the backlog was full" in project.status()["warnings"][0]
    project.assert_nothing_left()


@pytest.mark.long
def test_on_slurm_each_is_a_job_that_outlives_a_preemption(lab):
    job(lab, {"epochs": 2}, nodes=1, procs_per_node=1).submit()
    lab.wait_for(
        lambda: lab.status()["state"] == "completed" and (lab.folder / "began-3").exists(), "training"
    )
    preempt(lab)
    lab.wait_for(lambda: "Restarts=1" in lab.call("scontrol", "show", "job").stdout, "the requeue")
    (lab.folder / "hold").unlink()
    finish(lab)
    assert stages(lab) == {3: "done", 6: "done"}
    assert sorted((lab.folder / "evaluated").read_text().split()) == ["3", "6"]
    assert_idle(lab)


ON_SEVERAL_RANKS = """
import json, os, sys, torch.distributed as dist
dist.init_process_group("gloo")
hosts = [None] * dist.get_world_size()
dist.all_gather_object(hosts, os.uname().nodename)
if dist.get_rank() == 0:
    json.dump({"ranks": len(hosts), "hosts": len(set(hosts))}, open(sys.argv[1], "w"))
"""


@pytest.mark.long
def test_one_may_have_several_nodes_and_ranks(lab):
    (lab.folder / "evaluate.py").write_text(ON_SEVERAL_RANKS)
    after = {
        "script": "evaluate.py",
        "args": "<result>",
        "every": "12 steps",
        "nodes": 2,
        "procs_per_node": 2,
    }
    finish(lab.job({"length": 16}, after_checkpoint=after, nodes=1, procs_per_node=1))
    assert [lab.status()["values"].get(name) for name in ("ranks", "hosts")] == [4, 2], lab.status()
    assert_idle(lab)


@pytest.mark.long
def test_through_ten_preemptions_each_is_evaluated_once(lab):
    holds = list(range(2, 22, 2))
    job(lab, {"length": 32, "hold": holds}, nodes=1, procs_per_node=1).submit()
    (lab.folder / "hold").unlink()
    for step in holds:
        lab.holding(step, count=1)
        preempt(lab)
    finish(lab)
    assert lab.reasons() == ["preempted"] * 10 + ["completed"]
    assert stages(lab) == dict.fromkeys(range(3, 25, 3), "done")
    assert sorted(map(int, (lab.folder / "evaluated").read_text().split())) == list(range(3, 25, 3))
    assert_idle(lab)
