"""On a real three-node Slurm."""

import json
import sys
import threading

import pytest

from tests.support import toy
from tests.support.project import Project, copy_examples, wait_for
from tests.support.slurm import (
    ONE_NODE,
    assert_idle,
    assert_saved_early_in_the_grace_time,
    finish,
    job_id,
    lab_do,
    preempt,
    queue,
    shim,
    wait_for_steps,
)
from tests.support.unchanged import assert_unchanged_ran, write_unchanged


def test_the_example_goes_through_every_interruption_and_ends_identical(lab, tmp_path):
    """Preemption with and without grace time, an operator's requeue and a time limit."""
    copy_examples(lab.folder, "char-gpt.yaml")
    # The example as it is, but for a brake that the test can take off.
    brake = lab.folder / "brake"
    source = (lab.folder / "char_gpt.py").read_text()
    line = f"            __import__('time').sleep(__import__('os').path.exists({str(brake)!r}))\n"
    (lab.folder / "char_gpt.py").write_text(
        source.replace("            run.log(", line + "            run.log(")
    )
    short = ["--set", "args=[--epochs, 2, --characters, 100000]"]
    lab.resumer("submit", "job.yaml", *short, "--set", "name=reference", "--wait")
    brake.touch()
    lab.submit(*short, "--set", "retries=0")

    states, polling = set(), True

    def poll():
        while polling:
            states.add(lab.status()["state"])
            threading.Event().wait(1)

    def update_when_pending(attempt, *changes):
        lab.wait_for(
            lambda: "PENDING" in queue(lab) and lab.run.attempt(attempt).record().ended, "the requeue"
        )
        lab.call("scontrol", "update", f"JobId={job_id(lab)}", *changes)

    (poller := threading.Thread(target=poll)).start()
    try:
        wait_for_steps(lab, 1)
        blocker = preempt(lab, seconds=600)
        update_when_pending(1, "Partition=nograce")
        lab.call("scancel", blocker)
        wait_for_steps(lab, 2)
        preempt(lab)
        wait_for_steps(lab, 3)
        lab.call("scontrol", "requeue", job_id(lab))
        wait_for_steps(lab, 4)
        # Past its limit at once, with no warning: Slurm ends it at its next check.
        lab.call("scontrol", "update", f"JobId={job_id(lab)}", "EndTime=now+5")
        lab.wait_for(lambda: lab.run.attempt(4).record().ended, "the time limit")
        lab.wait_for(lambda: "COMPLETING" not in queue(lab), "the requeue")
        lab.call("scontrol", "update", f"JobId={job_id(lab)}", "TimeLimit=30")
        brake.unlink()
        lab.submit(*short, "--wait")
    finally:
        polling = False
        poller.join()
    assert lab.reasons() == ["preempted", "preempted", "preempted", "time_limit", "completed"], lab.story()
    assert "failed" not in states and {"pending", "running"} <= states
    attempts = lab.status()["attempts"]
    assert [a["start_step"] for a in attempts[1:]] == [a["end_step"] for a in attempts[:-1]]
    finals = [sorted(lab.folder.glob(f"runs/{name}/checkpoints/step-*"))[-1] for name in ("job", "reference")]
    for rank in range(4):
        name = f"rank-{rank:05}.safetensors"
        assert (finals[0] / name).read_bytes() == (finals[1] / name).read_bytes()
    losses = [json.loads(line)["loss"] for line in lab.run.metrics.read_text().splitlines()]
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.long
def test_signals_to_the_batch_shell_the_steps_and_the_whole_job(lab):
    lab.job({"hold": [1, 3, 5], "workers": 1}, retries=0)
    shim(
        lab,
        "scontrol",
        f'[[ $1 == requeue ]] && mkdir {lab.folder}/failed 2>/dev/null && echo "error: refused" >&2 && exit 1',
    )
    lab.env |= {
        "SLURM_NTASKS": "9",
        "SLURM_JOB_ID": "999",
        "SLURM_MEM_PER_CPU": "99999",
        "RANK": "4",
        "SBATCH_TIMELIMIT": "1",
    }
    assert "time limit 4:00:00" in lab.submit("--set", "time=4:00:00").stdout
    lab.env = {}
    first = job_id(lab)
    assert lab.call("squeue", "-h", "-j", first, "-o", "%l").stdout.strip() == "4:00:00"
    for step, options in ((1, ["--batch"]), (3, []), (5, ["--full"])):
        lab.holding(step)
        lab.call("scancel", "--signal=USR2", *options, first)
    finish(lab)
    assert lab.reasons() == ["preempted"] * 3 + ["completed"]
    assert job_id(lab) == first and (lab.folder / "failed").exists()
    assert all(sum(e["event"] == "saved" for e in lab.run.attempt(n).events()) == 1 for n in range(1, 5))
    lab.assert_identical()

    wait_for(lambda: not queue(lab), "the job to end")
    before = toy.contents(lab.run.path / "attempts"), toy.contents(lab.run.checkpoints)
    lab.call("scontrol", "requeue", first)
    lab.wait_for(lambda: "so this job ends" in lab.run.lead_log.read_text(), "the needless start")
    assert (toy.contents(lab.run.path / "attempts"), toy.contents(lab.run.checkpoints)) == before
    assert lab.status()["state"] == "completed"


