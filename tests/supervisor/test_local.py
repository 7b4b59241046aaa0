"""The whole product on this machine: the command, the lead, supervisors, torchrun and three ranks."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import toy
from tests.support.project import Project
from tests.support.unchanged import assert_unchanged_ran, write_unchanged


@pytest.mark.cold
@pytest.mark.long
def test_signals_to_any_part_of_the_job_cost_no_retry_and_change_nothing(project):
    project.job({"hold": [1, 3, 5, 7], "workers": 1, "late": [3], "late_seconds": 5}, nodes=3, retries=0)
    submit = project.start()
    os.kill(project.holding(1)[1], signal.SIGUSR1)
    project.holding(3)
    first, _, last = project.supervisors()
    last.send_signal(signal.SIGUSR2)
    time.sleep(2)  # The nodes hear of it 2 s apart, during one slow step.
    first.send_signal(signal.SIGUSR2)
    project.holding(5)
    for process in project.processes():
        process.send_signal(signal.SIGTERM)
    project.holding(7)
    assert "preempted" in project.resumer("preempt", "job").stdout
    assert submit.wait(200) == 0, project.story()
    assert project.reasons() == ["preempted"] * 4 + ["completed"]
    attempts = project.status()["attempts"]
    assert [a["start_step"] for a in attempts[1:]] == [a["end_step"] for a in attempts[:-1]]
    project.assert_identical()
    project.assert_nothing_left()
    logs = project.resumer("logs", "job", "--rank", "0", "--attempt", "2").stdout
    assert logs.count("saved step") == 1 and "attempt 1" not in logs


@pytest.mark.long
def test_a_signal_during_start_up_costs_no_retry(project):
    gate = project.folder / "gate"
    project.job({"hold_at_start": str(gate)}, retries=0)
    submit, mark = project.start(), project.folder / "gate-1"
    pid = int(project.wait_for(lambda: mark.exists() and mark.read_text(), "rank 1 to start"))
    os.kill(pid, signal.SIGUSR2)
    project.wait_for(lambda: len(project.run.attempt_numbers()) == 2, "the next attempt")
    (project.folder / "gate-over").touch()
    assert submit.wait(200) == 0, project.story()
    assert project.reasons() == ["preempted", "completed"]
    project.assert_identical()


def test_ctrl_c_pauses_and_the_code_as_submitted_goes_on(project):
    project.job({"hold": [5]}, env={"MY_TOKEN": "s3cr3t-v4lu3"})
    submit = project.start()
    project.holding(5)
    assert "already running" in project.submit().stdout
    os.killpg(submit.pid, signal.SIGINT)
    assert submit.wait(100) == 0
    assert (project.status()["state"], project.status()["step"]) == ("paused", 5)

    before = toy.contents(project.run.path)
    refusal = project.submit("--set", "procs_per_node=2", status=2).stderr
    assert "saved by 3 ranks (1 node x 3), but this job has 2 (1 node x 2)" in refusal
    assert "args changed from [] to ['-x']" in project.submit("--set", "args=-x", status=2).stderr
    assert toy.contents(project.run.path) == before

    for name in ("toy.py", "faults.py"):
        (project.folder / name).write_text("raise SystemExit('edited')")
    assert "faults.py, toy.py changed" in project.submit("--set", "time=5h").stdout
    project.assert_identical()
    assert "is complete" in project.submit().stdout
    assert not any(
        b"s3cr3t" in (data or b"")
        for path, data in toy.contents(project.run.path).items()
        if not path.is_symlink()
    )
    listed = json.loads(project.resumer("checkpoints", "job", "--check", "--json").stdout)
    assert [(each["step"], each["ok"]) for each in listed] == [(5, True), (12, True)]


@pytest.mark.long
def test_a_script_that_always_raises_stops_after_retries_with_its_traceback(project):
    project.job({"always_raise": 3, "ranks": [1]}, retries=1, env={"MY_TOKEN": "s3cr3t-v4lu3"})
    error = project.submit(status=1).stderr
    status = project.status()
    assert (status["state"], project.reasons()) == ("failed", ["crashed", "crashed"])
    assert status["error"].startswith("rank 1 on local-0 failed:\nTraceback")
    assert "ValueError: the planted fault <hidden>" in status["error"] and "the planted fault" in error
    assert "Connection" not in status["error"] and "runpy" not in status["error"]
    project.assert_nothing_left()
    project.resumer("cancel", "job")
    assert project.status()["state"] == "cancelled"
    assert "was cancelled" in project.resumer("resume", "job", status=2).stderr


@pytest.mark.parametrize(
    ("fault", "reason", "message"),
    [
        ("kill", "crashed", "rank 1 on local-1 was killed by SIGKILL"),
        ("freeze", "hung", "The others wait for rank 1 on local-1, which was frozen at"),
        ("sleep", "hung", "The others wait for rank 1 on local-1, which is at"),
        ("raise_and_block", "crashed", "rank 1 on local-1 failed"),
    ],
)
@pytest.mark.long(from_case=1)
def test_a_rank_that_dies_or_hangs_is_named_and_the_restart_is_identical(project, fault, reason, message):
    project.job({fault: [6], "ranks": [1]}, nodes=3, hang_timeout="8s", checkpoint={"every": "2 steps"})
    project.submit()
    first = project.status()["attempts"][0]
    assert (first["reason"], project.reasons()[1:]) == (reason, ["completed"])
    assert message in first["error"]
    if reason == "hung":
        assert "faults.py" in first["error"]
        assert (project.run.attempt(1).path / "stacks.txt").read_text().count("=== rank") == 3
    project.assert_identical()
    project.assert_nothing_left()


@pytest.mark.cold
@pytest.mark.long
def test_a_killed_agent_or_supervisor_leaves_no_process_and_the_run_goes_on(project):
    project.job({"hold": [3, 7], "workers": 1}, nodes=3, checkpoint={"every": "2 steps"})
    submit = project.start()
    psutil.Process(project.holding(3)[1]).parent().kill()
    project.wait_for(lambda: len(project.run.attempt_numbers()) == 2, "the next attempt")
    project.release(3)
    project.holding(7)
    project.supervisors()[0].kill()
    project.wait_for(lambda: len(project.run.attempt_numbers()) == 3, "the next attempt")
    project.release(7)
    assert submit.wait(200) == 0, project.story()
    errors = [attempt["error"] for attempt in project.status()["attempts"]]
    assert errors[0].startswith("torchrun on local-1 was killed by SIGKILL")
    assert errors[1].startswith("the supervisor on local-0 was killed by SIGKILL")
    project.assert_identical()
    project.assert_nothing_left()


@pytest.mark.long
def test_a_save_of_45_s_commits_though_every_process_got_term(project):
    project.job(
        {"hold": [4], "writing": {"kind": "slow", "seconds": 45, "steps": [4]}}, retries=0, hang_timeout="30s"
    )
    submit = project.start()
    project.holding(4)
    for process in project.processes():
        process.send_signal(signal.SIGTERM)
    project.resumer("pause", "job.yaml")
    assert submit.wait(100) == 0
    assert toy.steps_saved(project.run.path) == [4]
    project.resumer("resume", "job")
    project.assert_identical()


@pytest.mark.parametrize("during", ["step", "save", "rendezvous"])
@pytest.mark.long(from_case=1)
def test_cancel_leaves_no_process(project, during):
    cases = {
        "step": ({"sleep": [2]}, "runs/job/done-sleep-2-2"),
        "save": ({"save": [2], "writing": {"kind": "slow", "seconds": 4}, "pace": 0.3}, "runs/job/saving"),
        "rendezvous": ({"hold_at_start": str(project.folder / "gate")}, "gate-2"),
    }
    submit = project.job(cases[during][0]).start()
    project.wait_for((project.folder / cases[during][1]).exists, f"the {during}")
    assert "cancelled" in project.resumer("cancel", "job").stdout
    assert submit.wait(60) == 1
    assert project.reasons() == ["cancelled"]
    project.assert_nothing_left()


@pytest.mark.long
def test_two_runs_side_by_side_listen_on_loopback_and_ignore_stale_variables(project, tmp_path):
    other = Project(tmp_path / "other").job({"hold": [2]})
    project.job({"hold": [2], "seed": 1})
    project.env = {
        "MASTER_PORT": "29500",
        "RANK": "7",
        "WORLD_SIZE": "9",
        "SLURM_PROCID": "5",
        "PET_NNODES": "4",
    }
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        taken.bind(("127.0.0.1", 29500))
        taken.listen()
        submits = [each.start() for each in (project, other, other)]
        try:
            for pid in project.holding(2) + other.holding(2):
                listening = [
                    c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"
                ]
                assert set(listening) == {"127.0.0.1"}
            project.release(2)
            other.release(2)
            assert [submit.wait(200) for submit in submits] == [0, 0, 0]
            assert other.reasons() == ["completed"], "two submits at once start one run"
            project.assert_identical()
            other.assert_identical()
        finally:
            other.close()


@pytest.mark.long
def test_a_script_that_never_imports_resumer_is_signalled_requeued_and_reported(project):
    notify = [sys.executable, "-c", "import sys; open('events', 'a').write(sys.stdin.read()); sys.exit(3)"]
    submit = write_unchanged(project, procs_per_node=2, notify=notify).start()
    project.wait_for(lambda: len(list(project.folder.glob("ready-*"))) == 2, "both ranks")
    (project.folder / "helper.py").write_text("N = 2")
    project.resumer("preempt", "job")
    assert submit.wait(100) == 0, project.story()
    assert project.reasons() == ["preempted", "completed"]
    assert_unchanged_ran(project)
    events = [json.loads(line) for line in (project.folder / "events").read_text().splitlines()]
    assert [(event["event"], event["attempt"]) for event in events] == [("preempted", 1), ("completed", 2)]


@pytest.fixture
def small_cgroup():
    """A memory limit of 64 MiB inside this process's own, on cgroups v1 or v2."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    folder = Path(f"/sys/fs/cgroup/{root}{groups.get(root)}/resumer-test-{os.getpid()}")
    try:
        folder.mkdir()
        (folder / limit).write_text(str(64 * 1024**2))
    except OSError as error:
        pytest.skip(f"no memory cgroup can be made here: {error}")
    else:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


