"""On the newer Slurm, as an ordinary user, with a file system that each node caches for 30 s."""

import json
import sys

import pytest

from tests.support.project import wait_for
from tests.support.slurm import assert_saved_early_in_the_grace_time, finish, job_id, preempt, queue

SHORT = """
import os, pathlib, sys, time, resumer
run = resumer.start()
for step in run.steps(3):
    (run.dir / f"at-{step}").touch()
    while str(step) in os.environ.get("HOLD", "") and not run._loop.checkpointer.stop.raised:
        time.sleep(0.05)
sys.exit(int(os.environ.get("STATUS", 0)))
"""


def short(project, **keys):
    (project.folder / "short.py").write_text(SHORT)
    return project.job(**{"script": "short.py", "nodes": 1, "retries": 0, **keys})


def reached(project, step):
    project.wait_for((project.run.path / f"at-{step}").exists, f"step {step}")


def dependant(project, kind):
    command = [
        "sbatch",
        "--parsable",
        f"--dependency={kind}:{job_id(project)}",
        "-o",
        "/dev/null",
        "--wrap",
        "true",
    ]
    return project.call(*command).stdout.strip()


def shown(project, job):
    return project.call("squeue", "-h", "--states=all", "-j", job, "-o", "%T %r").stdout.strip()


@pytest.mark.long
def test_the_main_path_with_a_fresh_start_a_preemption_and_a_pause(current_lab):
    lab = current_lab.job({"hold": [2, 5, 8]}, retries=0, memory="2G", network_interface="^lo")
    lab.submit()
    lab.holding(2)
    lab.resumer("cancel", "job")
    lab.submit("--fresh")  # The nodes still have the old directory in their caches.
    lab.holding(2)
    preempt(lab)
    assert_saved_early_in_the_grace_time(lab, 2)
    lab.holding(5)
    lab.resumer("pause", "job")
    assert lab.reasons() == ["preempted", "paused"], lab.story()
    lab.resumer("resume", "job")
    lab.holding(8)
    lab.resumer("preempt", "job")
    finish(lab)
    assert lab.reasons()[2:] == ["preempted", "completed"], lab.story()
    lab.assert_identical()


@pytest.mark.parametrize(
    ("partition", "status", "goes"), [("low", 1, "afternotok"), ("cancel", 0, "afterok")]
)
@pytest.mark.long
def test_dependants_see_the_true_end_of_a_run_that_was_once_preempted(current_lab, partition, status, goes):
    lab = short(current_lab, env={"HOLD": 1, "STATUS": status}, slurm={"partition": partition})
    lab.submit()
    waiting = {kind: dependant(lab, kind) for kind in ("afterok", "afternotok")}
    reached(lab, 1)
    preempt(lab)
    finish(lab, status)
    going, (staying,) = waiting.pop(goes), waiting.values()
    wait_for(lambda: shown(lab, going).startswith("COMPLETED"), lambda: queue(lab))
    wait_for(lambda: shown(lab, staying) == "PENDING DependencyNeverSatisfied", lambda: queue(lab))
    assert shown(lab, job_id(lab)).split()[0] == ("FAILED" if status else "COMPLETED")
    assert lab.run.lead_log.read_text().count("lead starts") == 2


@pytest.mark.long
def test_a_job_goes_on_as_a_new_one_where_slurm_would_hold_it_for_its_many_requeues(current_lab):
    """The lab's MaxBatchRequeue is 2."""
    lab, jobs = short(current_lab, env={"HOLD": "0 1"}), []
    lab.submit()
    waiting = dependant(lab, "afterok")
    for step in (0, 1):
        reached(lab, step)
        jobs.append(job_id(lab))
        preempt(lab)
    finish(lab)
    assert jobs[0] == jobs[1] != job_id(lab)
    assert lab.reasons() == ["preempted", "preempted", "completed"]
    wait_for(lambda: not queue(lab), lambda: queue(lab))
    assert shown(lab, waiting).startswith("COMPLETED")


