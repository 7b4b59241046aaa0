"""One node's ranks in one attempt, as processes: look at, signal and kill them. A subclass knows who starts them."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from resumer.attempts.decide import NEVER_RESTORED
from resumer.ipc import processes
from resumer.ipc.messages import RankReport
from resumer.ipc.status_page import Outcome, RankStatus, Slot
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir
from resumer.rundir.records import Launch
from resumer.supervisor.rank import STACK_SIGNAL, TICK_SECONDS

_TIMEOUT = re.compile(
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for|"
    r"dump signal due to a collective timeout|Operation timed out after \d+ ms"
)


@dataclass(eq=False)
class Ranks:
    attempt: AttemptDir
    launch: Launch
    node: int
    name: str
    folder: str
    """It holds the status pages."""

    def __post_init__(self) -> None:
        self.pages: list[RankStatus] = []
        self.numbers: list[int] = []
        """The rank that each page belongs to."""
        self._pids: dict[RankStatus, int | None] = {}
        self._told: set[RankStatus] = set()
        self._stacks: dict[RankStatus, tuple[bool, str]] = {}
        self._oom_kills = _oom_kills()

    def start(self, host: str, port: int) -> None:
        """Start the ranks, which meet at this address."""

    def refresh(self) -> None:
        """Take in the ranks that have appeared since the last call."""

    def failed(self) -> bool:
        raise NotImplementedError

    def vanished(self) -> bool:
        """Return whether a rank has gone with no word of why, or waits to be killed after a look."""
        raise NotImplementedError

    def over(self) -> bool:
        raise NotImplementedError

    def output_of(self, local: int) -> str:
        """Return the last that a rank has printed."""
        raise NotImplementedError

    def kill_ranks(self, explain: bool) -> None:
        """Kill the ranks, and complete their logs. With `explain`, wait to learn how the first one failed."""
        raise NotImplementedError

    def reports(self, failed: bool) -> tuple[list[RankReport], str | None]:
        """Return each rank's report, and any fault of the whole node. Call it after `kill_ranks`."""
        raise NotImplementedError

    def close(self) -> None:
        """Leave nothing behind."""

    def pid_of(self, page: RankStatus) -> int:
        """Return 0 for a rank that has not started, or lives in a container which this process cannot see into."""
        if page[Slot.PID] and page not in self._pids:
            self._pids[page] = processes.as_seen_here(page[Slot.PID], page[Slot.NAMESPACE])
        return self._pids.get(page) or 0

    def lives(self, page: RankStatus) -> bool:
        return processes.birth(self.pid_of(page)) is not None

    def living(self) -> list[RankStatus]:
        return list(filter(self.lives, self.pages))

    def started(self) -> bool:
        return any(page[Slot.PID] for page in self.pages)

    def timed_out(self, local: int) -> bool:
        """Return whether a rank gave up waiting. NCCL aborts the process then, so only its log tells that."""
        return bool(_TIMEOUT.search(self.output_of(local) + files.tail(Path(self.pages[local].error_file))))

    def stop(self, number: int) -> None:
        """Ask the ranks to stop. Call it until the attempt ends: ranks may still be starting."""
        for page in self.pages:
            page[Slot.STOP] = 1
            pid = self.pid_of(page)
            if pid and not page[Slot.ARMED] and not page[Slot.OUTCOME] and page not in self._told:
                self._told.add(page)
                processes.send(pid, number)

    def record_stacks(self) -> None:
        living = self.living()
        ticks = [page[Slot.TICKS] for page in living]
        time.sleep(3 * TICK_SECONDS)
        frozen = [page[Slot.TICKS] == before for page, before in zip(living, ticks, strict=True)]
        pids = list(filter(None, map(self.pid_of, living)))
        for pid in pids:
            processes.signal_main_thread(pid, STACK_SIGNAL)
        for pid in pids:
            processes.send(pid, signal.SIGCONT)  # A stopped process writes its stack as it wakes.
        processes.wait_until(lambda: all(os.path.getsize(page.stack_file) for page in living), 2, pause=0.01)
        time.sleep(0.05)
        for page, still in zip(living, frozen, strict=True):
            self._stacks[page] = (still, files.tail(Path(page.stack_file), 16_000))

    def kill_groups(self, pages: Iterable[RankStatus]) -> None:
        """Kill these ranks. Each leads a process group, which takes its loader workers along."""
        for pid in map(self.pid_of, pages):
            with contextlib.suppress(OSError):
                if pid > 1:  # Group 1 would mean every process.
                    os.killpg(pid, signal.SIGKILL)

    def report(self, local: int, status: int | None) -> RankReport:
        page = self.pages[local]
        error = files.tail(Path(page.error_file), 80_000) or None
        frozen, stack = self._stacks.get(page, (False, None))
        outcome = Outcome(page[Slot.OUTCOME])
        failed_at = os.path.getmtime(page.error_file) if error else None
        ended_well = outcome == Outcome.FINISHED or (status == 0 and not outcome)
        if ended_well and page[Slot.RESTORING]:
            outcome, error = (Outcome.STOPPED, None) if page.stopping else (Outcome.REFUSED, NEVER_RESTORED)
        return RankReport(
            rank=self.numbers[local],
            node=self.name,
            outcome=outcome,
            status=status,
            armed=bool(page[Slot.ARMED]),
            looping=bool(page[Slot.LOOPING]),
            told_to_stop=page in self._told,
            step=page[Slot.STEP],
            error=error,
            failed_at=failed_at,
            out_of_memory=status == -signal.SIGKILL and _oom_kills() > self._oom_kills,
            frozen=frozen,
            stack=stack,
            collectives=page[Slot.COLLECTIVES],
            timed_out=self.timed_out(local),
        )


def _oom_kills() -> int:
    """Return the kernel's count of out-of-memory kills, those for a cgroup's limit included."""
    try:
        return processes.read_number("/proc/vmstat", "oom_kill")
    except OSError:
        return 0