@pytest.mark.long
def test_an_out_of_memory_kill_is_named(small_cgroup, project):
    (project.folder / "greedy.py").write_text(
        "import os, sys, time\nif os.environ['RANK'] == '1':\n"
        "    with open(sys.argv[1], 'w') as file: file.write(str(os.getpid()))\n"
        "    b'x' * 2**30\ntime.sleep(600)\n"
    )
    project.job(script="greedy.py", args=[str(small_cgroup / "cgroup.procs")], retries=0)
    assert "rank 1 on local-0 ran out of memory" in project.submit(status=1).stderr


@pytest.mark.long
def test_a_second_ctrl_c_does_not_wait_for_the_script(project):
    (project.folder / "deaf.py").write_text(
        "import signal, time\nsignal.signal(signal.SIGUSR2, lambda *_: open('told', 'w'))\n"
        "open('ready', 'w')\ntime.sleep(600)\n"
    )
    submit = project.job(script="deaf.py", procs_per_node=1).start()
    for mark in ("ready", "told"):
        project.wait_for((project.folder / mark).exists, mark)
        os.killpg(submit.pid, signal.SIGINT)
    assert submit.wait(60) == 0
    assert project.reasons() == ["paused"]
    project.assert_nothing_left()


@pytest.mark.long
def test_a_module_can_be_fixed_extended_and_started_afresh(project):
    (project.folder / "package").mkdir()
    (module := project.folder / "package/train.py").write_text(
        "import resumer, sys\nrun = resumer.start(0)\nfor step in run.steps(int(sys.argv[1])):\n"
        "    run.save(wait=True)\n    assert step < 2\n"
    )
    project.job(script=None, module="package.train", args=[4], procs_per_node=1, retries=0)
    project.submit(status=1)
    module.write_text(module.read_text().replace("step < 2", "True"))
    project.submit("--refresh-code")
    project.submit("--set", "args=[6]", "--set", "allow_changes=args")
    assert [(a["start_step"], a["end_step"]) for a in project.status()["attempts"]] == [
        (0, 2),
        (2, 4),
        (4, 6),
    ]
    before = {path.name: data for path, data in toy.contents(project.run.path).items()}
    project.submit("--fresh")
    (old,) = project.folder.glob("runs/job.old-*")
    assert {path.name: data for path, data in toy.contents(old).items()}.keys() == before.keys()
    assert project.status("job")["step"] == 4


