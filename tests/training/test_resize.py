"""Another number of processes: exact with logical ranks, and on request inexact without."""

import functools
import json
import math

import pytest

from resumer.checkpoint.format import rankfile
from resumer.training import tree_sum
from tests.support import ranks, snippets, toy
from tests.support.toy import ELASTIC


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6])
@pytest.mark.long(from_case=2)
def test_twelve_logical_ranks_end_identical_on_any_number_of_processes(tmp_path, count):
    toy.finish(tmp_path, count, **ELASTIC)
    assert toy.outcome(tmp_path) == toy.reference(ELASTIC, 1)
    assert len(toy.outcome(tmp_path)["seen"]) == 12


@pytest.mark.long
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"data": "shuffle", "length": 99, "bare_model": True, "workers": 0},
        {"accumulate": 2, "tied": True},
    ],
)
def test_and_when_the_run_moves_between_sizes_in_mid_epoch(tmp_path, more):
    case = {**ELASTIC, **more}
    results = toy.finish(
        tmp_path, [3, 5, 1, 6, 2, 4], stop=[1, 2, 3, 4, 5], ranks=list(range(6)), save=[1, 4], **case
    )
    assert len(results) >= 4
    assert "exact" not in "".join(result.log for result in results)
    assert toy.outcome(tmp_path) == toy.reference(case, 1)


def test_the_order_of_the_sum_is_what_makes_it_so(tmp_path):
    toy.finish(tmp_path, 5, **ELASTIC, off="tree")
    assert toy.outcome(tmp_path)["final"] != toy.reference({**ELASTIC, "off": "tree"}, 1)["final"]


def test_the_gradient_is_the_mean_over_logical_ranks_and_unused_stays_none(tmp_path):
    snippets.run(tmp_path, """
        run = resumer.start(0, logical_ranks=5)
        model = nn.ModuleList([nn.Linear(1, 1, bias=False) for _ in range(3)])
        run.track(model=model)
        for shares in run.batches(torch.utils.data.DataLoader(torch.arange(5.0)), elastic=True):
            for x in shares:
                (model[0](x) + (model[1](x) if shares.rank == 4 else 0)).sum().backward()
        assert [each.weight.grad and each.weight.grad.item() for each in model] == [2, np.float32(0.8), None]
    """, 2)  # fmt: skip


@pytest.mark.parametrize("logical", [1, 7, 12, 64])
def test_every_spread_gives_the_same_tree_with_few_partial_sums(logical):
    def add(left, right):
        return f"({left}+{right})"

    @functools.cache
    def total(processes):
        whole = tree_sum.Tree(add)
        for process in range(processes):
            mine, hosted = tree_sum.Tree(add), rankfile.hosted(process, processes, logical)
            for rank in hosted:
                assert rankfile.host_of(rank, processes, logical) == process
                mine.push(rank, 1, rank)
                assert len(mine.nodes) <= 2 * math.log2(len(hosted)) + 1
            for node in mine.nodes:
                whole.push(*node)
        return whole.total()

    assert all(total(processes) == total(1) for processes in range(1, logical + 1))


@pytest.mark.parametrize(
    ("model", "loop", "message"),
    [
        ("nn.SyncBatchNorm(2)", "list(run.batches(loader, elastic=True))", "SyncBatchNorm"),
        ("nn.Linear(1, 1)", "run.batches(loader)", "must be run.batches(loader, elastic=True)"),
        ("nn.Linear(1, 1)", "run.batches([1], elastic=True)", "needs a DataLoader over a map-style dataset"),
        ("nn.Linear(1, 1)", "[next(iter(s)) for s in run.batches(loader, elastic=True)]", "left early"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, model, loop, message):
    text = (
        f"run = resumer.start(0, logical_ranks=2)\nrun.track(model={model})\nloader = "
        f"torch.utils.data.DataLoader(range(4))\n{loop}"
    )
    assert message in snippets.run(tmp_path, text, expect=1).log


def test_another_logical_size_is_refused(tmp_path):
    toy.attempt(tmp_path, 1, stop=[1], **ELASTIC)
    assert (
        "logical_ranks: 12, but this job has 8" in toy.attempt(tmp_path, 1, **{**ELASTIC, "logical": 8}).log
    )


@pytest.mark.long
def test_an_inexact_resize_repeats_and_drops_no_sample_and_says_so(tmp_path):
    case = {"length": 60, "batch_size": 2, "epochs": 2, "start": {"resize": "inexact"}}
    results = toy.finish(tmp_path, [3, 2, 4], stop=[2, 4], **case)
    assert "no longer exact: it went from 3 to 2 ranks at step 2" in results[1].log
    seen = toy.outcome(tmp_path)["seen"]
    for epoch in (0, 1):
        assert sorted(i for rows in seen.values() for row in rows if row[1] == epoch for i in row[3]) == list(
            range(60)
        )
    progress = json.loads((tmp_path / "attempts/003/progress.json").read_text())
    assert sum("it went from" in each["text"] for each in progress["findings"]) == 2


def test_an_inexact_resize_gives_new_ranks_streams_of_their_own(tmp_path):
    text = """
        run = resumer.start(0, resize="inexact")
        for step in run.steps(2):
            print("DRAW", torch.rand(()).item())
            stop()
    """
    log = snippets.run(tmp_path, text, 2, expect=ranks.STOPPED).log + snippets.run(tmp_path, text, 5).log
    assert len({line for line in log.splitlines() if line.startswith("DRAW")}) == 7


def test_a_zero_redundancy_optimizer_is_not_resized(tmp_path):
    toy.attempt(tmp_path, 3, zero=True, stop=[1])
    assert "cannot be resized" in toy.attempt(tmp_path, 2, zero=True, start={"resize": "inexact"}).log
