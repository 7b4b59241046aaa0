"""The supervisor of one node. It watches its ranks, tells the lead what happens, and does as the lead says.

It lasts from attempt to attempt, and so do its fork server and its folder in memory.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import math
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from resumer.checkpoint.write_out import MemoryKeeper
from resumer.errors import Damaged, InputError
from resumer.ipc import messages, network, processes
from resumer.ipc.messages import Message
from resumer.ipc.processes import SignalQueue
from resumer.ipc.status_page import MEMORY, Outcome, Slot
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Launch
from resumer.schedulers.base import ENV_NODE
from resumer.supervisor import environment
from resumer.supervisor.attach.meeting import pages_prefix
from resumer.supervisor.attach.ranks import AttachedRanks
from resumer.supervisor.ranks import Ranks
from resumer.supervisor.torchrun import Torchrun, TorchrunRanks
from resumer.supervisor.uploads import Uploader

LEAST_FREE_BYTES = 1024**2
POLL_SECONDS = 0.05
PULSE_SECONDS = 1.0

LINGER_SECONDS = {Outcome.STOPPED: 30.0, Outcome.FINISHED: 600.0}
"""How long exit hooks may run after the script's own end."""

ORPHAN_SECONDS = 60.0
"""How long ranks get to reach a save once the lead has gone."""


AT_RISK_SECONDS = 5.0
"""If a stop has led to no save by then, or a failure to no restart, a checkpoint in memory is written out."""


def _read_launch(attempt: AttemptDir, nonce: str) -> Launch | None:
    """Wait for the lead's fresh file. Finding it proves that this node shares the run directory with the lead."""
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


class NodeSupervisor:
    """All that lasts. `stack` takes it down again."""

    def __init__(
        self, index: int, name: str, run: RunDir, launch: Launch, stack: contextlib.ExitStack
    ) -> None:
        self.run = run
        self.index = index
        self.name = name
        self.problem: str | None = None
        launch, _ = self._completed(launch)
        self.scratch = stack.enter_context(_temporary("resumer-"))
        memory = stack.enter_context(folder_in_memory())
        self.python = environment.Interpreter([]) if self.problem else environment.find_python(launch, memory)
        self.warning = self.python.warning or why_not_in_memory()
        self.folder = memory if self.python.sees_memory else self.scratch
        self.torchrun = stack.enter_context(contextlib.closing(Torchrun(self.python.command)))
        own_ranks = range(index * launch.procs_per_node, (index + 1) * launch.procs_per_node)
        self.keeper = MemoryKeeper(self.folder, own_ranks) if launch.settings.memory else None

    def _completed(self, launch: Launch) -> tuple[Launch, str]:
        try:
            return environment.complete(launch, self.run, local=ENV_NODE in os.environ)
        except InputError as error:
            self.problem = str(error)
            return launch, "127.0.0.1"

    def supervise(
        self, attempt: AttemptDir, launch: Launch, signals: SignalQueue, orders: messages.MessageReader
    ) -> messages.Next | None:
        """See one attempt through, and return the one that follows on this node, if any."""
        launch, address = self._completed(launch)
        problem = self.problem or self.python.problem
        if self.warning and self.index == 0:
            with contextlib.suppress(OSError), attempt.rank_log(0).open("a") as log:
                print(f"resumer: warning: {self.warning}", file=log)
        with (
            _temporary(pages_prefix(launch, self.name), self.folder) as folder,
            _temporary("scratch-", self.scratch) as scratch,
            network.bound_socket(address, 0) as reserved,
        ):
            port = reserved.getsockname()[1]
            messages.send(
                1, self.index, messages.Hello(self.name, True, address, port, problem, self.warning)
            )
            ranks: Ranks
            if launch.attaches:
                ranks = AttachedRanks(attempt, launch, self.index, self.name, folder)
            else:
                ranks = TorchrunRanks(attempt, launch, self.index, self.name, folder, self.torchrun, scratch)
            with contextlib.closing(ranks):
                supervision = Supervision(signals, orders, ranks, self.keeper)
                supervision.run()
        if self.keeper:
            if not supervision.next and not supervision.dismissed:  # The lead has gone.
                self.keeper.begin_writing(attempt)
            self.keeper.wait()
        return supervision.next


def _temporary(prefix: str, parent: str | None = None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)


def main(attempt_path: str, nonce: str) -> None:
    signals = SignalQueue(processes.STOP_SIGNALS)
    orders = messages.MessageReader(0)
    network.allow_many_sockets()
    local = os.environ.get(ENV_NODE)
    index = int(local or os.environ["SLURM_PROCID"])
    name = f"local-{index}" if local else os.environ.get("SLURMD_NODENAME", socket.gethostname())
    task: messages.Next | None = messages.Next(attempt_path, nonce)
    node = None
    with contextlib.ExitStack() as stack:
        while task:
            attempt = AttemptDir.at(task.attempt)
            launch = _read_launch(attempt, task.nonce)
            if launch is None:
                messages.send(1, index, messages.Hello(name, shared=False))
                return
            node = node or NodeSupervisor(index, name, attempt.run, launch, stack)
            task = node.supervise(attempt, launch, signals, orders)


def why_not_in_memory() -> str | None:
    """Return a warning if /dev/shm is full. A process that writes to a mapped file there would die of SIGBUS."""
    if os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free < LEAST_FREE_BYTES:
        return f"{MEMORY} is full on {os.uname().nodename}, and loader workers need room there. Free some."
    return None


@contextlib.contextmanager
def folder_in_memory() -> Iterator[str]:
    """Make a folder for the ranks' status pages. TMPDIR may be on a shared file system.

    Before and after, it removes those that killed supervisors of this user have left.
    """
    prefix = f"resumer-{os.getuid()}-"
    _remove_abandoned(prefix)
    parent = MEMORY if os.access(MEMORY, os.W_OK) and not why_not_in_memory() else None
    with (
        _temporary(prefix, parent) as folder,
        _locked(folder) if parent else contextlib.nullcontext(),
    ):
        yield folder
    _remove_abandoned(prefix)


def _remove_abandoned(prefix: str) -> None:
    for old in glob.glob(f"{MEMORY}/{prefix}*"):
        with contextlib.suppress(OSError):
            # A new one is not locked at once, but stays empty until it is.
            if os.listdir(old) or time.time() - os.stat(old).st_mtime > 10:
                with _locked(old):
                    shutil.rmtree(old)


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class Supervision:
    """The main loop of a node, for one attempt."""

    def __init__(
        self,
        signal_queue: SignalQueue,
        orders: messages.MessageReader,
        ranks: Ranks,
        keeper: MemoryKeeper | None,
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


if __name__ == "__main__":
    main(*sys.argv[1:])
