"""What a restart checks, falls back to and refuses."""

import json
import os
import shutil

import pytest

from tests.support import idioms, ranks, toy

EVERY_3 = {"every": "3 steps", "keep": 5}

pytestmark = pytest.mark.xdist_group("restart")


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    toy.attempt(folder, stop=[9], start=EVERY_3)
    assert toy.steps_saved(folder) == [3, 6, 9]
    return folder


@pytest.fixture
def run(stopped_once, tmp_path):
    """A run with checkpoints of steps 3, 6 and 9."""
    return shutil.copytree(stopped_once, tmp_path / "run")


def file_of(run, step, name="rank-00001.safetensors"):
    return run / f"checkpoints/step-{step:09}" / name


def flip(path, at=-2000):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def refused(run, count=3, **case):
    before = toy.contents(run / "checkpoints"), (run / "metrics.jsonl").read_bytes()
    result = toy.attempt(run, count, **case)
    assert set(result.codes) == {1}, result
    assert "Traceback" not in result.log
    assert (toy.contents(run / "checkpoints"), (run / "metrics.jsonl").read_bytes()) == before
    return result.logs[-1]


def test_all_ranks_fall_back_past_an_empty_file_and_a_flipped_byte(run):
    file_of(run, 9).write_bytes(b"")
    flip(file_of(run, 6, "rank-00002.safetensors"))
    (result,) = toy.assert_exact(run)
    assert "step-000000009 is damaged: rank-00001.safetensors has 0 bytes" in result.log
    assert "step-000000006 is damaged: rank-00002.safetensors is damaged" in result.log
    assert "resuming from step 3" in result.log
    assert len(list(run.glob("checkpoints/damaged-*"))) == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: file_of(run, 9).unlink(), "rank-00001.safetensors is missing"),
        (
            lambda run: shutil.copy(file_of(run, 9, "rank-00002.safetensors"), file_of(run, 9)),
            "file of rank 2",
        ),
        (lambda run: shutil.copy(file_of(run, 6), file_of(run, 9)), "it says it is of step 6"),
        (lambda run: file_of(run, 9, "manifest.json").unlink(), "manifest.json is missing"),
        (lambda run: flip(file_of(run, 9, "manifest.json"), 60), "manifest.json"),
    ],
)
@pytest.mark.long(from_case=2)
def test_a_missing_or_misplaced_file_is_named(run, damage, message):
    damage(run)
    (result,) = toy.assert_exact(run)
    assert message in result.log
    assert "resuming from step 6" in result.log


def test_when_all_are_damaged_the_run_does_not_start_from_zero(run):
    for step in (3, 6, 9):
        flip(file_of(run, step))
    assert "no checkpoint of" in refused(run)


def test_when_all_are_gone_the_run_does_not_start_from_zero(run):
    shutil.rmtree(run / "checkpoints")
    assert "had a checkpoint of step 9" in refused(run)


@pytest.mark.parametrize("count", [2, 6])
def test_another_world_size_is_refused_with_both_sizes(run, count):
    message = refused(run, count)
    assert "was saved by 3 ranks (1 node x 3)" in message
    assert f"this job has {count} " in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 5}, "batch size changed from 4 to 5"),
        ({"seed": 1}, "seed changed from 0 to 1"),
        ({"length": 45}, "dataset length changed from 42 to 45"),
        ({"args": ["--lr", "1"]}, "args changed from [] to ['--lr', '1']"),
        (
            {"ema": True},
            "the checkpoint holds model, optimizer, scaler, tally, but the script tracks ema, model,",
        ),
        ({"width": 40}, "Reshaped: first.weight (saved [48, 24] float32, now [40, 24] float32)"),
        ({"batchnorm": True}, "Missing from the checkpoint: norm.weight"),
        ({"epochs": 2}, "is in epoch 2 already"),
    ],
)
@pytest.mark.long(from_case=2)
def test_a_change_that_would_alter_the_run_is_refused(run, change, message):
    assert message in refused(run, **change)


def test_an_allowed_change_of_batch_size_repeats_and_drops_no_sample(run):
    (result,) = toy.finish(run, batch_size=3, start={"allow_changes": ["batch_size"]})
    assert "no longer exact: its batch size changed from 4 to 3 at step 9" in result.log
    rows = [row for rows in toy.outcome(run)["seen"].values() for row in rows]
    assert sorted(index for row in rows if row[1] == 2 for index in row[3]) == list(range(42))


def test_a_changed_thread_count_gets_a_warning(run):
    (result,) = toy.finish(run, threads=2)
    assert "the number of threads changed from 1 to 2" in result.log


def test_an_io_error_is_not_taken_for_damage(run):
    result = toy.attempt(run, read_error=True)
    assert "Input/output error" in result.log
    assert toy.steps_saved(run) == [3, 6, 9]
    toy.assert_exact(run)


@pytest.mark.parametrize("step", [3, 6])
@pytest.mark.long(from_case=1)
def test_a_rank_killed_half_way_through_its_write(tmp_path, step):
    results = toy.assert_exact(tmp_path, start=EVERY_3, writing={"kind": "kill", "steps": [step]})
    assert f"skipping an incomplete checkpoint of step {step}" in results[1].log
    assert toy.steps_saved(tmp_path) == [3, 6, 9, 12]
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [f"step-{n:09}" for n in (3, 6, 9, 12)]


@pytest.mark.long
def test_no_commit_lacks_a_rank_whose_file_shows_3_s_late(tmp_path):
    late = {"kind": "late", "seconds": 3, "steps": [2, 3]}
    toy.assert_exact(tmp_path, start={"every": "1 step", "keep": 20}, writing=late)
    assert toy.steps_saved(tmp_path) == list(range(1, 13))
    assert all(len(list(folder.iterdir())) == 4 for folder in tmp_path.glob("checkpoints/step-*"))


def test_training_goes_on_after_a_full_disk_and_earlier_checkpoints_stay(tmp_path):
    (result,) = toy.assert_exact(tmp_path, start=EVERY_3, writing={"kind": "full", "steps": [6, 9]})
    assert "step 6 was not saved: rank 1 on" in result.log
    assert "No space left on device" in result.log
    assert toy.steps_saved(tmp_path) == [3, 12]


def test_five_failed_saves_in_a_row_end_the_attempt(tmp_path):
    result = toy.attempt(
        tmp_path, start={"every": "1 step", "keep": 1}, writing={"kind": "full", "steps": list(range(2, 13))}
    )
    assert "5 saves in a row have failed" in result.logs[2]
    assert toy.steps_saved(tmp_path) == [1]


def test_state_survives_on_another_layout_of_nodes(run):
    ranks.launch("toy.py", 3, case={"run_dir": str(run)}, env={"LOCAL_WORLD_SIZE": "1"})
    assert toy.outcome(run) == toy.reference()
    assert json.loads(file_of(run, 12, "manifest.json").read_text())["nodes"] == 3


def test_no_rank_blames_the_scripts_set_up_for_a_changed_python(tmp_path):
    text = """
        import sysconfig
        if os.path.exists("STOPS-2-0"):
            sysconfig.get_python_version = lambda: "3.99"
        run, model, optimizer, loader = start()
        run.track(model=model, optimizer=optimizer)
        version = sysconfig.get_python_version()
        for x, y in run.batches(loader):
            train(run, model, optimizer, x * bool(version), y)
        result(model)
    """
    stopped = idioms.run(tmp_path, text, stops=[2])
    (change,) = stopped.status.progress.changes
    assert "the version of Python changed from 3." in change
    assert (stopped.status.exact, stopped.unrestored) == (None, "")
