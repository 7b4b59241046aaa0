"""A run that the first release stored. Every later one has to open it whole: never regenerate it."""

import json
import shutil

import torch

import resumer
from tests.support import ranks
from tests.support.project import ROOT

STORED = ROOT / "tests/format-1"


def test_a_paused_run_of_format_1_goes_on_exactly(project, tmp_path):
    shutil.copytree(STORED, project.folder, dirs_exist_ok=True)
    status = project.status()
    assert (status["state"], status["step"], status["world_size"]) == ("paused", 6, 3)
    assert json.loads(project.resumer("checkpoints", "job.yaml", "--check", "--json").stdout)[0]["ok"]
    assert "saved step 6" in project.resumer("logs", "job.yaml").stdout
    assert json.loads(project.resumer("report", "job.yaml", "--json").stdout)[0]["step"] == 6

    project.submit()
    status = project.status()
    assert status["attempts"][1]["start_step"] == 6
    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # as where it was stored
        assert (status["exact"], status["changes"]) == (True, [])
    else:
        (change,) = status["changes"]
        assert status["exact"] is None and "changed from cpu (AVX512)" in change
    ranks.until_done(shutil.copy(STORED / "train.py", tmp_path), case={})
    assert project.run.metrics.read_text() == (tmp_path / "runs/train/metrics.jsonl").read_text()
    for rank in range(3):
        ours, uninterrupted = (
            resumer.load(path, rank=rank) for path in (project.run.path, tmp_path / "runs/train")
        )
        assert ours["seen"] == uninterrupted["seen"]
        assert torch.equal(ours["model"]["weight"], uninterrupted["model"]["weight"])
