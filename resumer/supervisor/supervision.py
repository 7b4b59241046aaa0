"""What a supervisor does during one attempt: watch its ranks, tell the lead what happens, and do as it says."""

from __future__ import annotations

import math
import select
import signal
import time
from typing import Any

from resumer.checkpoint.memory.write_out import Keeper
from resumer.ipc import messages
from resumer.ipc.messages import Message
from resumer.ipc.processes import SignalQueue
from resumer.ipc.status_page import Outcome, Slot
from resumer.supervisor.ranks import Ranks
from resumer.supervisor.uploads import Uploader

POLL_SECONDS = 0.05
PULSE_SECONDS = 1.0

LINGER_SECONDS = {Outcome.STOPPED: 30.0, Outcome.FINISHED: 600.0}
"""How long exit hooks may run after the script's own end."""

ORPHAN_SECONDS = 60.0
"""How long ranks get to reach a save once the lead has gone."""


AT_RISK_SECONDS = 5.0
"""If a stop has led to no save by then, or a failure to no restart, a checkpoint in memory is written out."""


class Supervision:
    """The main loop of a node, for one attempt."""

    def __init__(
        self,
        signal_queue: SignalQueue,
        orders: messages.MessageReader,
        ranks: Ranks,
        keeper: Keeper | None,
    ) -> None:
        self.signal_queue = signal_queue
        self.orders = orders
        self.ranks = ranks
        self.keeper = keeper
        self.index = ranks.node
        self.uploader = Uploader(ranks.node, ranks.launch.nodes, ranks.launch.env)
        self.next: messages.Next | None = None
        self.at_risk_since: float | None = None
        self.owed_answers = 0
        self.stop_signal: int | None = None
        self.failed = self.timed_out = self.vanished = self.ended = self.dismissed = False
        self.orphaned_at: float | None = None
        self.idle_since: float | None = None
        self.last_pulse: tuple[float, object] = (0.0, None)

    def tell(self, report: messages.Report) -> None:
        messages.send(1, self.index, report)

    def run(self) -> None:
        while not self.dismissed and not self.next and not (self.ended and self.orders.closed):
            sources: list[SignalQueue | messages.MessageReader] = (
                [self.signal_queue] if self.orders.closed else [self.signal_queue, self.orders]
            )
            if self.orders in select.select(sources, [], [], POLL_SECONDS)[0]:
                for _, order in self.orders.read():
                    self.obey(order)
            if not self.next:
                self.watch()
                self.guard_memory()
                while self.uploader.answers:
                    self.tell(self.uploader.answers.popleft())

    def obey(self, order: Message) -> None:
        match order:
            case messages.Go(host, port) if not self.ended:
                self.ranks.start(host, port)
            case messages.Next():
                self.next = order
            case messages.Stop(number) if self.next:  # It is meant for the next attempt.
                signal.raise_signal(number)
            case messages.WriteOut():
                self.owed_answers += 1
                if self.keeper:
                    self.keeper.begin_writing(self.ranks.attempt)
            case messages.Stop(number):
                self.stop_signal = self.stop_signal or number
            case messages.Kill(stacks) if not self.ended:
                if stacks:
                    self.ranks.record_stacks()
                self.end()
            case messages.Upload():
                self.uploader.begin(order)
            case messages.Dismiss():
                self.dismissed = True

    def watch(self) -> None:
        if not self.ended:
            self.ranks.refresh()
        signals = [*self.signal_queue.take(), *filter(None, (page[Slot.SIGNAL] for page in self.ranks.pages))]
        if not self.ended and not self.failed and self.ranks.failed():
            self.failed = True
            self.timed_out = any(map(self.ranks.timed_out, range(len(self.ranks.pages))))
            self.vanished = self.ranks.vanished()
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

    def guard_memory(self) -> None:
        if self.keeper and self.keeper.writing:
            return
        while self.owed_answers:
            self.owed_answers -= 1
            self.tell(messages.WrittenOut())
        if self.keeper and (self.stop_signal or self.failed or self.ended):
            self.at_risk_since = self.at_risk_since or time.monotonic()
            saving = (
                not self.failed and not self.ended and any(page[Slot.SAVING] for page in self.ranks.pages)
            )
            if time.monotonic() - self.at_risk_since > AT_RISK_SECONDS and not saving:
                self.at_risk_since = math.inf
                self.keeper.begin_writing(self.ranks.attempt)

    def nothing_to_wait_for(self) -> bool:
        pages = self.ranks.pages
        now = time.monotonic()
        if self.ranks.over() or (self.stop_signal and not self.ranks.started()):
            return True
        if self.orphaned_at and (self.failed or now - self.orphaned_at > ORPHAN_SECONDS):
            return self.failed or not any(page[Slot.SAVING] for page in pages)
        if pages and all(page[Slot.OUTCOME] in LINGER_SECONDS for page in pages):
            self.idle_since = self.idle_since or now
            return now - self.idle_since > min(LINGER_SECONDS[Outcome(page[Slot.OUTCOME])] for page in pages)
        return False

    def pulse(self) -> None:
        pages = self.ranks.pages
        now = time.monotonic()
        flags: dict[str, Any] = {
            "saved_before_gap": max((page[Slot.SAVED_BEFORE_GAP] for page in pages), default=0),
            "idle": not pages,
            "failed": self.failed,
            "timed_out": self.timed_out,
            "vanished": self.vanished,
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
        self.pulse()
        held = self.keeper.step if self.keeper else 0
        self.tell(messages.Ended(*self.ranks.reports(self.failed), held))
