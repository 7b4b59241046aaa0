"""A run that is stopped and restarted ends bit for bit where it would have. An epoch has four steps."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support import toy

FIRST_MIDDLE_LAST = [1, 4, 6, 9, 12]

DATA = {
    "distributed sampler": {},
    "shuffle with no generator": {"data": "shuffle"},
    "shuffle with a generator": {"data": "generator", "workers": 2, "persistent": True},
    "weighted sampler": {"data": "weighted"},
    "batch sampler": {"data": "batch_sampler", "workers": 1},
    "sampler that shuffles in place": {"data": "in_place"},
    "list of batches": {"data": "list"},
    "forked workers": {"workers": 2},
    "persistent workers": {"workers": 2, "persistent": True},
    "iterable": {"data": "stream"},
    "iterable with workers": {"data": "stream", "workers": 2, "persistent": True},
    "stateful loader, map-style": {"data": "stateful_map", "workers": 1},
    "stateful loader, shuffling": {"data": "stateful_shuffle"},
    "stateful loader, iterable": {"data": "stateful_stream"},
    "stateful loader, iterable, workers": {"data": "stateful_stream", "workers": 2},
    "stateful loader, persistent": {"data": "stateful_stream", "workers": 2, "persistent": True},
    "stateful loader, dataset with no state": {"data": "stateful_plain", "workers": 2},
    "validation": {"validation": {"shuffle": True}},
    "validation with persistent workers": {"validation": {"num_workers": 1, "persistent_workers": True}},
    "break out of each epoch": {"break_at": 3},
}

REDUCTION = {
    "accumulation across epochs": {"accumulate": 3},
    "accumulation with no_sync": {"accumulate": 2, "no_sync": True, "batchnorm": True},
    "zero redundancy": {"zero": True, "schedule": "step"},
    "own communication hook": {"hook": "fp16"},
    "wrapped before resumer.start": {"own_group": True, "hook": "fp16"},
    "static graph": {"static_graph": True},
    "unused parameters": {"find_unused": True, "keep_grads": True},
    "gradients as bucket views": {"bucket_view": True, "keep_grads": True},
    "two models and optimizers": {"critic": True},
    "tied weights": {"tied": True},
}
"""These bear on the order of reduction, so they have three ranks."""

STATE = {
    "accumulation": {"accumulate": 3, "last_batch": 4},
    "scaler that overflowed two steps before the stop": {"scaler": True, "overflow": 3, "clip": True},
    "warm-up then cosine": {"schedule": "step"},
    "milestones per epoch": {"schedule": "epoch"},
    "average and batch norm": {"ema": True, "batchnorm": True},
    "bf16 weights": {"bf16": "weights"},
    "bf16 autocast": {"bf16": "autocast"},
    "code at both ends of the epoch": {"epoch_code": True},
}


@pytest.mark.parametrize("name", DATA | REDUCTION | STATE)
@pytest.mark.long(from_case=2)
def test_stops_change_nothing(tmp_path, name):
    count = 3 if name in REDUCTION or name == "distributed sampler" else 1
    assert (
        len(toy.assert_exact(tmp_path, count, stop=FIRST_MIDDLE_LAST, **(DATA | REDUCTION | STATE)[name]))
        >= 4
    )


def test_spawned_workers(tmp_path):
    toy.assert_exact(
        tmp_path, stop=[6], workers=1, context="spawn", persistent=True, children=True, signal="SIGTERM"
    )


def test_compiled_model(tmp_path):
    toy.assert_exact(tmp_path, stop=[6], compile="inductor")


@pytest.mark.parametrize("data", ["hub_shuffled", "stateful_hub", "stateful_hub_shuffled"])
@pytest.mark.long
def test_streaming_hugging_face_dataset(tmp_path, data):
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"index": i}) + "\n" for i in range(14)))
    results = toy.assert_exact(tmp_path / "run", 1, stop=[6], data=data, files=str(file))
    assert ("replaying 2 batches" in results[1].log) == data.endswith("shuffled")


def test_four_ranks_and_a_hard_kill(tmp_path):
    toy.assert_exact(tmp_path, 4, kill=[8], ranks=[2], start={"every": "3 steps"}, workers=1, batchnorm=True)


@pytest.mark.parametrize("case", [{}, {"no_sync": True, "batchnorm": True}, {"critic": True}])
@pytest.mark.long(from_case=1)
def test_a_save_in_the_middle_of_an_accumulation_keeps_the_gradients(tmp_path, case):
    results = toy.assert_exact(tmp_path, accumulate=4, save=[6], kill=[7], **case)
    assert "resuming from step 6" in results[1].log


def test_a_stop_waits_for_the_end_of_an_accumulation(tmp_path):
    toy.attempt(tmp_path, accumulate=4, stop=[5])
    assert toy.steps_saved(tmp_path) == [8]


@pytest.mark.long
def test_ranks_whose_data_ends_at_different_steps(tmp_path):
    results = toy.assert_exact(tmp_path, data="stream", uneven=True, stop=[2, 5, 11], ranks=[2])
    assert len(results) >= 3
    assert "ends at different steps" in results[1].log


@pytest.mark.parametrize(
    "case",
    [
        {"exact_reduction": False},
        {"off": "random_state"},
        {"off": "worker_seeds", "workers": 2},
        {"off": "gradients", "accumulate": 4, "save": [6], "kill": [7]},
        {"off": "enumerate", "accumulate": 3, "last_batch": 4, "save": [6], "kill": [7]},
        {"off": "second_restore", "epoch_code": True},
        {"off": "extra_seed", "validation": {"num_workers": 1, "persistent_workers": True}},
    ],
    ids=lambda case: case.get("off", "reduction order"),
)
def test_the_run_differs_when_a_mechanism_is_off(tmp_path, case):
    case = case if "kill" in case else {**case, "stop": [6]}
    count = 3 if case.get("off") in (None, "extra_seed") else 1
    toy.finish(tmp_path, count, **case)
    assert toy.outcome(tmp_path)["final"] != toy.reference(case, count)["final"]


@pytest.mark.long
def test_ranks_keep_distinct_streams_and_each_epoch_has_its_own_order(tmp_path):
    toy.assert_exact(tmp_path, data="shuffle", epochs=4, stop=[4, 8, 12])
    orders = [
        tuple(index for row in rows if row[1] == epoch for index in row[3])
        for rows in toy.outcome(tmp_path)["seen"].values()
        for epoch in range(4)
    ]
    assert len(set(orders)) == 12
    assert all(sorted(order) == list(range(14)) for order in orders)


@pytest.mark.long
def test_two_stops_in_one_epoch_repeat_drop_and_load_no_sample_too_many(tmp_path):
    toy.finish(tmp_path / "run", stop=[9, 11], count_loads=str(tmp_path / "loads"))
    rows = [
        json.loads(line) for path in tmp_path.glob("run/seen-*") for line in path.read_text().splitlines()
    ]
    assert sorted(index for row in rows if row[1] == 2 for index in row[3]) == list(range(42))
    # Beyond three epochs, each rank loads only the one batch that it had in hand at each stop.
    assert len((tmp_path / "loads").read_text()) == 3 * 42 + 3 * (4 + 2)


def test_batches_do_not_depend_on_the_number_of_workers():
    assert toy.reference({"workers": 2}) == toy.reference()


def test_each_step_is_logged_once_after_a_hard_kill(tmp_path):
    toy.attempt(tmp_path, 1, epochs=8, save=[20], kill=[27], pace=0.05)
    run_id = json.loads((tmp_path / "run.json").read_text())["id"]
    toy.assert_exact(tmp_path, 1, epochs=8)
    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(1, 89))
    assert [record["step"] for record in records if "epoch" in record] == list(range(11, 89, 11))
    assert json.loads((tmp_path / "run.json").read_text())["id"] == run_id


def test_a_batch_that_cannot_be_repeated_is_reported(tmp_path):
    results = toy.finish(tmp_path, clock=True, stop=[2, 6])
    assert "no longer exact: after step 2, rank 0 got another batch" in results[1].log
    manifest = json.loads((tmp_path / "checkpoints/step-000000012/manifest.json").read_text())
    assert (
        sum(each["kind"] == "differs" and "another batch" in each["text"] for each in manifest["findings"])
        == 2
    )


FEATURES = st.fixed_dictionaries(
    {"data": st.sampled_from(["distributed", "shuffle", "generator", "weighted", "stream", "in_place"])},
    optional={
        "workers": st.integers(1, 2),
        "persistent": st.just(True),
        "accumulate": st.integers(2, 3),
        "no_sync": st.just(True),
        "schedule": st.sampled_from(["step", "epoch"]),
        "overflow": st.integers(0, 11),
        **dict.fromkeys(["batchnorm", "ema", "tied", "clip", "epoch_code", "keep_grads"], st.just(True)),
    },
)
STEPS = st.lists(st.integers(1, 12), max_size=2)


@settings(max_examples=8, phases=[Phase.generate])
@given(features=FEATURES, stop=STEPS, kill=STEPS, save=STEPS, every=st.integers(1, 5), rank=st.integers(0, 2))
@pytest.mark.long
def test_any_loop_interrupted_anywhere(tmp_path_factory, features, stop, kill, save, every, rank):
    faults = {"stop": stop, "kill": kill, "save": save, "ranks": [rank], "start": {"every": f"{every} steps"}}
    toy.assert_exact(tmp_path_factory.mktemp("run"), scaler="overflow" in features, **features, **faults)
