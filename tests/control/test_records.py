"""What the records say of a run, and whose files a command may touch. Through the real command."""

import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support import toy
from tests.support.project import ROOT, Project

FIRST_RELEASE = "b1149aa"


def one_rank(project, text, **keys):
    (project.folder / "train.py").write_text(f"import os, resumer, signal, sys\n{text}")
    return project.job(script="train.py", procs_per_node=1, **keys)


def test_saving_the_same_step_again_is_no_progress(project):
    text = "run = resumer.start(0)\nlist(run.steps(2))\nrun.save()\nraise ValueError"
    assert "failed 2 times in a row" in one_rank(project, text, retries=1).submit(status=1).stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(main() or 3)", 3), ("raise SystemExit(main())", 0)]
)
def test_a_plain_scripts_exit_status_is_recorded(project, ending, status):
    one_rank(project, f"def main():\n    list(resumer.start(0).steps(2))\n{ending}")
    project.call(sys.executable, "train.py", status=status)
    found = project.status("runs/train")
    assert (found["state"], "status 3" in str(found["error"])) == (
        ("failed", True) if status else ("completed", False)
    )


@pytest.mark.long
def test_attempts_that_end_before_resumer_start_are_counted_and_the_setting_is_named(project):
    text = "import time\ntime.sleep(600)\nresumer.start(0)"
    error = one_rank(project, text, time="1s", preemption={"warning": "0.8s"}).submit(status=1).stderr
    assert (
        "interrupted 20 times in a row" in error and "time is 1s, and preemption.warning takes 0.8s" in error
    )
    assert set(project.reasons()) == {"time_limit"}
    assert "Raise time" in project.run.attempt(1).record().history.advice


@pytest.mark.long
def test_plain_python_keeps_the_retention_of_a_submitted_run(project):
    text = (
        "run = resumer.start(0, run_dir='runs/job')\nfor step in run.steps(int(os.environ.get('STEPS', 12))):\n"
        "    run.log(loss=abs(step - 2))\n    run.save(wait=True)"
    )
    keys = {"checkpoint": {"keep": 1, "keep_every": 4, "keep_best": "min loss"}, "env": {"STEPS": "5"}}
    one_rank(project, text, **keys).submit()
    project.call(sys.executable, "train.py")
    assert toy.steps_saved(project.run.path) == [3, 4, 8, 10, 11, 12]


@pytest.mark.long
def test_a_copy_of_a_run_is_not_tied_to_the_original(project, tmp_path):
    text = (
        "import time\nrun = resumer.start(0)\nfor step in run.steps(2):\n    open(f'made-{step}', 'w')\n"
        "    while os.path.exists('hold') and not run._loop.checkpointer.stop.raised: time.sleep(0.02)"
    )
    (project.folder / "hold").touch()
    submit = one_rank(project, text).start()
    project.wait_for((project.folder / "made-0").exists, "the first step")
    shutil.copytree(project.run.path, tmp_path / "alone", symlinks=True)
    assert project.status(tmp_path / "alone")["state"] == "paused"
    assert "is a copy of" in project.resumer("resume", tmp_path / "alone", status=2).stderr
    project.resumer("cancel", tmp_path / "alone")
    assert project.status()["state"] == "running"

    project.resumer("pause", "job.yaml")
    submit.wait(60)
    copy = Project(shutil.copytree(project.folder, tmp_path / "copy", symlinks=True))
    (copy.folder / "hold").unlink()
    before = toy.contents(project.folder)
    copy.resumer("resume", "runs/job")
    assert (copy.folder / "made-1").exists() and toy.contents(project.folder) == before
    assert (copy.run.code / "hold").readlink() == copy.folder / "hold"


def test_cancelling_a_copy_leaves_the_originals_slurm_job(lab, tmp_path):
    lab.job(slurm={"hold": True}).submit()
    shutil.copytree(lab.run.path, tmp_path / "copy", symlinks=True)
    lab.resumer("cancel", tmp_path / "copy")
    assert (lab.status()["state"], lab.status(tmp_path / "copy")["state"]) == ("pending", "cancelled")


