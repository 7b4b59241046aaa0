"""One node's torchrun agent and its ranks, as processes: start, look at, signal and kill them."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from resumer.attempts.ending import NEVER_RESTORED
from resumer.ipc import processes
from resumer.ipc.messages import RankReport
from resumer.ipc.status_page import ENV_ATTEMPT, ENV_FOLDER, ENV_SCRATCH, Outcome, RankStatus, Slot
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir
from resumer.rundir.records import Launch
from resumer.supervisor.rank import STACK_SIGNAL, TICK_SECONDS
from resumer.supervisor.rank_log import RankLog
from resumer.supervisor.torchrun import Agent, Torchrun, rendezvous_options

# Only the agent, their parent, learns how ranks ended. These are the lines in which it says so.
_FIRST_FAILURE = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")
_FLIGHT_RECORDER = {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}
_GIVING_UP = re.compile(r"failed \(exitcode:|closing signal")
_TIMEOUT = re.compile(
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for|"
    r"dump signal due to a collective timeout|Operation timed out after \d+ ms"
)


class Launcher:
    """The torchrun agent of one node, and the status pages of its ranks."""

    def __init__(
        self,
        attempt: AttemptDir,
        launch: Launch,
        node: int,
        name: str,
        torchrun: Torchrun,
        folder: str,
        scratch: str,
    ) -> None:
        """`folder` is for the status pages, and `scratch` for all else that lasts only as long as the attempt."""
        self._torchrun, self._scratch = torchrun, scratch
        self.attempt, self.launch, self.node, self.name, self.folder = attempt, launch, node, name, folder
        self.pages = [RankStatus(folder, local) for local in range(launch.procs_per_node)]
        first = node * len(self.pages)
        self.logs = [RankLog(page.log_pipe, attempt.rank_log(first + n)) for n, page in enumerate(self.pages)]
        self._pids: dict[RankStatus, int | None] = {}
        self.agent: Agent | None = None
        self.problem: str | None = None
        self._told: set[RankStatus] = set()
        self._stacks: dict[RankStatus, tuple[bool, str]] = {}
        self._oom_kills = _oom_kills()

    def start(self, host: str, port: int) -> None:
        launch = self.launch
        options = [
            *rendezvous_options(launch.nodes, launch.procs_per_node, host, port),
            f"--node-rank={self.node}",
            "--max-restarts=0",
            f"--log-dir={self._scratch}/torchrun",
        ]
        env = {ENV_ATTEMPT: str(self.attempt.path), ENV_FOLDER: self.folder, ENV_SCRATCH: self._scratch}
        # On a timeout NCCL's flight recorder writes a file per rank, by default on the node's own disk.
        recorder = {**_FLIGHT_RECORDER, "TORCH_FR_DUMP_TEMP_FILE": str(self.attempt.path / "nccl-trace-")}
        env |= {name: value for name, value in recorder.items() if name not in {**os.environ, **launch.env}}
        try:
            self.agent = self._torchrun.start(launch, options, env, self.attempt.node_log(self.node))
        except OSError as error:
            self.problem = f"torchrun could not be started on {self.name}: {error}"

    def _pid(self, page: RankStatus) -> int:
        """0 for a rank that has not started, or that lives in a container which this process cannot see into."""
        if page[Slot.PID] and page not in self._pids:
            self._pids[page] = processes.as_seen_here(page[Slot.PID], page[Slot.NAMESPACE])
        return self._pids.get(page) or 0

    def _lives(self, page: RankStatus) -> bool:
        if pid := self._pid(page):
            return processes.birth(pid) is not None
        return bool(page[Slot.PID] and self.agent and self.agent.poll() is None)

    def living(self) -> list[RankStatus]:
        return list(filter(self._lives, self.pages))

    def started(self) -> bool:
        return any(page[Slot.PID] for page in self.pages)

    def failed(self) -> bool:
        if self.problem or any(page[Slot.OUTCOME] >= Outcome.RAISED for page in self.pages):
            return True
        if all(page[Slot.OUTCOME] for page in self.pages) or not self.agent:
            return False
        if self.agent.poll():
            return True
        return self.vanished() and bool(_GIVING_UP.search(self._log()))  # `os._exit(0)` is no failure.

    def vanished(self) -> bool:
        """Whether a rank has gone with no word of why, or waits to be killed after a look."""
        if any(page[Slot.OUTCOME] == Outcome.LOOKED for page in self.pages):
            return True
        return any(page[Slot.PID] and not self._lives(page) and not page[Slot.OUTCOME] for page in self.pages)

    def timed_out(self, local: int) -> bool:
        """Return whether a rank gave up waiting. NCCL aborts the process then, so only its log tells that."""
        return bool(_TIMEOUT.search(self.logs[local].tail() + files.tail(Path(self.pages[local].error_file))))

    def over(self) -> bool:
        if self.living():
            return False
        gone = self.agent.poll() is not None if self.agent else bool(self.problem)
        return gone or all(page[Slot.OUTCOME] for page in self.pages)

    def stop(self, number: int) -> None:
        """Call until the attempt ends: ranks may still be starting."""
        for page in self.pages:
            page[Slot.STOP] = 1
            pid = self._pid(page)
            if pid and not page[Slot.ARMED] and not page[Slot.OUTCOME] and page not in self._told:
                self._told.add(page)
                _send(pid, number)

    def record_stacks(self) -> None:
        living = self.living()
        ticks = [page[Slot.TICKS] for page in living]
        time.sleep(3 * TICK_SECONDS)
        frozen = [page[Slot.TICKS] == before for page, before in zip(living, ticks, strict=True)]
        pids = list(filter(None, map(self._pid, living)))
        for pid in pids:
            processes.signal_main_thread(pid, STACK_SIGNAL)
        for pid in pids:
            _send(pid, signal.SIGCONT)  # A stopped process writes its stack as it wakes.
        processes.wait_until(lambda: all(os.path.getsize(page.stack_file) for page in living), 2, pause=0.01)
        time.sleep(0.05)
        for page, still in zip(living, frozen, strict=True):
            self._stacks[page] = (still, files.tail(Path(page.stack_file), 16_000))

    def kill_ranks(self, explain: bool) -> None:
        """With `explain`, wait for the agent to say how the first rank failed."""
        self._kill_groups(map(self._pid, self.pages))
        agent = self.agent
        if explain and agent:
            processes.wait_until(
                lambda: agent.poll() is not None or _FIRST_FAILURE.search(self._log()), 3, pause=0.02
            )

    def close(self) -> None:
        """Each rank leads a process group, which takes its loader workers along."""
        if self.agent:
            self.agent.kill()
        self._kill_groups(map(self._pid, self.pages))
        processes.wait_until(lambda: not self.living(), 10, pause=0.01)
        self.drain_logs()
        for log in self.logs:
            log.close()

    def drain_logs(self) -> None:
        for log in self.logs:
            log.drain()

    def reports(self, failed: bool) -> tuple[list[RankReport], str | None]:
        """Each rank's report, and what went wrong with the agent itself, if anything."""
        log = self._log()
        first = _FIRST_FAILURE.search(log) if failed else None
        statuses = {int(first[2]): int(first[1])} if first else {}
        code = self.agent.poll() if self.agent else None
        problem = self.problem
        if failed and code and code < 0 and not first:
            problem = f"torchrun on {self.name} was killed by {processes.signal_name(-code)}."
        elif failed and code and not first:
            problem = f"torchrun on {self.name} ended with status {code}:\n{log[-3000:]}"
        if code == 0:
            statuses = dict.fromkeys(range(len(self.pages)), 0)
        return [self._report(local, statuses.get(local)) for local in range(len(self.pages))], problem

    def _report(self, local: int, status: int | None) -> RankReport:
        page = self.pages[local]
        error = files.tail(Path(page.error_file), 80_000) or None
        frozen, stack = self._stacks.get(page, (False, None))
        outcome, failed_at = Outcome(page[Slot.OUTCOME]), os.path.getmtime(page.error_file) if error else None
        ended_well = outcome == Outcome.FINISHED or (status == 0 and not outcome)
        if ended_well and page[Slot.RESTORING]:
            stopping = page[Slot.STOP] or page[Slot.SIGNAL]
            outcome, error = (Outcome.STOPPED, None) if stopping else (Outcome.REFUSED, NEVER_RESTORED)
        return RankReport(
            rank=self.node * len(self.pages) + local,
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

    def _log(self) -> str:
        return files.tail(self.attempt.node_log(self.node), 65536)

    @staticmethod
    def _kill_groups(pids: Iterable[int]) -> None:
        for pid in (each for each in pids if each > 1):  # Group 1 would mean every process.
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        if pid:
            os.kill(pid, number)


def _oom_kills() -> int:
    """Return the kernel's count of out-of-memory kills, those for a cgroup's limit included."""
    try:
        return processes.read_number("/proc/vmstat", "oom_kill")
    except OSError:
        return 0
