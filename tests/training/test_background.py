"""Saves that go on beside training."""

import os

import pytest
import torch

import resumer
from tests.support import snippets, toy

TRAINING = """
    import threading
    from resumer.checkpoint.staging import Staging
    run = resumer.start(0, every="2 steps", keep=20)
    frozen, net = nn.Linear(900, 900).requires_grad_(False), nn.Linear(900, 900)
    model = DDP(nn.Sequential(frozen, net))
    average = torch.optim.swa_utils.AveragedModel(net).requires_grad_(False)
    optimizer = torch.optim.Adam(net.parameters())
    run.track(model=model, optimizer=optimizer, average=average)
    # The copy starts only once the next turn is under way, which is the worst case.
    turn_begun, finish = threading.Semaphore(0), Staging.finish
    Staging.finish = lambda *arguments: (turn_begun.acquire(), finish(*arguments))
    for step in run.steps(7):
        if run.rank == 0: torch.save(net.weight.data, f"{HERE}/truth-{step}.pt")
        if "CLAMP" in os.environ: net.weight.data.mul_(0.9)
        if run._loop.checkpointer.saves.saver.busy: turn_begun.release()
        model(torch.randn(2, 900)).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(net)
        if run._loop.checkpointer.saves.saver.busy: run._loop.checkpointer.saves.saver._done.wait()
"""


def assert_each_holds_its_own_step(folder):
    steps = toy.steps_saved(folder / "runs/script")[:-1]
    for step in steps:
        saved = resumer.load(folder / "runs/script", step=step)["model"]["1.weight"]
        assert torch.equal(saved, torch.load(folder / f"truth-{step}.pt"))
    return steps


def test_the_optimizers_step_waits_for_the_copy(tmp_path):
    snippets.run(tmp_path, TRAINING, 3)
    assert assert_each_holds_its_own_step(tmp_path) == [2, 4, 6]


def test_weights_changed_outside_the_optimizer_never_spoil_a_checkpoint(tmp_path):
    result = snippets.run(tmp_path, TRAINING, 3, env={"CLAMP": "1"})
    assert "step 2 was not saved: model/1.weight was changed" in result.log
    assert assert_each_holds_its_own_step(tmp_path) == [4, 6]


DIVERGING = """
    from resumer.training.base import replicas
    if "OFF" in os.environ: replicas.separate = lambda state, *_: (state, type(state)())
    run = resumer.start(0, every="2 steps", keep=20)
    model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(7):
        optimizer.step()
        run._loop.checkpointer.saves.saver.busy and run._loop.checkpointer.saves.saver._done.wait()
        if step == 2 and run.rank == 2: model[0].weight.data[0, 0] = 7  # in the share of rank 0
"""


@pytest.mark.parametrize("env", [{}, {"OFF": "1"}], ids=["compared", "not compared"])
def test_weights_that_begin_to_differ_by_rank_are_never_taken_for_rank_0s(tmp_path, env):
    snippets.run(tmp_path, DIVERGING, 3, env=env)
    folder = tmp_path / "runs/script"
    later = [step for step in toy.steps_saved(folder) if 2 < step < 7]
    kept = [resumer.load(folder, step=step, rank=2)["model"]["0.weight"][0, 0] == 7 for step in later]
    assert kept and all(kept) == (not env)
    assert 4 in later


def test_state_is_stored_once_and_frozen_weights_are_not_written_again(tmp_path):
    snippets.run(tmp_path, TRAINING, 3)
    first, last = (tmp_path / f"runs/script/checkpoints/step-{step:09}" for step in (2, 7))
    state = 5 * (900 * 900 + 900) * 4  # frozen, trained, two moments and the average
    assert state < sum(path.stat().st_size for path in last.iterdir()) < 1.01 * state
    frozen = list(last.glob("frozen-*"))
    assert 0.19 * state < sum(path.stat().st_size for path in frozen) < 0.21 * state
    assert all(os.path.samefile(path, first / path.name) for path in frozen)


def test_a_stop_during_a_background_save_is_safe(tmp_path):
    slow = {"kind": "slow", "seconds": 1, "steps": [4]}
    toy.assert_exact(tmp_path, start={"every": "4 steps", "keep": 9}, writing=slow, stop=[5], width=200)
    assert toy.steps_saved(tmp_path) == [4, 5, 8, 12]
