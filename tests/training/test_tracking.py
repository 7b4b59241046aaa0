"""What can be tracked, and what the `run` object does."""

import json

import pytest
import torch

import resumer
from resumer.training.records.metrics import Metrics
from tests.support import ranks, snippets, toy


def test_each_rank_gets_its_own_value_back_even_from_plain_track(tmp_path):
    snippets.twice(tmp_path, """
        run = resumer.start(0)
        counts, weights = {"n": 0, "same": 0}, torch.zeros(5000)
        run.track(counts=counts, weights=weights)
        for step in run.steps(4):
            counts["n"] += run.rank
            counts["same"] += 1
            weights += run.rank == 2
            if step == 1: stop()
        assert counts == {"n": 4 * run.rank, "same": 4} and weights.eq(4 * (run.rank == 2)).all()
    """, 3)  # fmt: skip


def test_values_come_back_with_their_types_and_in_place(tmp_path):
    snippets.twice(tmp_path, """
        from pathlib import Path
        run = resumer.start(0)
        array, generator, inner = np.zeros(3, "float16"), np.random.default_rng(1), {}
        state = {"array": array, "generator": generator, "inner": inner}
        run.track(state=state)
        for step in run.steps(2):
            if step == 0:
                array += 2
                generator.random()
                inner.update({1: (2, Path("a/b")), "nan": float("nan")})
                stop()
        assert state["array"] is array and array.tolist() == [2, 2, 2] and state["inner"] is inner
        assert state["generator"] is generator and generator.random() == np.random.default_rng(1).random(2)[1]
        assert inner[1] == (2, Path("a/b")) and inner["nan"] != inner["nan"]
    """)  # fmt: skip


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run.track(state={'a': [torch.ones(2, device='meta')]})", "state/a/0 is a tensor that is quantized"),
        ("run.track(step=3)", "step is a plain int, which cannot be restored in place"),
        ("[run.track(late={}) for _ in run.steps(1)]", "late is tracked inside the inner loop"),
        ("run.log(x=torch.ones(2))", "run.log got a Tensor of shape [2] for x"),
        ("list(run.batches(5))", "needs a loader"),
        ("list(zip(run.steps(2), run.steps(2)))", "inside it has not ended"),
        ("run.steps(1e3)", "needs a range or a whole number"),
        ("resumer.start()", "called twice"),
    ],
)
def test_misuse_is_refused_at_once_and_by_name(tmp_path, line, message):
    result = snippets.run(tmp_path, f"run = resumer.start(0)\n{line}", expect=1)
    assert message in result.log
    assert "Traceback" not in result.log


def test_any_object_can_be_tracked_and_is_loaded_as_plain_values(tmp_path):
    snippets.twice(tmp_path, """
        class Config:
            def __init__(self): self.pid, self.sizes, self.me = os.getpid(), [], self
        run = resumer.start(0)
        config, ring = Config(), []
        ring.append(ring)
        sizes = config.sizes
        run.track(config=config, state={"inside": [config]}, ring=ring)
        for step in run.steps(2):
            sizes.append(step)
            stop()
        assert config.pid != os.getpid() and config.sizes is sizes and sizes == [0, 1] and ring[0] is ring
    """)  # fmt: skip
    saved = resumer.load(tmp_path / "runs/script")
    assert saved["config"]["sizes"] == [0, 1] and saved["state"]["inside"][0] is saved["config"]


WRAPPED = """
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    run = resumer.start(0)
    net = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    first = net[1][0].weight
    def compiled(module): return torch.compile(module, backend="eager")
    def inside(wrap):
        net[1] = wrap(net[1])
        return net
    run.track(model=eval(os.environ["WRAP"]))
    for step in run.steps(5):
        assert step == 0 or first.eq(step).all()
        first.data.fill_(step + 1)
        stop()
"""


@pytest.mark.long
def test_a_checkpoint_loads_into_any_nesting_of_wrappers(tmp_path):
    nestings = ["compiled(DDP(inside(checkpoint_wrapper)))", "net", "DDP(compiled(net))", "inside(compiled)"]
    for nesting in nestings:
        snippets.run(tmp_path, WRAPPED, expect=ranks.STOPPED, env={"WRAP": nesting})
    snippets.run(tmp_path, WRAPPED, env={"WRAP": "checkpoint_wrapper(inside(DDP))"})
    assert list(resumer.load(tmp_path / "runs/script")["model"])[:3] == ["0.weight", "0.bias", "1.0.weight"]


def test_a_foreign_wrapper_is_named_as_the_likely_cause(tmp_path):
    snippets.run(tmp_path, WRAPPED, expect=ranks.STOPPED, env={"WRAP": "net"})
    result = snippets.run(tmp_path, WRAPPED, expect=1, env={"WRAP": "nn.ModuleDict({'body': net})"})
    assert "Unexpected in it: 0.weight" in result.log
    assert "the script's keys have the prefix 'body.'" in result.log


def test_fp32_moments_of_a_bf16_model_are_not_rounded(tmp_path):
    snippets.twice(tmp_path, """
        run = resumer.start(0)
        model = nn.Linear(2, 2).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(2):
            optimizer.state[model.weight].setdefault("master", torch.full((2, 2), 1.0001 + step))
            stop()
        assert optimizer.state[model.weight]["master"].equal(torch.full((2, 2), 1.0001))
    """)  # fmt: skip