@pytest.mark.long
def test_a_preemption_is_no_cancel_while_a_slow_node_has_yet_to_take_its_signal(lab):
    lab.job({"hold": [2]}, retries=0).submit()
    lab.holding(2)
    lab_do("freeze", "n3")
    try:
        preempt(lab)
        lab.wait_for(lambda: lab.run.attempt(1).record().scheduler_word, "the lead to ask Slurm")
        word = lab.run.attempt(1).record().scheduler_word
    finally:
        lab_do("thaw", "n3")
    assert_saved_early_in_the_grace_time(lab, 2)
    assert word == "preempted"
    finish(lab)
    assert lab.reasons() == ["preempted", "completed"]
    lab.assert_identical()


@pytest.mark.long
def test_the_time_limit_warning_gives_another_slice(lab):
    lab.job({"hold": [6]}, **ONE_NODE, time="30m", preemption={"warning": "5m"}, retries=0).submit()
    lab.holding(6)  # However long the start took, the warning becomes due only now.
    lab.call("scontrol", "update", f"JobId={job_id(lab)}", "EndTime=now+240")
    lab.wait_for(lambda: lab.run.attempt(1).record().ended and "RUNNING" not in queue(lab), "the requeue")
    wait_for(
        lambda: (
            not lab.call("scontrol", "update", f"JobId={job_id(lab)}", "TimeLimit=30", status=None).returncode
        ),
        "the old limit",
    )
    finish(lab)
    assert lab.reasons()[0] == "time_limit" and set(lab.reasons()[1:-1]) <= {"time_limit"}
    lab.assert_identical()


@pytest.mark.long
def test_after_scancel_it_stays_cancelled_and_pause_and_resume_work(lab):
    lab.job({"hold": [2, 5, 8]}).submit()
    lab.holding(2)
    lab.resumer("pause", "job")
    assert (lab.status()["state"], toy.steps_saved(lab.run.path)) == ("paused", [2])
    lab.resumer("resume", "job")
    lab.holding(5)
    lab.call("scancel", job_id(lab))
    assert_idle(lab)
    assert (lab.status()["state"], lab.reasons()) == ("cancelled", ["paused", "cancelled"])

    lab.submit()
    lab.holding(8)
    lab.resumer("cancel", "job")
    assert_idle(lab)
    lab.call("scontrol", "requeue", job_id(lab))
    assert_idle(lab)
    assert (lab.status()["state"], len(lab.reasons())) == ("cancelled", 3)


@pytest.mark.long
def test_cancelled_while_pending_and_after_slurm_has_forgotten(lab):
    lab.job(slurm={"hold": True}).submit()
    assert (lab.status()["state"], lab.status()["waiting_for"], lab.status()["world_size"]) == (
        "pending",
        "JobHeldUser",
        3,
    )
    waiter = lab.popen(sys.executable, "-m", "resumer", "submit", "job.yaml", "--wait")
    assert "already pending" in waiter.stdout.readline()
    lab.call("scancel", job_id(lab))
    assert waiter.wait(60) == 1
    submission = lab.run.path / "submission.json"
    submission.write_text(submission.read_text().replace(f'"job_id": "{job_id(lab)}"', '"job_id": "987654"'))
    assert lab.status()["state"] == "cancelled"


@pytest.mark.long
def test_a_cluster_that_cancels_and_forbids_requeue_gets_a_new_job_with_the_code_as_submitted(lab):
    lab.job(
        {"hold": [5]}, **ONE_NODE, slurm={"partition": "cancel", "no-requeue": True, "begin": "now+2"}
    ).submit()
    first = job_id(lab)
    for name in ("toy.py", "faults.py", "job.yaml"):
        (lab.folder / name).write_text("edited: [")
    lab.holding(5)
    preempt(lab)
    lab.resumer("resume", "runs/job", "--wait")
    status = lab.status("runs/job")
    assert [attempt["reason"] for attempt in status["attempts"]] == ["preempted", "completed"]
    assert status["job_id"] != first
    assert toy.outcome(lab.run.path) == toy.reference()


def test_losing_the_first_node_and_then_another(lab):
    lab.job({"hold": [4, 8]}, checkpoint={"every": "3 steps", "background": False}, retries=0).submit()
    for step, node in ((4, "n1"), (8, "n3")):
        lab.holding(step)
        lab_do("crash", node)
        try:
            lab.wait_for(lambda: "RUNNING" not in queue(lab), "Slurm to notice")
            lab.release(step)
        finally:
            lab_do("boot", node)
    finish(lab)
    assert lab.reasons() == ["node_failure", "node_failure", "completed"], lab.story()
    lab.assert_identical()


