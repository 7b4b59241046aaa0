"""`resumer diff`, and the log of fingerprints."""

import json
import re

import pytest

from tests.support import own_scripts, unedited

HOOKS = """
fault = __import__("json").loads(os.environ["FAULT"])
def due(stage):
    return [stage, 4 * epoch + number + 1, rank] == fault
inner = getattr(model, "module", model)
inner[0].register_forward_hook(lambda module, inputs, output: output * 1.001 if due("Module output") else None)
inner[2].weight.register_hook(lambda gradient: gradient * 1.01 if due("Gradient") else None)

for epoch in range(3):"""
FAULTS = """
        if due("Batch"):
            x[1, 2] += 0.01
        if due("Random state"):
            torch.rand(1)
        if due("Weight"):
            inner[0].weight.data[5, 3] += 0.01
        loss = (model"""
STAGES = ["Gradient", "Batch", "Random state", "Module output", "Weight"]
PLANTED = [(stage, 1 + (7 * number + 6) % 11, (number + 2) % 3) for number, stage in enumerate(STAGES * 4)]


def train(project, name, fault, ranks=3, **keys):
    own_scripts.prepare(project, holds=False)
    script = project.folder / "train.py"
    script.write_text(
        script.read_text()
        .replace("\nfor epoch in range(3):", HOOKS)
        .replace("\n        loss = (model", FAULTS)
    )
    env = {"FAULT": json.dumps(fault)}
    keys |= {"on_divergence": "ignore", "args": ["--out", name], "checkpoint": {"every": "4 steps"}}
    project.job(script="train.py", port=True, name=name, procs_per_node=ranks, env=env, **keys).submit()


@pytest.mark.parametrize("faults", [PLANTED[:1], PLANTED[1:]], ids=["one", "nineteen more"])
@pytest.mark.long(from_case=1)
def test_the_step_the_rank_and_the_stage_of_a_planted_fault_are_named(project, faults):
    train(project, "good", None)
    for number, (stage, step, rank) in enumerate(faults):
        train(project, f"bad{number}", [stage, step, rank])
        printed = project.resumer("diff", "good", f"bad{number}", status=1).stdout
        assert f"They part at step {step}, on rank {rank}. {stage}: " in printed
        assert "env.FAULT: null | [" in printed and "args: " in printed and "code: train.py" not in printed


@pytest.mark.long
def test_runs_with_no_log_are_compared_by_their_checkpoints(project):
    for name, fault in {"good": None, "same": None, "bad": ["Batch", 6, 0]}.items():
        train(project, name, fault, ranks=1)
    assert "the same up to step 12, by their fingerprints" in project.resumer("diff", "good", "same").stdout
    for log in project.folder.glob("runs/*/attempts/*/steps-*"):
        log.unlink()
    assert "the same up to step 12, by their checkpoints" in project.resumer("diff", "good", "same").stdout
    printed = project.resumer("diff", "good", "bad", status=1).stdout
    assert re.search("at step 8: the checkpoint.*They part at step 6, on rank 0. Batch", printed, re.DOTALL)


AGAIN = """
    model, optimizer = network()
    for i, x in enumerate(batches(40)):
        tick(i)
        train(model, optimizer, x + SHIFT * signals_sent() * (i == 4))
        if os.environ["PLAN"] != "{}":
            sys.modules["resumer.training.start"].current()._loop.checkpointer.saves.saver.wait()
            sys.modules["resumer.training.start"].current()._loop.reporter.writer.wait()
"""


@pytest.mark.parametrize("shift", [1, 0])
@pytest.mark.long(from_case=1)
def test_after_a_kill_each_step_that_is_made_again_is_compared(tmp_path, shift):
    at_once = "from resumer.training.checks import step_log; step_log.WRITE_SECONDS = 0"
    saves = (
        "from resumer.training.save.schedule import _Timer; _Timer.due_by_step = lambda self, step: step == 2"
    )
    text = AGAIN.replace("SHIFT", str(shift))
    outcome = unedited.run(tmp_path, text, {"8": "KILL"}, SABOTAGE=f"{at_once}; {saves}")
    assert outcome.status.exact is (not shift), outcome.log
    assert (
        "step 5 gave other weights" if shift else "were made again, with the same fingerprints"
    ) in outcome.log
