"""doctor, sweeps, profiles, notification and accounting, on the lab."""

import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.project import ROOT, Project, wait_for
from tests.support.slurm import ONE_NODE, finish, job_id, lab_do, preempt, queue

MEMBER = """\
import os, sys, time, resumer
run = resumer.start(0)
for step in run.steps(3):
    run.log(score=float(sys.argv[2]) * (step + 1))
    while step == 1 and sys.argv[2] == "2" and os.environ["HOLD"] and not run._loop.checkpointer.stop.raised:
        (run.dir / "holding").touch()
        time.sleep(0.05)
assert os.environ.get("BOXED") == "yes" and (sys.argv[2] != "3" or os.path.exists("mended"))
"""
NOTIFY = ["sh", "-c", "cat >> events"]


def sweep(project, hold):
    (project.folder / "member.py").write_text(MEMBER)
    grid = {"grid": {"--rate": [1, 2, 3]}, "parallel": 2}
    return project.job(
        script="member.py", nodes=1, retries=0, sweep=grid, env={"HOLD": hold}, notify=NOTIFY, profile="boxed"
    )


def profile(path, python=sys.executable):
    """A container command is any command that runs its arguments."""
    container = ["env", "BOXED=yes", f"PATH={Path(python).parent}:/usr/bin:/bin"]
    boxed = {"container": container, "network_interface": "eth0", "slurm": {"partition": "nograce"}}
    path.write_text(json.dumps({"profiles": {"boxed": boxed}}))
    return str(path)


def assert_only_the_unfinished_member_runs_again(project):
    assert [each["state"] for each in project.status()] == ["completed", "completed", "failed"]
    (project.folder / "mended").touch()
    assert project.submit("--wait").stdout.count("is complete") == 2
    table = [line.split() for line in project.resumer("status", "job").stdout.splitlines()]
    assert "score" in table[0] and [row[0] for row in table[1:]] == ["job/rate=1", "job/rate=2", "job/rate=3"]
    assert [each["values"]["score"] for each in project.status()] == [3, 6, 9]


@pytest.mark.long
def test_here_the_members_of_a_sweep_take_turns(project, own_home):
    profile(own_home / "site.yaml")
    sweep(project, "").submit(status=1)
    spans = [(each["attempts"][0]["started"], each["attempts"][0]["ended"]) for each in project.status()]
    assert spans[0][1] <= spans[1][0] and spans[1][1] <= spans[2][0]
    assert_only_the_unfinished_member_runs_again(project)


def public_python(folder):
    """This Python and its packages may lie under root's home. Returns a way to them that is open to all."""
    parts = {
        "python": sys.base_prefix,
        "site": site.getsitepackages()[0],
        "resumer": ROOT / "resumer",
        "templates": ROOT / "templates",
    }
    for name, source in parts.items():
        if source == "/usr":
            (folder / name).symlink_to(source)
        elif subprocess.run(["cp", "-alT", source, folder / name], capture_output=True).returncode:
            subprocess.run(["cp", "-aT", source, folder / name], check=True)
    return folder / f"python/bin/python3.{sys.version_info.minor}"


@pytest.fixture
def user(lab):
    """A project of someone who is not root."""
    with tempfile.TemporaryDirectory(prefix="resumer-user-") as name:
        (public := Path(name)).chmod(0o755)
        project = Project(public / "home", on_lab=True)
        shutil.chown(home := project.folder, "nobody")
        project.python = public_python(public)
        project.prefix += ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        project.env = {
            **{"HOME": str(home), "XDG_STATE_HOME": f"{home}/.state", "XDG_CONFIG_HOME": f"{home}/.config"},
            **{"USER": "nobody", "LOGNAME": "nobody", "PATH": "/usr/bin:/bin:/usr/sbin:/sbin"},
            **{"PYTHONPATH": f"{public}:{public}/site", "LD_LIBRARY_PATH": f"{public}/python/lib"},
            "RESUMER_SITE_CONFIG": profile(home / ".site.yaml", project.python),
        }
        yield project
        project.close()


