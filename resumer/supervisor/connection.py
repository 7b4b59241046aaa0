"""The lead's pipes to the supervisors. It carries messages for the monitor, and decides nothing."""

from __future__ import annotations

import contextlib
import select
import subprocess
import time
from collections.abc import Callable

from resumer.ipc import messages
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.schedulers.base import Allocation
from resumer.supervisor.monitor import Monitor

POLL_SECONDS = 0.2
WRITE_OUT_SECONDS = 1800.0


class Connection:
    """Starts a supervisor on each node. One child carries all nodes under Slurm, and one node locally."""

    def __init__(
        self, monitor: Monitor, run: RunDir, folder: AttemptDir, allocation: Allocation, nonce: str
    ) -> None:
        self._monitor = monitor
        self._log = run.lead_log
        self._names = allocation.node_names
        self._log_start = self._log_size()
        self._children = allocation.launch(["-m", "resumer.supervisor.node", str(folder.path), nonce])
        self._readers = [
            messages.MessageReader(child.stdout.fileno()) for child in self._children if child.stdout
        ]
        self._exited: set[int] = set()
        self._behind: set[int] = set()
        """Nodes whose messages are still of the attempt before."""

    def next_attempt(self, monitor: Monitor, folder: AttemptDir, nonce: str) -> None:
        """Begin another attempt with the supervisors that are there."""
        self._monitor = monitor
        self._log_start = self._log_size()
        self._behind = set(range(len(monitor.nodes)))
        monitor.orders.append(messages.Next(str(folder.path), nonce))
        self.send_orders()

    def serve(self, wake: int, attend: Callable[[], None], is_done: Callable[[], bool]) -> None:
        """Carry messages until the ranks are gone and `is_done`. Call `attend` often, and when `wake` is readable."""
        while not (self._monitor.over and is_done()):
            self._turn([wake], attend)

    def write_out(self) -> None:
        """Have the nodes write what they hold in memory to the run directory, and wait for that."""
        self._monitor.write_out()
        self.send_orders()
        deadline = time.monotonic() + WRITE_OUT_SECONDS
        while not self._monitor.written_out and time.monotonic() < deadline:
            self._turn([], lambda: None)

    def _turn(self, wake: list[int], attend: Callable[[], None]) -> None:
        before = time.monotonic()
        self._listen(wake)
        # Time in which the job was suspended, or the lead was kept waiting, is nobody's silence.
        waited = min(time.monotonic() - before, 2 * POLL_SECONDS)
        self.send_orders()
        attend()
        self._notice_exits()
        self._monitor.tick(waited)
        self.send_orders()

    def send_orders(self) -> None:
        while self._monitor.orders:
            order = self._monitor.orders.pop(0)
            for child in self._children:
                if child.stdin:
                    messages.send(child.stdin.fileno(), 0, order)

    def _listen(self, wake: list[int]) -> None:
        open_ = [reader for reader in self._readers if not reader.closed]
        ready = select.select([*wake, *(reader.descriptor for reader in open_)], [], [], POLL_SECONDS)[0]
        for reader in open_:
            for index, message in reader.read() if reader.descriptor in ready else []:
                if index in self._behind and not isinstance(message, (messages.Hello, messages.Exited)):
                    continue
                self._behind.discard(index)
                self._monitor.hear(
                    index, message, self.output() if isinstance(message, messages.Exited) else ""
                )

    def _notice_exits(self) -> None:
        for index, (child, reader) in enumerate(zip(self._children, self._readers, strict=True)):
            if index not in self._exited and reader.closed and (status := child.poll()) is not None:
                self._exited.add(index)
                carried = range(len(self._monitor.nodes)) if len(self._children) == 1 else [index]
                self._monitor.supervisors_exited(carried, status, self.output(), self._names())

    def output(self) -> str:
        """Return the last that the supervisors, or the shells around them, have printed in this attempt."""
        new_bytes = min(self._log_size() - self._log_start, 2000)
        return files.tail(self._log, new_bytes).strip() if new_bytes > 0 else ""

    def _log_size(self) -> int:
        return self._log.stat().st_size if self._log.exists() else 0

    def dismiss(self) -> None:
        self._monitor.orders.append(messages.Dismiss())
        self.send_orders()
        for child in self._children:
            with contextlib.suppress(OSError):
                assert child.stdin and child.stdout
                child.stdin.close()
        deadline = time.monotonic() + (1 if self._monitor.lost_a_node else 15)
        for child in self._children:
            if not _has_ended(child, deadline):
                child.terminate()  # That makes srun kill its tasks, which KILL would leave behind.
            if not _has_ended(child, deadline):
                child.kill()
                _has_ended(child, deadline)
            if child.stdout:
                child.stdout.close()


def _has_ended(child: subprocess.Popen[bytes], deadline: float) -> bool:
    """Wait for a child until the deadline, and for half a second at least."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(max(0.5, deadline - time.monotonic()))
    return child.returncode is not None
