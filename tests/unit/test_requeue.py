"""The ways in which a job goes on, when some of Slurm's commands fail inside it."""

import os
import signal
import subprocess
import time

import pytest

from resumer.cli import doctor
from resumer.errors import InputError, ResumerError
from resumer.ipc.messages import Hello
from resumer.job.spec import Job
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Submission
from resumer.schedulers.slurm import allocation, cluster, commands
from resumer.schedulers.slurm.batch import Batch
from resumer.schedulers.slurm.options import step_command
from resumer.supervisor.monitor import Monitor

PARTITIONS = "PartitionName=low PriorityTier=1 PreemptMode=CANCEL GraceTime=120\n"
HIDDEN = "PartitionName=high PriorityTier=2 PreemptMode=OFF\n"


class Site:
    """Slurm 25.11, with one job that is in its grace time."""

    def __init__(self):
        self.kind = "partition_prio"
        self.qos = "low|00:02:00||cancel\nhigh|00:00:00|low|cluster"
        self.failing = set()
        self.done = []

    def run(self, command, **_):
        name = command[1] if command[1] == "requeue" else command[0]
        if name in self.failing:
            raise commands.SlurmError(f"{name}: error: refused")
        self.done.append(name)
        now = int(time.time())
        if name == "squeue":
            return f"RUNNING|None|0|{now - 9}|{now + 120}|{now}|1|low|1|" if "--jobs=7" in command else ""
        if "config" in command:
            return f"SLURM_VERSION = 25.11.7\nPreemptType = preempt/{self.kind}\nPreemptMode = CANCEL\n"
        if "partition" in command:
            return PARTITIONS + HIDDEN * ("--all" in command)
        return self.qos if name == "sacctmgr" else ""

    def submit(self):
        if "sbatch" in self.failing:
            raise InputError("Slurm refused the job")
        self.done.append("sbatch")
        return "8"


@pytest.fixture
def site(monkeypatch):
    site = Site()
    monkeypatch.setattr(commands, "run", site.run)
    monkeypatch.setattr(commands, "backoff", lambda _: range(20))
    monkeypatch.setattr(Batch, "submit", site.submit)
    monkeypatch.setattr(allocation, "BLIND_SECONDS", 0)
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_QOS": "low"}.items():
        monkeypatch.setenv(name, value)
    return site


@pytest.fixture
def job(site, tmp_path):
    run = RunDir(tmp_path)
    run.create("job")
    run.write_submission(Submission("series", "ticket", "slurm", 0, job_id="7"))
    return allocation.SlurmAllocation(Job(), run)


@pytest.mark.parametrize(
    ("failing", "way"),
    [
        (set(), "sbatch"),
        ({"sbatch"}, "requeue"),
        ({"sacctmgr"}, "sbatch"),
        ({"sacctmgr", "sbatch"}, "requeue"),
        ({"scontrol"}, "requeue"),
        ({"squeue"}, "requeue"),
        ({"squeue", "requeue"}, "sbatch"),
    ],
)
def test_a_preempted_job_goes_on_by_any_way_that_works(site, job, failing, way):
    site.kind = "qos"
    site.failing = failing
    assert job.requeue([]) == "queued"
    assert [each for each in site.done if each in ("sbatch", "requeue")] == [way]
    assert job.run.submission().job_id == ("8" if way == "sbatch" else "7")


def test_with_no_way_left_the_error_says_how_to_go_on(site, job):
    site.failing = {"sbatch", "requeue"}
    with pytest.raises(ResumerError, match="resumer resume"):
        job.requeue([])


def test_a_hidden_partition_can_preempt(site):
    found = cluster.read()
    assert found.seconds_to_save(found.partitions[0]) == 150


@pytest.mark.parametrize(("mode", "read"), [("within", "CANCEL"), ("requeue,within", "REQUEUE")])
def test_a_qos_can_preempt_itself(site, mode, read):
    site.kind = "qos"
    site.qos = f"own|00:00:10||{mode}\nsafe|00:00:00||cluster"
    assert cluster.read().preemptible_qos == (cluster.Qos("own", read, 10),)


def test_doctor_does_not_call_a_job_safe_whose_qos_it_cannot_read(site):
    site.kind = "qos"
    site.failing = {"sacctmgr"}
    found = cluster.read()
    finding = doctor.of_partition(found, found.partitions[0])
    assert not finding.ok and "sacctmgr failed" in finding.detail


def test_the_node_that_never_spoke_is_named_whatever_the_order_of_tasks():
    monitor = Monitor(2, "/run", signal.SIGUSR2, None)
    monitor.hear(0, Hello("n2", True))
    monitor.supervisors_exited([0, 1], 143, "", ["n1", "n2"])
    assert (monitor.ending().kind, monitor.ending().node) == ("bad_node", "n1")


LISTENER = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, stops := {signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM})
print(input(), flush=True)
for _ in stops:
    print(signal.sigwait(stops).name, flush=True)
sys.exit(3)
"""


def test_the_task_passes_each_stop_on_and_reports_its_supervisors_failure():
    command = step_command(Job(), 1, ["-c", LISTENER])
    env = {**os.environ, "SLURM_PROCID": "0", "SLURMD_NODENAME": "n1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command[command.index("/bin/sh") :], env=env, **pipes) as task:
        print("an order", file=task.stdin, flush=True)
        assert task.stdout.readline() == "an order\n"
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            task.send_signal(number)
            assert task.stdout.readline() == f"{number.name}\n"
        assert '"status": 3' in task.stdout.read()
    assert task.returncode == 0