@pytest.mark.long
def test_a_sweep_is_not_nested_in_a_run(project):
    (project.folder / "plain.py").write_text("")
    project.job(script="plain.py", procs_per_node=1).submit()
    project.job(script="plain.py", procs_per_node=1, sweep={"grid": {"--n": [1]}})
    assert "is a single run" in project.submit(status=2).stderr
    project.submit("--fresh")
    assert [path.name for path in project.run.path.iterdir()] == ["n=1"]
    assert len(list(project.folder.glob("runs/job.old-*/run.json"))) == 1


def test_secrets_in_commands_reach_the_script_and_no_record(project):
    secrets = ["pg-word", "pat-value", "given-inline", "in-the-box"]
    text = (
        "list(resumer.start(0).steps(1))\nopen('seen', 'w').write(repr([*sys.argv, os.environ['HF_TOKEN']]))"
    )
    container = ["env", "HF_TOKEN=in-the-box", f"PATH={os.path.dirname(sys.executable)}"]
    args = ["--db=pg-word", "pat-value", "--api-key", "given-inline", "--sort-key", "length"]
    one_rank(project, text, args=args, container=container, env={"GITHUB_PAT": "pat-value"})
    project.env = {"PGPASSWORD": "pg-word"}
    project.submit()
    assert all(secret in (project.folder / "seen").read_text() for secret in secrets)
    recorded = b"".join(
        data or b"" for path, data in toy.contents(project.run.path).items() if not path.is_symlink()
    )
    assert b"length" in recorded and not [secret for secret in secrets if secret.encode() in recorded]


def test_a_full_disk_is_named_and_blamed_on_no_node(project):
    (runs := project.folder / "runs").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "none", runs], capture_output=True
    ).returncode:
        pytest.skip("no small file system can be mounted here")
    try:
        text = "file = open(resumer.start(0).dir / 'big', 'wb', 0)\nwhile True: file.write(bytes(4096))"
        one_rank(project, text).submit(status=1)
        assert "No space left on device" in project.status()["error"]
        assert (project.run.attempt(1).record().reason, project.run.attempt(1).record().failed_node) == (
            "crashed",
            None,
        )
    finally:
        subprocess.run(["umount", "--lazy", runs], check=True)


def test_a_run_that_the_first_release_paused_goes_on_to_that_releases_bits(project, tmp_path):
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", "-o", tmp_path / "old.tar", FIRST_RELEASE], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(tmp_path / "old.tar") as source:
        source.extractall(tmp_path / "source", filter="data")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "old"]
    subprocess.run([*pip, tmp_path / "source"], check=True)
    case = {"workers": 1, "data": "shuffle", "batchnorm": True, "schedule": "step", "epoch_code": True}
    (project.folder / "faults.py").write_text(PAUSES_AT_STEP_6)
    keys = f"script: toy.py\nprocs_per_node: 3\nenv: {{CASE: '{json.dumps(case)}'}}\n"
    (project.folder / "job.yaml").write_text(keys)
    shutil.copy(tmp_path / "source/tests/scripts/toy.py", project.folder)

    project.env = {"PYTHONPATH": f"{tmp_path}/old:{os.environ['PYTHONPATH']}"}
    project.submit("--set", "name=calm")
    project.submit()
    assert (project.status()["state"], project.status()["step"]) == ("paused", 6)
    assert '"format": 1' in (project.run.checkpoints / "step-000000006/manifest.json").read_text()
    project.env = {}
    project.resumer("resume", "job.yaml")
    assert '"format": 4' in (project.run.checkpoints / "step-000000012/manifest.json").read_text()
    assert toy.outcome(project.run.path) == toy.outcome(project.folder / "runs/calm")
    assert project.status()["inexact_because"] == project.status()["changes"] == []


PAUSES_AT_STEP_6 = """\
import json, signal
class Faults:
    def __init__(self, case): pass
    def started(self, run): pass
    def before(self, run): pass
    def after(self, run):
        if run.step == 5 and run.dir.name == "job":
            if run.rank == 0:
                series = json.loads((run.dir / "submission.json").read_text())["series"]
                (run.dir / "asking").write_text(json.dumps({"series": series, "action": "pause"}))
                (run.dir / "asking").rename(run.dir / "request.json")
            signal.raise_signal(signal.SIGUSR2)
"""