@pytest.mark.long
def test_a_crash_restarts_in_place_and_a_node_that_keeps_failing_is_excluded(lab):
    lab.job({"always_raise": 5, "on_node": "n1"}, nodes=2, procs_per_node=2, checkpoint={"every": "2 steps"})
    blocker = preempt(lab, "--nodelist=n3", seconds=600)
    lab.submit()
    lab.wait_for(lambda: lab.run.attempt_numbers(), "the start")
    lab.call("scancel", blocker)
    finish(lab)
    first, second, third = lab.status()["attempts"]
    assert first["job_id"] == second["job_id"] != third["job_id"]
    assert (second["nodes"], third["nodes"]) == (["n1", "n2"], ["n2", "n3"])
    lab.assert_identical(4)


@pytest.mark.long
def test_a_run_moves_to_the_two_nodes_that_are_left_and_back(lab):
    lab.job({**toy.ELASTIC, "hold": [2, 4]}, nodes="1-3", logical_ranks=12).submit()
    lab.holding(2)
    blocker = preempt(lab, "--nodes=1", seconds=600)
    lab.holding(4, count=2)
    lab.call("scancel", blocker)
    lab.resumer("preempt", "job")
    finish(lab)
    assert [attempt["processes"] for attempt in lab.status()["attempts"]] == [3, 2, 3]
    lab.assert_identical(1)


@pytest.mark.long
def test_nodes_that_do_not_share_the_run_directory_are_named(lab):
    lab.job().submit("--set", "run_dir=/scratch/alone", "--set", "name=alone")
    wait_for(lambda: lab.status("alone")["state"] == "failed", "the job to fail")
    assert "started on n[1-3], but wrote nothing to /scratch/alone" in lab.status("alone")["error"]
    lab.call("rm", "-rf", "/scratch/alone")

    hide = f'[ "$SLURMD_NODENAME" = n1 ] || mount -t tmpfs none {lab.folder}/runs; exec "$@"'
    (lab.folder / "hide").write_text(hide)
    shim(lab, "srun", f'set -- "${{@:1:$#-5}}" unshare --mount bash {lab.folder}/hide "${{@: -5}}"')
    lab.env["TEST_CACHE_SECONDS"] = "3"
    error = lab.job().submit("--wait", status=1).stderr
    assert "n2, n3 cannot see the run directory" in error
    assert lab.reasons() == ["refused"]


def test_users_text_stays_text_in_the_batch_script(lab, tmp_path):
    project = Project(tmp_path / "a b'c\"%j $(x)\n#d", on_lab=True)
    try:
        write_unchanged(
            project, nodes=2, name="it's %j $(touch owned)\n#SBATCH --hold", slurm={"comment": "a\n'b"}
        ).submit()
        project.wait_for(lambda: len(list(project.folder.glob("ready-*"))) == 2, "both ranks")
        project.resumer("preempt", "job.yaml")
        finish(project)
        assert_unchanged_ran(project)
    finally:
        project.resumer("cancel", "job.yaml", status=None)


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({"slurm": {"partition": "nope"}}, 2, "invalid partition specified: nope"),
        ({"slurm": {"partitoin": "low"}}, 2, "long names of sbatch options"),
        ({"memory": "9T"}, 2, "No node has that much"),
    ],
)
@pytest.mark.long(from_case=1)
def test_a_refused_job_leaves_no_half_made_run(lab, keys, status, message):
    assert message in lab.job(**keys).submit(status=status).stderr
    assert not (lab.folder / "runs").exists()


def test_with_no_controller_nothing_is_submitted(lab):
    config = lab.call("printenv", "SLURM_CONF").stdout.strip()
    with open(config) as real:
        (lab.folder / "slurm.conf").write_text(real.read() + "\nSlurmctldPort=6999\nMessageTimeout=1\n")
    lab.prefix += ["env", f"SLURM_CONF={lab.folder}/slurm.conf"]
    error = lab.job().submit(status=1).stderr
    assert "Unable to contact slurm controller" in error and "--local" in error
    assert not (lab.folder / "runs").exists()


def test_failing_setup_lines_are_shown(lab):
    error = lab.job(setup=["echo no such module", "false"]).submit("--wait", status=1).stderr
    assert "ended in its setup lines" in error and "no such module" in error


@pytest.mark.long
def test_the_status_of_many_runs_takes_one_query(lab):
    lab.job(sweep={"grid": {"--n": list(range(30))}}, slurm={"hold": True}).submit()
    for name in ("squeue", "sacct", "scontrol"):
        shim(lab, name, f"echo {name} >> {lab.folder}/asked")
    assert lab.resumer("status").stdout.count("pending") == 30
    assert (lab.folder / "asked").read_text() == "squeue\n"
    lab.resumer("pause", "job")
    lab.resumer("resume", "job")
    assert len(set(lab.call("squeue", "--noheader", "--format=%F").stdout.split())) == 1
