"""Runs that releases have stored. Every later release has to open them whole: never regenerate one."""

import json
import shutil
import sys

import torch

import resumer
from tests.support import ranks
from tests.support.project import ROOT


def resume(project, stored, step, scratch):
    """The run has to end as an uninterrupted one. Returns its status."""
    shutil.copytree(stored, project.folder, dirs_exist_ok=True)
    status = project.status()
    assert (status["state"], status["step"], status["world_size"]) == ("paused", step, 3)
    checkpoints = json.loads(project.resumer("checkpoints", "job.yaml", "--check", "--json").stdout)
    assert {each["ok"] for each in checkpoints} == {True}
    assert f"saved step {step}" in project.resumer("logs", "job.yaml").stdout
    assert json.loads(project.resumer("report", "job.yaml", "--json").stdout)[0]["step"] == step

    project.submit()
    shutil.copy(stored / "train.py", scratch)
    ranks.until_done(scratch / "train.py", case={})
    assert project.run.metrics.read_text() == (scratch / "runs/train/metrics.jsonl").read_text()
    for rank in range(3):
        ours, uninterrupted = (
            resumer.load(path, rank=rank) for path in (project.run.path, scratch / "runs/train")
        )
        assert ours["seen"] == uninterrupted["seen"]
        assert torch.equal(ours["model"]["weight"], uninterrupted["model"]["weight"])
    status = project.status()
    assert status["attempts"][1]["start_step"] == step
    return status


def noted_changes(status, processor, knows_python=False):
    """What differs from where the run was stored has to be said, and nothing else."""
    expected = {
        "Python changed from 3.11": knows_python and sys.version_info[:2] != (3, 11),
        "from 2.13.0+cpu": torch.__version__ != "2.13.0+cpu",
        f"from cpu ({processor})": torch.backends.cpu.get_cpu_capability() != processor,
    }
    assert len(status["changes"]) == sum(expected.values())
    assert {text: text in str(status["changes"]) for text in expected} == expected
    return status["changes"]


def test_a_paused_run_of_format_1_goes_on_exactly(project, tmp_path):
    status = resume(project, ROOT / "tests/format-1", 6, tmp_path)
    noted_changes(status, "AVX512")
    assert (
        status["exact"] is None
        and "holds only the objects that the script tracked" in status["unrestored"][0]
    )


def test_a_paused_run_of_format_2_goes_on_exactly(project, tmp_path):
    """It has two loops, a stream, a tracked variable, the ordered reduction, an audit and a proof."""
    status = resume(project, ROOT / "tests/format-2", 8, tmp_path)
    noted_changes(status, "AVX2")
    assert (
        status["exact"] is not True
        and "holds only the objects that the script tracked" in status["unrestored"][0]
    )
    assert all("a fixed matrix product" in reason for reason in status["inexact_because"])


def test_a_paused_run_of_format_3_goes_on_exactly(project, tmp_path):
    """Nothing but `seen` is tracked: it has objects from the set-up, and ones that the loop has made."""
    status = resume(project, ROOT / "tests/format-3", 8, tmp_path)
    assert (status["attempts"][1]["proof"], status["unrestored"]) == ("matched", [])
    assert noted_changes(status, "AVX512", knows_python=True) or status["exact"] is not None
    assert all("a fixed" in reason for reason in status["inexact_because"])