@pytest.mark.long
def test_one_bad_node_is_named_and_excluded(current_lab):
    """Its Python does not start."""
    lab = short(current_lab, nodes=2, retries=1)
    (lab.folder / "site").mkdir()
    bad = 'import os; os.environ.get("SLURMD_NODENAME") != "n2" or os._exit(os.write(2, b"no environment") and 127)'
    (lab.folder / "site/sitecustomize.py").write_text(bad)
    lab.env["PYTHONPATH"] = f"{lab.folder}/site:{lab.call('printenv', 'PYTHONPATH').stdout.strip()}"
    lab.submit("--wait")
    first, second = lab.status()["attempts"]
    assert first["reason"] == "node_failure" and first["error"].startswith("n2 could not start"), lab.story()
    assert (second["reason"], second["nodes"]) == ("completed", ["n1", "n3"])


@pytest.mark.long
def test_a_job_that_cannot_do_without_the_node_is_requeued_and_keeps_its_traceback(current_lab):
    lab = short(
        current_lab, env={"STATUS": 3}, retries=2, slurm={"exclude": "n2,n3"}, checkpoint={"every": "never"}
    )
    (lab.folder / "short.py").write_text("raise ValueError('the true cause')")
    assert "the true cause" in lab.submit("--wait", status=1).stderr
    attempts = lab.status()["attempts"]
    assert [each["reason"] for each in attempts] == ["crashed"] * 3 and len(
        {a["job_id"] for a in attempts}
    ) == 1


LOOKS_AROUND = """
import json, os, subprocess
step = subprocess.run(["scontrol", "show", "step", os.environ["SLURM_JOB_ID"] + ".0"], capture_output=True, text=True)
json.dump({**os.environ, "step": step.stdout}, open("seen.json", "w"))
"""


def test_gpus_whole_nodes_srun_options_and_the_users_variables(current_lab):
    lab = current_lab
    (lab.folder / "look.py").write_text(LOOKS_AROUND)
    slurm = {"gres": "lscratch:10", "exclusive": True, "cpus-per-gpu": 1}
    lab.job(
        script="look.py",
        nodes=1,
        gpus_per_node="a100:2",
        procs_per_node=1,
        slurm=slurm,
        srun={"job-name": "mine"},
    )
    lab.env |= {"SBATCH_GRES": "gpu:9", "SBATCH_ARRAY_INX": "0-3", "SBATCH_WAIT": "1"}
    lab.env |= dict.fromkeys(("SBATCH_CLUSTERS", "SLURM_CLUSTERS"), "elsewhere")
    assert "SBATCH_GRES is ignored" in lab.submit("--wait").stderr
    del lab.env["SLURM_CLUSTERS"]
    seen = json.loads((lab.folder / "seen.json").read_text())
    assert seen["SLURM_GPUS_PER_NODE"] == "a100:2" and "SLURM_ARRAY_TASK_ID" not in seen
    assert "Name=mine" in seen["step"] and "CPUs=4" in seen["step"]
    assert seen["RESUMER_BOARD"].startswith("/dev/shm/")
    assert lab.run.attempt(1).record().gpus == 2


@pytest.mark.long
def test_a_job_that_cannot_be_seen_is_not_called_failed_and_a_superseded_lead_stops(current_lab):
    lab = short(current_lab, env={"HOLD": 1})
    lab.submit()
    reached(lab, 1)
    first, file = job_id(lab), lab.run.path / "submission.json"
    record = json.loads(file.read_text())
    assert (record["cluster"], record["user"]) == ("lab", 7700)
    file.write_text(json.dumps({**record, "cluster": "other", "job_id": "987654"}))
    assert lab.status()["state"] == "running"
    assert "already running" in lab.resumer("resume", "job").stdout
    file.write_text(json.dumps({**record, "series": "later", "ticket": "later"}))
    wait_for(lambda: first not in queue(lab).split(), lambda: queue(lab))
    lab.assert_nothing_left()


def test_with_no_cluster_the_advice_is_to_run_locally(current_lab):
    (current_lab.folder / "empty.conf").touch()
    current_lab.prefix += ["env", f"SLURM_CONF={current_lab.folder}/empty.conf"]
    assert "Pass --local" in short(current_lab).submit(status=2).stderr


def test_doctor_names_the_file_system_of_a_node(current_lab):
    command = f"cd {current_lab.folder}; {sys.executable} -m resumer doctor --json"
    found = json.loads(current_lab.call("srun", "bash", "-c", command).stdout)
    assert [(each["name"], each["ok"]) for each in found["storage"]] == [
        ("file system", True),
        ("rename", True),
    ]
    assert " is on fuse" in found["storage"][0]["detail"]