LOOPS = """
    run = resumer.start(int(os.environ["SEED"]) if "SEED" in os.environ else None)
    log = []
    run.track(log=log)
    def turn(*where):
        log.append([*where, run.step, torch.rand(()).item()])
        if "STOP" in os.environ: stop()
    for step in run.steps(2):
        turn("warm-up", step)
    for epoch in run.epochs(2):
        for item in run.batches("ab"):
            turn(epoch, item, run.batch)
        for step in run.steps(1):
            turn(epoch, step)
    for _ in range(2):
        for item in run.batches("cd"):
            turn(item)
    for epoch in run.epochs(2):
        turn("plain", epoch)
    print("LOG", json.dumps(log))
"""


@pytest.mark.long
def test_several_loops_in_one_script_each_resume_where_they_were(tmp_path):
    (tmp_path / "calm").mkdir()
    expected = snippets.run(tmp_path / "calm", LOOPS, env={"SEED": "1"}).log.partition("LOG")[2]
    results = ranks.until_done(snippets.write(tmp_path, LOOPS), 1, case={}, env={"SEED": "1", "STOP": "1"})
    assert len(results) >= 12
    assert results[-1].log.partition("LOG")[2] == expected
    assert len(json.loads(expected)) == 14


def test_with_no_seed_one_is_drawn_once_and_shared_during_set_up(tmp_path):
    text = """
        run = resumer.start()
        print("SETUP", torch.rand(()).item(), random.random(), np.random.rand())
        for step in run.steps(2):
            print("LOOP", torch.rand(()).item())
            stop()
    """
    lines = [line for result in snippets.twice(tmp_path, text, 3) for line in result.log.splitlines()]
    assert len({line for line in lines if line.startswith("SETUP")}) == 1
    assert len({line for line in lines if line.startswith("LOOP")}) == 6


def test_finally_runs_on_a_stop_and_the_run_describes_itself_from_start_on(tmp_path):
    first, second = snippets.twice(tmp_path, """
        run = resumer.start(0)
        print("AT", run.step, run.resumed, run.rank, run.world_size, run.device, run.dir.name)
        try:
            for step in run.steps(5):
                if step == 2: stop()
        finally:
            print("FINALLY")
    """)  # fmt: skip
    assert "AT 0 False 0 1 cpu script" in first.log and "FINALLY" in first.log
    assert "AT 3 True" in second.log


def test_save_after_a_break_ends_the_loop_for_good(tmp_path):
    text = """
        run = resumer.start(0)
        state = {"turns": 0}
        run.track(state=state)
        for step in run.steps(100):
            if step == 3: break
            state["turns"] += 1
        run.save()
        assert state["turns"] == 3
    """
    for _ in range(2):
        snippets.run(tmp_path, text, 3)
    assert toy.steps_saved(tmp_path / "runs/script") == [3]


def test_save_after_the_loop_on_rank_0_alone_names_the_absent_ranks(tmp_path):
    result = snippets.run(tmp_path, """
        from resumer.training.save import checkpointer
        checkpointer.ARRIVE_SECONDS = 1
        run = resumer.start(0)
        list(run.steps(1))
        if run.rank == 0: run.save()
        torch.distributed.barrier()
    """, 3, expect=None)  # fmt: skip
    assert "ranks 1, 2 did not call run.save()" in result.logs[0]


def test_local_gradients_are_those_before_the_reduction(tmp_path):
    snippets.run(tmp_path, """
        run = resumer.start(0)
        model = DDP(nn.Linear(1, 1, bias=False))
        run.track(model=model)
        with run.local_gradients() as local:
            model(torch.tensor([3.0 * run.rank])).sum().backward()
        assert local["model.weight"].item() == 3 * run.rank and model.module.weight.grad.item() == 3
    """, 3)  # fmt: skip


def test_the_deterministic_switch(tmp_path):
    snippets.run(tmp_path, """
        resumer.start(0, deterministic=True)
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    """)  # fmt: skip


def test_an_enumerate_that_cannot_be_moved_on_is_reported(tmp_path):
    _, second = snippets.twice(tmp_path, """
        run = resumer.start(0)
        for number, item in enumerate(each for each in run.batches("abc")):
            if item == "a": stop()
    """)  # fmt: skip
    assert "no longer exact" in second.log and "run.batch" in second.log


POWER_SGD = """
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
    run = resumer.start(0)
    model = DDP(nn.Linear(32, 32))
    model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), power.powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(8):
        optimizer.zero_grad()
        model(torch.randn(4, 32)).pow(2).mean().backward()
        optimizer.step()
        if step == 4 and "calm" not in HERE: stop()
"""


def test_a_hook_with_state_of_its_own(tmp_path):
    (tmp_path / "calm").mkdir()
    snippets.run(tmp_path / "calm", POWER_SGD, 3)
    snippets.twice(tmp_path, POWER_SGD, 3)
    weights = [
        resumer.load(each / "runs/script")["model"]["weight"] for each in (tmp_path, tmp_path / "calm")
    ]
    assert torch.equal(*weights)


def test_the_trend_starts_at_the_first_step_and_has_no_step_twice(tmp_path):
    metrics = Metrics(tmp_path / "metrics.jsonl")
    for step, loss in enumerate([5.0, 4.0, 3.0], 1):
        metrics.add(step, {"lr": 0.1, "loss": loss})
    metrics.take_in(wait=True)
    metrics.take_in(wait=True)
    assert list(metrics.trend) == [5.0, 3.0]
