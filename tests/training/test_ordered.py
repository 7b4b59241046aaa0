"""`reduction: ordered` on real ranks, and the checks of what a resume computes on."""

import pytest

from tests.support import idioms, ranks, toy

TRAIN = """
    layers = [nn.Linear(4, 33), nn.Tanh(), nn.Linear(33, 47), nn.Tanh(), nn.Linear(47, 1)]
    network = lambda: nn.Sequential(*(copy.deepcopy(each) for each in layers))
    wrap = lambda net: DDP(net, **json.loads(os.environ.get("DDP", "{}")))
    run, model, optimizer, loader = start(wrap, reduction=os.environ.get("REDUCTION", "ordered"))
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(2):
        for x, y in run.batches(loader):
            train(run, model, optimizer, x, y)
    result(model)
"""
TRAIN = idioms.script("torch.manual_seed(0)", TRAIN)
SMALL_BUCKETS = '{"bucket_cap_mb": 0.0002, "gradient_as_bucket_view": true}'


def test_the_result_depends_neither_on_buckets_nor_on_nodes_nor_on_stops(tmp_path):
    plain = idioms.run(tmp_path / "plain", TRAIN, 4)
    other = idioms.run(tmp_path / "other", TRAIN, 4, stops=[3], DDP=SMALL_BUCKETS, LOCAL_WORLD_SIZE="2")
    assert (other.results, other.status.exact) == (plain.results, True)


def test_that_of_the_backend_does(tmp_path):
    plain = idioms.run(tmp_path / "plain", TRAIN, REDUCTION="backend")
    assert (
        idioms.run(tmp_path / "other", TRAIN, REDUCTION="backend", DDP=SMALL_BUCKETS).results != plain.results
    )


@pytest.mark.parametrize(("count", "per_node"), [(1, 1), (3, 3), (6, 2)])
def test_it_is_the_mean_by_a_fixed_tree(tmp_path, count, per_node):
    text = """
        run = resumer.start(0, run_dir="run", reduction="ordered")
        for dtype in (torch.float32, torch.bfloat16):
            model, x = DDP(nn.Linear(1001, 1, False, dtype=dtype)), torch.randn(6, 1001).to(dtype)
            model(x[run.rank]).backward()
            a, b, c, d, e, f = x.float()
            total = {1: a, 3: (a + b) + c, 6: ((a + b) + (c + d)) + (e + f)}[run.world_size]
            assert torch.equal(model.module.weight.grad[0], (total / run.world_size).to(dtype))
    """
    result = ranks.launch(idioms.write(tmp_path, text), count, env={"LOCAL_WORLD_SIZE": str(per_node)})
    assert not any(result.codes), result


@pytest.mark.long
def test_with_unused_parameters_uneven_data_and_accumulation(tmp_path):
    for name, case in {"unused": {"find_unused": True, "accumulate": 2}, "uneven": {"uneven": True}}.items():
        case |= {"data": "stream", "start": {"reduction": "ordered"}}
        toy.finish(tmp_path / name / "calm", **case)
        toy.finish(tmp_path / name / "run", stop=[2], **case)
        assert toy.outcome(tmp_path / name / "run") == toy.outcome(tmp_path / name / "calm")


def test_a_run_keeps_the_reduction_that_it_began_with(tmp_path):
    calm = idioms.run(tmp_path / "calm", TRAIN, REDUCTION="backend")
    ranks.launch(idioms.write(tmp_path / "run", TRAIN), env={"STOPS": "[3]", "REDUCTION": "backend"})
    resumed = idioms.run(tmp_path / "run", TRAIN)
    assert resumed.results == calm.results and "began with `reduction: backend`" in resumed.logs[0]


def test_a_hook_of_the_scripts_is_refused(tmp_path):
    result = toy.attempt(tmp_path, hook="fp16", start={"reduction": "ordered"})
    assert "error: the script registers a communication hook" in result.log and "Traceback" not in result.log


@pytest.mark.parametrize(("reduction", "exact"), [("backend", False), ("ordered", True)])
def test_an_all_reduce_that_adds_in_another_order_is_found_on_the_resume(tmp_path, reduction, exact):
    backwards = """
def all_reduce(tensor, *_, **__):
    torch.distributed.all_gather(parts := [torch.empty_like(tensor) for _ in range(3)], tensor)
    tensor.copy_(parts[2] + parts[0] + parts[1])
torch.distributed.all_reduce = all_reduce
"""
    ranks.launch(idioms.write(tmp_path, TRAIN), env={"STOPS": "[3]", "REDUCTION": reduction})
    resumed = idioms.run(tmp_path, TRAIN, REDUCTION=reduction, SABOTAGE=backwards)
    assert resumed.status.exact is exact
    assert exact or "`reduction: ordered`" in resumed.status.progress.inexact[0]
