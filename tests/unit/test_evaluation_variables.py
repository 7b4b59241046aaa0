"""An evaluation gets the job's `env` as the ranks do."""

import json
import os

import pytest

from resumer.job.spec import AfterCheckpoint, Code, Job
from resumer.rundir.layout import RunDir
from resumer.supervisor import evaluation

ENV = {"FIRST": "$LATER/<name>", "LATER": "plain", "SCRATCH": "/scratch/$SLURM_JOB_ID", "PRICE": "$$5"}
EXPANDED = {"FIRST": "plain/r$x", "LATER": "plain", "SCRATCH": "/scratch/7", "PRICE": "$5"}


@pytest.mark.parametrize(
    ("facts", "expected"),
    [({}, EXPANDED), ({"format": 1, "placeholders": False}, ENV)],
    ids=["now", "format 1"],
)
def test_an_evaluation_has_the_variables_that_the_ranks_have(tmp_path, monkeypatch, facts, expected):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    script = tmp_path / "evaluate.py"
    script.write_text("import json, os; json.dump(dict(os.environ), open('seen.json', 'w'))")
    run = RunDir(tmp_path / "run")
    run.create("r$x", **facts)
    job = Job(workdir=tmp_path, env=ENV, code=Code(snapshot=False), after_checkpoint=AfterCheckpoint(script))
    evaluation._evaluate(job, run, 3)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert {name: seen[name] for name in ENV} == expected
    assert seen["PATH"] == os.environ["PATH"]
