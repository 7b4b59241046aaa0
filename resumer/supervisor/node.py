"""The supervisor of one node: run torchrun there, tell the lead what happens, and do as it says."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from resumer.errors import Damaged
from resumer.ipc import messages, processes
from resumer.ipc.messages import Message
from resumer.ipc.signals import SignalQueue
from resumer.ipc.status_page import Outcome, Slot
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir
from resumer.rundir.records import Launch
from resumer.supervisor import interpreter, node_folder
from resumer.supervisor.launcher import Launcher

POLL_SECONDS = 0.05
PULSE_SECONDS = 1.0

LINGER_SECONDS = {Outcome.STOPPED: 30.0, Outcome.FINISHED: 600.0}
"""How long exit hooks may run after the script's own end."""

ORPHAN_SECONDS = 60.0
"""How long ranks get to reach a save once the lead has gone."""


class Supervisor:
    """The main loop of a node."""

    def __init__(self, signal_queue: SignalQueue, index: int, ranks: Launcher) -> None:
        self.signal_queue, self.index, self.ranks = signal_queue, index, ranks
        self.orders = messages.Reader(0)
        self.stop_signal: int | None = None
        self.failed = self.timed_out = self.ended = self.dismissed = False
        self.orphaned_at: float | None = None
        self.idle_since: float | None = None
        self.last_pulse: tuple[float, object] = (0.0, None)

    def tell(self, report: messages.Report) -> None:
        messages.send(1, self.index, report)

    def run(self) -> None:
        while not self.dismissed and not (self.ended and self.orders.closed):
            sources: list[SignalQueue | messages.Reader] = (
                [self.signal_queue] if self.orders.closed else [self.signal_queue, self.orders]
            )
            if self.orders in select.select(sources, [], [], POLL_SECONDS)[0]:
                for _, order in self.orders.read():
                    self.obey(order)
            self.watch()

    def obey(self, order: Message) -> None:
        match order:
            case messages.Go(host, port) if not self.ended:
                self.ranks.start(host, port)
            case messages.Stop(number):
                self.stop_signal = self.stop_signal or number
            case messages.Kill(stacks) if not self.ended:
                if stacks:
                    self.ranks.record_stacks()
                self.end()
            case messages.Dismiss():
                self.dismissed = True

    def watch(self) -> None:
        signals = [*self.signal_queue.take(), *filter(None, (page[Slot.SIGNAL] for page in self.ranks.pages))]
        if not self.ended and not self.failed and self.ranks.failed():
            self.failed, self.timed_out = True, any(each.timed_out for each in self.ranks.waiting())
            self.pulse()
        if signals and not self.stop_signal and not self.failed:
            self.stop_signal = signals[0]
            self.tell(messages.Signal(signals[0]))
        if self.orders.closed and self.orphaned_at is None:
            self.orphaned_at = time.monotonic()
            self.stop_signal = self.stop_signal or signal.Signals[f"SIG{self.ranks.launch.signal}"]
        if not self.ended:
            if self.stop_signal:
                self.ranks.stop(self.stop_signal)
            if self.nothing_to_wait_for():
                self.end()
        self.pulse()

    def nothing_to_wait_for(self) -> bool:
        pages, now = self.ranks.pages, time.monotonic()
        if self.ranks.over() or (self.stop_signal and not self.ranks.started()):
            return True
        if self.orphaned_at and (self.failed or now - self.orphaned_at > ORPHAN_SECONDS):
            return self.failed or not any(page[Slot.SAVING] for page in pages)
        if all(page[Slot.OUTCOME] in LINGER_SECONDS for page in pages):
            self.idle_since = self.idle_since or now
            return now - self.idle_since > min(LINGER_SECONDS[Outcome(b[Slot.OUTCOME])] for b in pages)
        return False

    def pulse(self) -> None:
        pages, now = self.ranks.pages, time.monotonic()
        flags = {
            "failed": self.failed,
            "timed_out": self.timed_out,
            "armed": any(page[Slot.ARMED] for page in pages),
            "looping": any(page[Slot.LOOPING] for page in pages),
        }
        if flags != self.last_pulse[1] or now - self.last_pulse[0] >= PULSE_SECONDS:
            self.last_pulse = (now, flags)
            beats, moves, saving = (
                sum(page[slot] for page in pages) for slot in (Slot.BEATS, Slot.MOVES, Slot.SAVING)
            )
            self.tell(messages.Pulse(**flags, saving=bool(saving), beats=beats, moves=moves))

    def end(self) -> None:
        self.ended = True
        self.failed = self.failed or self.ranks.failed()
        self.ranks.kill_ranks(explain=self.failed)
        self.ranks.drain_logs()
        self.pulse()
        self.tell(messages.Ended(*self.ranks.reports(self.failed), self.ranks.waiting()))


def _read_launch(attempt: AttemptDir, nonce: str) -> Launch | None:
    """Finding the lead's fresh file proves that this node shares the run directory with it."""
    deadline = time.monotonic() + files.CACHE_SECONDS
    while True:
        try:
            launch = attempt.launch()
        except (OSError, Damaged):
            launch = None
        if launch and launch.nonce == nonce:
            return launch
        if time.monotonic() > deadline:
            return None
        time.sleep(0.2)


def _reserve_port(host: str) -> socket.socket:
    """While this socket is bound the kernel gives its port to no other job, yet torchrun can listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


def main(attempt_path: str, nonce: str) -> None:
    signal_queue = SignalQueue(processes.STOP_SIGNALS)
    local = os.environ.get("RESUMER_NODE")
    index = int(local or os.environ["SLURM_PROCID"])
    name = f"local-{index}" if local else os.environ.get("SLURMD_NODENAME", socket.gethostname())
    attempt = AttemptDir(Path(attempt_path), int(Path(attempt_path).name))
    launch = _read_launch(attempt, nonce)
    if launch is None:
        messages.send(1, index, messages.Hello(name, shared=False))
        return
    with (
        tempfile.TemporaryDirectory(prefix="resumer-", ignore_cleanup_errors=True) as scratch,
        node_folder.in_memory() as memory,
        _reserve_port("127.0.0.1" if local else "") as port,
    ):
        host = "127.0.0.1" if local else socket.gethostname()
        python = interpreter.find(launch, memory)
        if python.warning and index == 0:
            with contextlib.suppress(OSError), attempt.rank_log(0).open("a") as log:
                print(f"resumer: warning: {python.warning}", file=log)
        messages.send(
            1, index, messages.Hello(name, True, host, port.getsockname()[1], python.problem, python.warning)
        )
        folder = memory if python.sees_memory else scratch
        ranks = Launcher(attempt, launch, index, name, python.command, folder, scratch)
        try:
            Supervisor(signal_queue, index, ranks).run()
        finally:
            ranks.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
