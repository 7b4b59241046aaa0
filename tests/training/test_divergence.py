"""A run that diverges goes back and replays. On three real ranks, started again as a supervisor would."""

import json

import pytest

from resumer.reports.status import as_json
from resumer.rundir import rollbacks
from resumer.rundir.rollbacks import Fault, Result, Rollback, Rollbacks
from tests.support import idioms, ranks

TEXT = """
    from resumer.training.divergence import watch
    watch.can_restart = lambda: True
    run, model, optimizer, loader = start(every="4 steps", {options})
    model.module.mask = nn.Parameter(torch.tensor([0, -float("inf")]), requires_grad=False)
    def once(step, rank):
        is_due = (run.step + 1, run.rank) == (step, rank) and not os.path.exists("happened")
        return is_due and not io.FileIO("happened", "w").close()
    for epoch in run.epochs(4):
        for x, y in run.batches(loader):
            run.log(loss=train(run, model, optimizer, x, y{poison}))
            {fault}
    result(model)
"""


def attempts(folder, count=3, most=4, options="", poison="", fault="", **env):
    """Until one ends well, or for good."""
    script = idioms.write(folder, TEXT.format(options=options, poison=poison, fault=fault))
    for _ in range(most):
        result = ranks.launch(script, count, env=env)
        status = as_json(idioms.status(folder))
        if not any(result.codes) or status["rollbacks"][-1]["result"] == "stopped":
            break
    return status, [(each["fault"], each["rank"], each["result"]) for each in status["rollbacks"]]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    status, found = attempts(folder := tmp_path_factory.mktemp("clean"))
    assert (status["state"], found) == ("completed", [])
    return (folder / "result-0").read_text()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("if once(6, 1): model.module[0].weight.data[0, 0] = float('nan')", ("not_finite", None, "passed")),
        (
            "if once(6, 2): model.module[0].weight.data.view(torch.int32)[0, 0] ^= 1 << 12",
            ("replicas", 2, "passed"),
        ),
    ],
    ids=["NaN", "flipped bit"],
)
def test_a_passing_fault_ends_on_the_clean_runs_bits(tmp_path, clean, fault, expected):
    status, found = attempts(tmp_path, fault=fault)
    assert (status["state"], status["exact"], found) == ("completed", True, [expected])
    assert (tmp_path / "result-0").read_text() == clean


POISON = " * (float('nan') if run.step == 5 else 1)"


def test_one_that_comes_again_stops_the_run_and_no_checkpoint_holds_it(tmp_path):
    status, found = attempts(tmp_path, count=1, poison=POISON)
    assert (status["state"], [each[2] for each in found]) == ("failed", ["repeated", "stopped"])
    assert "model.0.weight was not finite at step 6" in status["error"] and "--step 4" in status["error"]
    assert (status["checkpoint_step"], status["exact"]) == (4, None)


def test_skip_passes_over_the_batch_in_every_later_attempt(tmp_path):
    status, found = attempts(tmp_path, options="on_divergence='skip'", poison=POISON)
    assert (status["state"], status["skipped_steps"], found[-1][2]) == ("completed", [6], "skipped")
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if row["loss"] is None] == [6]


def test_ignore_turns_it_off(tmp_path):
    status, found = attempts(tmp_path, count=1, options="on_divergence='ignore'", poison=POISON)
    assert (status["state"], found) == ("completed", [])


def test_replicas_that_the_script_keeps_apart_cost_one_replay(tmp_path):
    status, found = attempts(tmp_path, fault="model.module[0].bias.data += run.rank / 99")
    assert (status["state"], found) == ("completed", [("replicas", None, "repeated")])