def test_failing_setup_lines_are_shown(project):
    error = project.job(setup=["echo no such module >&2", "false"], retries=0).submit(status=1).stderr
    assert "the setup lines" in error and "no such module" in error


@pytest.mark.long
def test_the_script_also_runs_under_bare_python_and_torchrun(project):
    project.job()
    project.env = {"CASE": json.dumps({"run_dir": "runs/job", "stop": [5]}), "OMP_NUM_THREADS": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    project.env["GLOO_SOCKET_IFNAME"] = "lo"
    project.call(*torchrun, "--nproc-per-node=3", "toy.py", status=1)
    assert project.status("runs/job")["state"] == "paused"
    project.call(*torchrun, "--nproc-per-node=3", "toy.py")
    project.assert_identical()
    project.env["CASE"] = "{}"
    project.call(sys.executable, "toy.py")
    assert (project.status("toy")["state"], project.status("toy")["world_size"]) == ("completed", 1)


WAITS_IN_ITS_OWN_LINE = """
import datetime, time, torch, torch.distributed as dist, resumer
dist.init_process_group("gloo")
run, impatient = resumer.start(), dist.new_group(timeout=datetime.timedelta(seconds=8))
for step in run.steps(3):
    if run.rank == 2 and step == 1: time.sleep(3600)
    dist.all_reduce(torch.ones(1), group=impatient, async_op=True).wait()
"""


@pytest.mark.long
def test_ranks_whose_collective_times_out_are_not_blamed(project):
    (project.folder / "waits.py").write_text(WAITS_IN_ITS_OWN_LINE)
    project.job(script="waits.py", nodes=3, retries=0).submit(status=1)
    (attempt,) = project.status()["attempts"]
    assert attempt["reason"] == "hung"
    assert "a collective timed out. The others wait for rank 2 on local-2, which is at" in attempt["error"]
