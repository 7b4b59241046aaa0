"""The pure parts of the supervisor."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resumer.attempts.decide import MAX_STALLS, EndingKind, Facts, decide
from resumer.ipc.messages import RankReport
from resumer.ipc.status_page import Outcome
from resumer.rundir.enums import JobStatus
from resumer.rundir.records import History, Settings
from resumer.schedulers.slurm import commands
from resumer.schedulers.slurm.allocation import JobInfo, interpret
from resumer.supervisor import diagnose
from resumer.supervisor.monitor import Watchdog
from resumer.training.save.schedule import auto_interval, grace_warning

FACTS = st.builds(
    Facts,
    ranks=st.sampled_from(EndingKind),
    status=st.sampled_from(JobStatus),
    request=st.sampled_from([None, None, None, "preempt", "pause", "cancel"]),
    progressed=st.sampled_from([True, False, None]),
    suspect=st.sampled_from([None, "n1", "n2"]),
)


@given(st.lists(FACTS, max_size=30), st.integers(0, 3))
def test_any_history_keeps_the_rules(events, retries):
    history, failures, damage, relaxed = History(), 0, False, False
    for facts in events:
        decision = decide(facts, history, retries)
        goes_on = decision.action in ("requeue", "restart")
        unfit = (
            facts.ranks == "bad_node" and decision.reason == "node_failure" and facts.status != "node_failure"
        )
        damage = damage and not facts.progressed
        free, damage = facts.ranks == "damaged" and not damage, damage or facts.ranks == "damaged"
        free = free or (facts.ranks == "not_deterministic" and not relaxed)
        relaxed = relaxed or facts.ranks == "not_deterministic"
        counted = unfit or (decision.reason in ("crashed", "hung") and not free)
        failures = (0 if facts.progressed else failures) + counted
        assert decision.history.failures == failures
        assert (decision.action == "complete") == (facts.ranks == "finished")
        if (
            facts.status == "cancelled"
            or facts.request in ("cancel", "pause")
            or facts.ranks in ("refused", "diverged_again")
        ):
            assert not goes_on
        elif facts.ranks == "stopped" and facts.progressed:
            assert decision.action == "requeue"
        if decision.action == "restart":
            assert facts.status in ("running", "unknown") and facts.ranks in (
                "crashed",
                "hung",
                "damaged",
                "diverged",
                "not_deterministic",
                "looked",
            )
        if decision.reason in ("crashed", "hung"):
            assert goes_on == (free or failures <= retries)
        assert set(history.excluded) <= set(decision.history.excluded)
        history = decision.history


@given(st.lists(FACTS, min_size=MAX_STALLS + 4, max_size=MAX_STALLS + 4))
def test_a_run_that_never_saves_always_stops(events):
    history, actions = History(), []
    for facts in events:
        ranks = facts.ranks if facts.ranks in ("crashed", "hung", "lost") else "stopped"
        decision = decide(Facts(ranks, facts.status.replace("cancelled", "running"), None, False), history, 3)
        history, actions = decision.history, [*actions, decision.action]
    assert "fail" in actions


@pytest.mark.parametrize(
    ("state", "reason", "restarts", "ends", "preempted", "grace_ends", "status"),
    [
        ("RUNNING", "None", 0, 9000, None, None, "running"),
        ("RUNNING", "None", 0, 1150, None, None, "near_limit"),
        ("RUNNING", "None", 0, None, 990, None, "preempted"),
        ("RUNNING", "None", 0, 9000, 50, None, "running"),
        ("SIGNALING", "None", 0, None, 990, None, "preempted"),
        ("SIGNALING", "None", 0, 1150, None, None, "near_limit"),
        ("STOPPED", "None", 0, 9000, None, None, "running"),
        ("RESIZING", "None", 0, 9000, None, None, "running"),
        ("CANCELLED", "None", 0, 1000, None, None, "cancelled"),
        ("COMPLETING", "None", 1, None, None, None, "requeued"),
        ("COMPLETING", "TimeLimit", 0, 1000, None, None, "time_limit"),
        ("COMPLETING", "None", 0, 1000, None, None, "cancelled"),
        ("COMPLETING", "None", 0, 1000, 1000, 995, "preempted"),
        ("COMPLETING", "None", 0, 1000, 1000, None, "preempted"),
        ("COMPLETING", "None", 0, 1000, 990, 1010, "cancelled"),
        ("COMPLETING", "None", 0, 1000, 990, None, "cancelled"),
    ],
)
def test_slurms_word(state, reason, restarts, ends, preempted, grace_ends, status):
    seen = JobInfo(state, reason, restarts, 100, ends, preempted, True, "low")
    assert interpret(seen, restarts=0, grace_ends=grace_ends, warning=120, now=1000) == status


def test_a_slurm_command_that_hangs_is_timed_out_and_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "TIMEOUT_SECONDS", 2)
    assert (
        commands.run(["sh", "-c", f"mkdir {tmp_path}/once && exec sleep 60; echo fine"], patience=30)
        == "fine\n"
    )
    pauses = []
    assert len(list(zip(commands.backoff(100, pauses.append), range(4), strict=False))) == 4
    assert pauses[:3] == [0.5, 1, 2]


def test_the_first_cause_is_shown_and_not_the_peers_echoes():
    echo = RankReport(
        0, "a", Outcome.RAISED, armed=True, error="RuntimeError: Connection closed by peer", failed_at=1
    )
    real = RankReport(1, "b", Outcome.RAISED, armed=True, error="ValueError: mine", failed_at=2)
    assert diagnose.ending([echo, real], {}, stopping=False) == diagnose.Ending(
        "crashed", "rank 1 on b failed:\nValueError: mine", 1, "b"
    )
    starved = RankReport(1, "b", status=-9, armed=True, out_of_memory=True)
    assert "rank 1 on b ran out of memory" in diagnose.ending([echo, starved], {}, stopping=False).error


def test_a_handler_that_exits_with_0_in_mid_loop_does_not_complete_the_run():
    left = [RankReport(0, "a", Outcome.FINISHED, armed=True, looping=True)]
    assert diagnose.ending(left, {}, stopping=True).kind == "stopped"


def test_the_default_watchdog_sits_out_slow_work_but_not_stillness():
    watchdog = Watchdog(None)
    assert not any(watchdog.check(t, beats=0, moves=t // 900, looping=t > 7200) for t in range(0, 36000, 60))
    assert "no rank moved for 20m" in watchdog.check(37000, beats=0, moves=39, looping=True)


def test_a_short_timeout_does_not_fire_during_start_up():
    watchdog = Watchdog(5)
    assert not any(watchdog.check(t, beats=0, moves=t // 30, looping=False) for t in range(600))
    assert [watchdog.check(t, beats=0, moves=t, looping=True) for t in (600, 606)] == [
        None,
        "no step ended for 5s",
    ]


def test_auto_saves_less_often_when_saves_cost_more_and_more_often_after_losses():
    assert auto_interval(4, 4, 0, 0) == pytest.approx((2 * 4 * 6 * 3600) ** 0.5)
    assert auto_interval(4, 4, 6 * 3600, 4) == pytest.approx(auto_interval(4, 4, 0, 0) / 2)
    assert (auto_interval(0.1, 0.5, 3600, 2) < 20, auto_interval(0.001, 0.001, 60, 2)) == (True, 10)
    assert (auto_interval(0.001, 0.001, 0, 0), auto_interval(900, 900, 1e7, 0)) == (60, 3600)


def test_a_stop_that_will_not_fit_names_the_setting():
    settings = Settings(grace=30, grace_advice="Raise preemption.warning.")
    assert grace_warning(settings, 10, 15, True) is None
    assert grace_warning(settings, 10, 25, True).endswith("Raise preemption.warning.")
