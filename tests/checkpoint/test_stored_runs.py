"""Runs that releases have stored. Every later release has to open them whole: never regenerate one."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

import resumer
from resumer.checkpoint.format import manifest
from resumer.checkpoint.format.manifest import Manifest
from resumer.snapshot.outside import Switches
from resumer.training.checks import platform
from resumer.training.legacy import unrecorded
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


def noted_changes(status, processor, knows_python=False, asked_for=None):
    """What differs from where the run was stored has to be said, and nothing else."""
    expected = {
        "Python changed from 3.11": knows_python and sys.version_info[:2] != (3, 11),
        "from 2.13.0+cpu": torch.__version__ != "2.13.0+cpu",
        f"from cpu ({processor})": (asked_for or torch.backends.cpu.get_cpu_capability()) != processor,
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


def stored_on_this_processor(stored, copy):
    """Copy a run of whole numbers, with this processor's marks in place of those of the one that made it."""
    shutil.copytree(stored, copy)
    alone = SimpleNamespace(device=torch.device("cpu"), maximum=list, size=3)
    alone.ask_first = lambda facts, answer: answer([facts] * 3)[0]
    for path in copy.rglob("manifest.json"):
        body = json.loads(path.read_text())
        del body["checksum"]
        body["started_with"]["device"] = f"cpu ({torch.backends.cpu.get_cpu_capability()})"
        body["platform"] |= platform.measure(alone, with_all_reduce=False)
        path.write_text(manifest.seal(body))
    return copy


def test_a_paused_run_of_format_3_goes_on_exactly(project, tmp_path):
    """Nothing but `seen` is tracked: it has objects from the set-up, and ones that the loop has made."""
    stored = stored_on_this_processor(ROOT / "tests/format-3", tmp_path / "stored")
    status = resume(project, stored, 8, tmp_path)
    assert (status["attempts"][1]["proof"], status["unrestored"]) == ("matched", [])
    changes = noted_changes(status, torch.backends.cpu.get_cpu_capability(), knows_python=True)
    assert status["exact"] is (None if changes else True)


@pytest.mark.parametrize(
    "kind", ["workers", "own-checkpoint", "functions", "lightning", "transformers", "fsdp2"]
)
@pytest.mark.long(from_case=3)
def test_a_paused_run_of_an_unedited_script_goes_on_exactly(project, kind):
    """The file `uninterrupted` has the results that the same release gave with no pause."""
    shutil.copytree(ROOT / f"tests/format-3-{kind}", project.folder, dirs_exist_ok=True)
    paused = project.status()
    assert paused["state"] == "paused" and 6 < paused["step"] < 12  # The second of three epochs.

    project.submit()
    status = project.status()
    resumed = status["attempts"][1]
    assert (status["state"], status["step"], resumed["start_step"]) == ("completed", 18, paused["step"])
    assert status["unrestored"] == []
    changes = noted_changes(status, "DEFAULT", knows_python=True, asked_for="DEFAULT")
    if torch.__version__ != "2.13.0+cpu":  # Other kernels may round otherwise.
        assert status["exact"] is not True
        return
    results = "".join((project.folder / f"result-{rank}").read_text() for rank in range(3))
    assert results == (project.folder / "uninterrupted").read_text()
    assert (resumed["proof"], status["exact"]) == ("matched", None if changes else True)


def test_the_precision_switches_of_an_earlier_release_are_still_compared():
    text = "matmul=none conv=tf32 fp16=True bf16=True benchmark=False"
    manifest = Manifest(3, "id", 1, 2, 0.0, [], platform={"precision switches": [(text, 2)]})
    then = unrecorded.platform(manifest)
    now = {f"switch {name}": [(str(value), 2)] for name, value in Switches().variables().items()}
    assert len(then.keys() & now.keys()) == 4 and platform.differences(then, now) == []
    (sentence,) = platform.differences(then, now | {"switch cuda.matmul.fp32_precision": [("tf32", 2)]})
    assert "changed from none to tf32" in sentence
