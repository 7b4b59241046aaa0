"""The lead's monitor, with messages and time made up."""

import os
import signal

import msgspec
import pytest

from resumer.ipc import messages
from resumer.ipc.messages import Ended, Go, Hello, Kill, Pulse, RankReport, Signal, Stop
from resumer.ipc.status_page import Outcome
from resumer.supervisor.monitor import Monitor


def orders_after(monitor, seconds=0, pulse=None):
    """With `pulse`, every node sends that each second."""
    monitor.tick(0)
    for _ in range(seconds):
        for index in range(3) if pulse else ():
            monitor.hear(index, pulse)
        monitor.tick(1)
    orders, monitor.orders = monitor.orders, []
    return orders


def end(monitor, *outcomes, **facts):
    for index, outcome in enumerate(outcomes):
        monitor.hear(index, Ended([RankReport(index, f"n{index}", outcome, armed=True, **facts)], None))
    assert monitor.over
    return monitor.ending()


@pytest.fixture
def monitor():
    monitor = Monitor(3, "/run", signal.SIGUSR2, hang_timeout=100)
    for index in range(3):
        assert orders_after(monitor) == []
        monitor.hear(index, Hello(f"n{index}", True, f"host{index}", 7))
    assert orders_after(monitor) == [Go("host0", 7)]
    return monitor


def test_one_nodes_signal_stops_all_once(monitor):
    for index in (2, 1):
        monitor.hear(index, Signal(signal.SIGTERM))
    assert orders_after(monitor) == [Stop(signal.SIGTERM)]
    assert end(monitor, *[Outcome.STOPPED] * 3).kind == "stopped"


def test_after_a_failure_the_others_get_a_moment_and_are_then_killed(monitor):
    monitor.hear(1, Pulse(failed=True, armed=True))
    assert orders_after(monitor, 1) == []
    assert orders_after(monitor, 9) == [Kill(stacks=False)]


def test_a_cancel_waits_for_a_save(monitor):
    monitor.cancel()
    assert orders_after(monitor, 50, Pulse(armed=True, saving=True)) == [Stop(signal.SIGUSR2)]
    assert orders_after(monitor, 1, Pulse(armed=True)) == [Kill(stacks=False)]


def test_a_hang_is_killed_with_its_stacks(monitor):
    assert orders_after(monitor, 99, Pulse(armed=True, looping=True)) == []
    assert orders_after(monitor, 9, Pulse(armed=True, looping=True)) == [Kill(stacks=True)]
    assert end(monitor, *[Outcome.NONE] * 3, stack="").kind == "hung"


def test_a_silent_node_is_lost(monitor):
    for _ in range(61):
        assert not monitor.over
        monitor.hear(0, Pulse())
        monitor.hear(2, Pulse())
        monitor.tick(1)
    assert (monitor.ending().kind, monitor.ending().node) == ("lost", "n1")


@pytest.mark.parametrize(("silent_seconds", "kind"), [(1, "crashed"), (17, "lost")])
def test_a_node_that_srun_gives_up_on_is_lost(monitor, silent_seconds, kind):
    """As after a reboot that is over before Slurm has missed the node."""
    monitor.tick(silent_seconds)
    for index in (0, 1):
        monitor.hear(index, Ended([RankReport(index, f"n{index}", armed=True)], None))
    monitor.supervisors_exited([0, 1, 2], 128 + signal.SIGKILL, "")
    assert (monitor.ending().kind, monitor.ending().node) == (kind, "n2")


def test_a_dead_supervisor_is_named(monitor):
    monitor.supervisors_exited([1], -signal.SIGKILL, "its last output")
    assert orders_after(monitor) == [Kill(stacks=False)]
    for index in (0, 2):
        monitor.hear(index, Ended([RankReport(index, f"n{index}", armed=True)], None))
    assert monitor.ending().error == "the supervisor on n1 was killed by SIGKILL.\nits last output"


def test_messages_keep_the_form_that_a_lead_of_the_first_release_reads():
    read, write = os.pipe()
    messages.send(write, 1, Pulse(failed=True))
    flags = '"failed": true, "armed": false, "looping": false, "saving": false, "beats": 0, "moves": 0'
    flags += ', "timed_out": false, "vanished": false'
    flags += ', "saved_before_gap": 0, "idle": false'  # That lead passes over a pulse's other keys.
    assert os.read(read, 999).decode() == f'@resumer 1 . {{"kind": "pulse", {flags}}}\n'
    messages.send(write, 2, ended := Ended([RankReport(0, "n", Outcome.RAISED, error="\udc80" * 999)], None))
    assert messages.MessageReader(read).read() == [(2, ended)]


@pytest.mark.parametrize(
    ("steps", "collectives", "blamed"),
    [
        ((5, 5, 4), (9, 9, 9), "n2"),
        ((5, 5, 5), (9, 8, 9), "n1"),
        ((5, 5, 5), (9, 9, 9), None),
        ((5, 4, 4), (9, 8, 8), None),
    ],
)
def test_when_nccl_gives_up_the_rank_that_is_behind_is_blamed(monitor, steps, collectives, blamed):
    monitor.hear(0, Pulse(armed=True, failed=True, timed_out=True))
    assert orders_after(monitor) == [Kill(stacks=True)]
    for rank, (step, count) in enumerate(zip(steps, collectives, strict=True)):
        report = RankReport(rank, f"n{rank}", status=None if rank else -signal.SIGABRT, armed=True, step=step)
        report = msgspec.structs.replace(report, collectives=count, timed_out=rank == 0)
        monitor.hear(rank, Ended([report], None))
    assert (monitor.ending().kind, monitor.ending().node) == ("hung", blamed)
