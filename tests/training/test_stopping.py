"""How ranks agree to stop and to save."""

import json
import signal

import pytest

from tests.support import ranks, snippets, toy


def events(run_dir, kind):
    lines = [
        line
        for path in sorted(run_dir.glob("attempts/*/events.jsonl"))
        for line in path.read_text().splitlines()
    ]
    return [event["step"] for event in map(json.loads, lines) if event["event"] == kind]


def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path):
    result = toy.attempt(tmp_path, stop=[5], ranks=[2])
    assert result.codes == [ranks.STOPPED] * 3
    assert events(tmp_path, "saved") == [6]
    assert not list(tmp_path.glob("final-*")), "code after the loop ran"
    toy.assert_exact(tmp_path)


def test_a_signal_to_all_ranks_costs_no_further_step(tmp_path):
    toy.attempt(tmp_path, stop=[5])
    assert events(tmp_path, "saved") == [5]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.long
def test_loader_workers_outlive_the_signal(tmp_path, name, persistent):
    validation = {"num_workers": 1, "persistent_workers": True}
    case = {"workers": 2, "persistent": persistent, "validation": validation}
    results = toy.assert_exact(tmp_path, stop=[6], children=True, signal=name, **case)
    assert results[0].codes == [ranks.STOPPED] * 3
    assert "DataLoader worker" not in results[0].log


def test_unprotected_workers_would_die_of_it(tmp_path):
    result = toy.attempt(
        tmp_path,
        stop=[2],
        children=True,
        signal="SIGTERM",
        workers=1,
        off="worker_protection",
        late=[3],
        late_seconds=2,
        length=420,
        ranks=[1],
    )
    assert result.codes[1] == 1, result


@pytest.mark.long
def test_a_second_signal_during_the_save_changes_nothing(tmp_path):
    toy.assert_exact(tmp_path, stop=[5], writing={"kind": "signal", "steps": [5]})
    assert events(tmp_path, "saved") == [5, 12]


def test_a_signal_in_the_last_step_lets_the_run_complete(tmp_path):
    assert len(toy.assert_exact(tmp_path, stop=[12])) == 1


@pytest.mark.long
def test_the_scripts_own_handler_is_called_and_the_save_still_happens(tmp_path):
    results = toy.assert_exact(tmp_path, stop=[5], signal="SIGUSR1", own_handler=True)
    assert "the script's own handler ran" in results[0].log
    assert results[0].log.index("saved step 5") < results[0].log.index("the script's own handler ran")
    assert events(tmp_path, "saved") == [5, 12]


def test_a_save_asked_for_on_rank_0_alone_is_complete(tmp_path):
    toy.assert_exact(tmp_path, save=[5], ranks=[0])
    assert events(tmp_path, "saved") == [6, 12]


@pytest.mark.long
def test_a_rank_that_reaches_the_save_10_s_late_is_waited_for(tmp_path):
    toy.assert_exact(tmp_path, start={"every": "5 steps"}, late=[5], late_seconds=10, ranks=[1])
    assert events(tmp_path, "saved") == [5, 10, 12]


def test_timed_saves_are_agreed(tmp_path):
    toy.assert_exact(tmp_path, start={"every": "0.1s"}, pace=0.06)
    assert len(events(tmp_path, "saved")) >= 2


def test_each_start_takes_the_highest_complete_step_and_says_which(tmp_path):
    how = {"start": {"every": "3 steps"}, "stop": [4], "kill": [8], "save": [6]}
    results = toy.assert_exact(tmp_path, **how)
    assert results[1].codes[0] == -signal.SIGKILL
    assert events(tmp_path, "resumed") == [4, 6]
    assert "resuming from step 6" in results[2].log


@pytest.mark.long
def test_starting_a_finished_script_again_makes_no_step(tmp_path):
    toy.assert_exact(tmp_path)
    before = toy.contents(tmp_path / "checkpoints")
    toy.assert_exact(tmp_path)
    assert toy.contents(tmp_path / "checkpoints") == before


@pytest.mark.long
def test_a_finished_run_can_be_extended(tmp_path):
    toy.finish(tmp_path, epochs=2, epoch_code=True)
    toy.assert_exact(tmp_path, epochs=3, epoch_code=True)


def test_a_worker_that_is_stuck_in_fork_is_started_again(tmp_path):
    script = """
    import threading
    from resumer.patches import loader_workers
    loader_workers.FORK_PATIENCE_SECONDS, count = 0.5, []
    os.register_at_fork(
        before=lambda: count.append(1), after_in_child=lambda: len(count) == 1 and threading.Event().wait()
    )
    run = resumer.start(0)
    print([int(x) for x in run.batches(torch.utils.data.DataLoader(range(4), num_workers=2))], len(count) > 2)
    """
    assert "[0, 1, 2, 3] True" in snippets.run(tmp_path, script, timeout=60).log