@pytest.mark.long
def test_an_ordinary_user_sweeps_as_one_array_and_uses_every_tool(user):
    sweep(user, "yes").submit()
    ids = [each["job_id"] for each in user.status()]
    assert ids == [f"{ids[0].partition('_')[0]}_{index}" for index in range(3)]
    shown = user.call("scontrol", "show", "job", ids[2]).stdout
    assert "ArrayTaskThrottle=2" in shown and "Partition=nograce" in shown and "UserId=nobody" in shown
    wait_for((user.run.path / "rate=2/holding").exists, "the second member")
    user.resumer("preempt", "job/rate=2")
    user.resumer("status", "job", "--watch")
    assert [len(each["attempts"]) for each in user.status()] == [1, 2, 1]
    wait_for(lambda: not queue(user), "the array to end")
    events = [json.loads(line) for line in (user.folder / "events").read_text().splitlines()]
    assert sorted(event["event"] for event in events) == ["completed", "completed", "failed", "preempted"]
    assert_only_the_unfinished_member_runs_again(user)

    assert len(json.loads(user.resumer("report", "job", "--json", "--output", "page.html").stdout)) == 3
    assert user.resumer("metrics", ".").stdout.count('state="completed"} 1.0') == 3
    found = json.loads(user.resumer("doctor", "job/rate=2", "--probe", "--json").stdout)
    assert found["seconds_to_save"] == {"low": 35, "nograce": 15, "cancel": 35, "high": None}
    assert [each["ok"] for each in found["probe"]] == [True] * 5
    assert [each["name"] for each in found["run"]] == ["the time-limit warning", "preemption on nograce"]


def test_doctor_says_in_plain_words_what_to_change(lab):
    said = " ".join(lab.resumer("doctor").stdout.split())
    assert "low: A preempted job gets 35 s to save (20 s of grace time, then 15 s until KILL)" in said
    assert "set GraceTime=120" in said and "high: Jobs are not preempted" in said
    failed = lab.resumer("doctor", "--probe", "--set", "setup=false", status=1).stdout
    assert "setup lines" in " ".join(failed.split())


@pytest.mark.long
def test_status_takes_slurms_accounts_for_a_job_that_left_the_queue(lab):
    lab_do("accounting", "on")
    try:
        lab.job(setup=["sleep 600"]).submit()
        wait_for(lab.run.lead_log.exists, "the start")
        lab.call("scancel", job_id(lab))
        wait_for(
            lambda: "CANCELLED" in lab.call("sacct", "-Xnj", job_id(lab), "-o", "State").stdout,
            "the accounts",
        )
        # An old job is gone from the controller, and the run directory alone would suggest a failed setup.
        (lab.folder / "bin").mkdir()
        (lab.folder / "bin/squeue").symlink_to(shutil.which("true"))
        lab.env["PATH"] = f"{lab.folder}/bin:{os.environ['PATH']}"
        assert lab.status()["state"] == "cancelled"
        assert "accounting: It is on" in lab.resumer("doctor").stdout
    finally:
        lab.env = {}
        lab_do("accounting", "off")


@pytest.mark.long
def test_preemption_by_qos_goes_by_the_grace_time_of_the_qos(lab):
    lab_do("accounting", "on")
    try:
        for words in (
            "add qos spare GraceTime=30",
            "add qos harsh PreemptMode=cancel",
            "add qos urgent Preempt=spare,harsh",
        ):
            lab.call("sacctmgr", "--immediate", *words.split(), status=None)  # An earlier run may have.
        lab_do("preempt-by", "qos")
        said = " ".join(lab.resumer("doctor").stdout.split())
        assert "spare: A preempted job gets 45 s" in said and "high: A job's QOS decides" in said
        assert "harsh: A preempted job gets 15 s" in said and "Slurm cancels it" in said
        assert "urgent:" not in said

        lab.job({"hold": [2]}, **ONE_NODE, slurm={"partition": "high", "qos": "spare"}, retries=0).submit()
        lab.holding(2)
        assert lab.run.attempt(1).launch().settings.grace == 45
        preempt(lab, "--nodes=3", "--qos=urgent")
        finish(lab)
        assert lab.reasons() == ["preempted", "completed"]
        assert "fits in 45 s" in " ".join(lab.resumer("doctor", "job").stdout.split())
        lab.assert_identical()
    finally:
        lab.close()
        lab_do("preempt-by", "partition_prio")
        lab_do("accounting", "off")


def test_a_slow_notification_is_ended_and_a_missing_one_is_no_error(tmp_path, monkeypatch, capfd):
    from resumer.job.spec import Job
    from resumer.rundir.layout import RunDir
    from resumer.rundir.records import Attempt
    from resumer.supervisor import notify

    monkeypatch.setitem(notify.WAIT_SECONDS, "final", 0.2)
    for command in (("sleep", "600"), ("no-such-command",)):
        notify.notify(Job(notify=command), RunDir(tmp_path), Attempt(1, "s", 0, 0, 1, action="complete"))
    said = capfd.readouterr().err
    assert "was ended after" in said and "could not be started" in said


@pytest.mark.long
def test_a_slice_of_the_fault_campaign(project):
    said = project.call(
        sys.executable, ROOT / "scripts/chaos", "--seed", "1", "--faults", "6", "--epochs", "6"
    ).stdout
    assert "6 faults in 1 runs: none differed" in said