CLASSES = """
    run = resumer.start(0, run_dir="run", every="4 steps")
    model = nn.Linear(4, 3)
    optimizer = torch.optim.{optimizer}
    for step in run.steps(16):
        {before}
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(2, 4)), torch.tensor([0, 1])).backward()
        {after}
        optimizer.step()
        disturb(run)
    result(model)
"""
PLAIN, MOMENTUM = "SGD(model.parameters(), 0.1)", "SGD(model.parameters(), 0.1, 0.9)"
MASK = "if step == 5: model.bias.data[2] = -float('inf')"
OVERFLOW = "if step == 9: model.bias.grad[2], optimizer.param_groups[0]['lr'] = 1e38, 10"


@pytest.mark.parametrize("optimizer", [PLAIN, "AdamW(model.parameters())"])
@pytest.mark.long(from_case=1)
def test_a_bias_that_the_script_sets_to_minus_infinity_is_no_divergence(tmp_path, optimizer):
    text = CLASSES.format(optimizer=optimizer, before=MASK, after="")
    idioms.assert_exact(tmp_path, text, count=1, stops=[9])


@pytest.mark.parametrize(
    ("optimizer", "before", "after"),
    [
        (PLAIN, "", "if step == 9: model.bias.grad[2] = float('inf')"),
        (MOMENTUM, "", "if step == 9: model.bias.grad[2] = float('inf')"),
        (PLAIN, "", OVERFLOW),
        (MOMENTUM, "", OVERFLOW),
        (MOMENTUM, MASK, "if step == 11: model.bias.grad[1] = float('inf')"),
        (PLAIN, MASK, "if step == 11: model.bias.data[1] = float('nan')"),
    ],
)
def test_an_infinity_that_a_step_makes_is_divergence_and_so_is_nan_beside_a_mask(
    tmp_path, optimizer, before, after
):
    ranks.launch(idioms.write(tmp_path, CLASSES.format(optimizer=optimizer, before=before, after=after)), 1)
    status = as_json(idioms.status(tmp_path))
    assert (status["state"], status["checkpoint_step"]) == ("failed", 8)
    assert "model.bias was not finite" in status["error"]


@pytest.mark.long
def test_fsdp2_trains_on_after_a_save_that_follows_an_evaluation(tmp_path):
    text = """
        from torch.distributed.fsdp import fully_shard
        def shard(model):
            fully_shard(model[0])
            return fully_shard(model)
        run, model, optimizer, _ = start(shard, every="6 steps")
        for step in run.steps(18):
            train(run, model, optimizer, torch.randn(4, 4), 1)
            if step in (5, 11):
                with torch.no_grad(): model(torch.randn(4, 4))
        result(model)
    """
    idioms.assert_exact(tmp_path, text, stops=[12])


SPIKE = """
import os, torch, resumer
run = resumer.start(0)
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], 1)
for step in run.steps(40):
    optimizer.zero_grad()
    (weight * (-100 if step == 20 else 0)).sum().backward()
    optimizer.step()
    run.log(loss=1 + weight.item() + 100 * (step == 14))
assert weight.item() == 0
"""


@pytest.mark.long
def test_a_spike_that_does_not_recover_is_skipped_at_the_cost_of_no_retry(project):
    (project.folder / "spike.py").write_text(SPIKE)
    keys = {
        "on_divergence": "skip",
        "divergence": {"watch": "loss", "patience": 5},
        "checkpoint": {"every": "6 steps"},
    }
    project.job(script="spike.py", procs_per_node=1, retries=0, **keys).submit()
    status = project.status()
    assert [each["reason"] for each in status["attempts"]] == ["diverged", "diverged", "completed"]
    assert [(each["step"], each["back_to"]) for each in status["rollbacks"]] == [(21, 18)] * 2
    assert "rollback: loss spiked at step 21" in project.resumer("status", "job.yaml").stdout


def test_faults_that_never_come_at_the_same_step_are_bounded():
    record = Rollbacks()
    for step in range(900, 0, -100):
        record = rollbacks.after(record, Rollback(Fault.NOT_FINITE, step, True, step, "w", 0, 1), range(0), 0)
        if record.rollbacks[-1].result == Result.STOPPED:
            break
    assert len(record.rollbacks) == rollbacks.MOST_REPLAYS + 1
