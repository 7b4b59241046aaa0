"""The ranks that a supervisor starts through torchrun's agent."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from resumer.ipc import processes
from resumer.ipc.messages import RankReport
from resumer.ipc.status_page import ENV_ATTEMPT, ENV_FOLDER, ENV_SCRATCH, Outcome, RankStatus, Slot
from resumer.rundir import files
from resumer.supervisor.rank_log import RankLog
from resumer.supervisor.ranks import Ranks
from resumer.supervisor.torchrun import Agent, Torchrun, rendezvous_options

# Only the agent, their parent, learns how ranks ended. These are the lines in which it says so.
_FIRST_FAILURE = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")
_FLIGHT_RECORDER = {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}
_GIVING_UP = re.compile(r"failed \(exitcode:|closing signal")


@dataclass(eq=False)
class Launcher(Ranks):
    torchrun: Torchrun
    scratch: str
    """A folder for all else that lasts only as long as the attempt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        count = self.launch.procs_per_node
        self.logs = []
        for local in range(count):
            self.pages.append(RankStatus(self.folder, local))
            self.numbers.append(self.node * count + local)
            os.mkfifo(self.pages[local].log_pipe, 0o600)
            pipe = os.open(self.pages[local].log_pipe, os.O_RDWR)  # Open for writing too, it never ends.
            self.logs.append(RankLog(pipe, self.attempt.rank_log(self.numbers[local])))
        self.agent: Agent | None = None
        self.problem: str | None = None

    def start(self, host: str, port: int) -> None:
        launch = self.launch
        options = [
            *rendezvous_options(launch.nodes, launch.procs_per_node, host, port),
            f"--node-rank={self.node}",
            "--max-restarts=0",
            f"--log-dir={self.scratch}/torchrun",
        ]
        env = {ENV_ATTEMPT: str(self.attempt.path), ENV_FOLDER: self.folder, ENV_SCRATCH: self.scratch}
        # On a timeout NCCL's flight recorder writes a file per rank, by default on the node's own disk.
        recorder = {**_FLIGHT_RECORDER, "TORCH_FR_DUMP_TEMP_FILE": str(self.attempt.path / "nccl-trace-")}
        env |= {name: value for name, value in recorder.items() if name not in {**os.environ, **launch.env}}
        try:
            self.agent = self.torchrun.start(launch, options, env, self.attempt.node_log(self.node))
        except OSError as error:
            self.problem = f"torchrun could not be started on {self.name}: {error}"

    def lives(self, page: RankStatus) -> bool:
        if self.pid_of(page):
            return super().lives(page)
        return bool(page[Slot.PID] and self.agent and self.agent.poll() is None)

    def failed(self) -> bool:
        if self.problem or any(page[Slot.OUTCOME] >= Outcome.RAISED for page in self.pages):
            return True
        if all(page[Slot.OUTCOME] for page in self.pages) or not self.agent:
            return False
        if self.agent.poll():
            return True
        return self.vanished() and bool(_GIVING_UP.search(self._log()))  # `os._exit(0)` is no failure.

    def vanished(self) -> bool:
        if any(page[Slot.OUTCOME] == Outcome.LOOKED for page in self.pages):
            return True
        return any(page[Slot.PID] and not self.lives(page) and not page[Slot.OUTCOME] for page in self.pages)

    def output_of(self, local: int) -> str:
        return self.logs[local].tail()

    def over(self) -> bool:
        if self.living():
            return False
        gone = self.agent.poll() is not None if self.agent else bool(self.problem)
        return gone or all(page[Slot.OUTCOME] for page in self.pages)

    def kill_ranks(self, explain: bool) -> None:
        self.kill_groups(self.pages)
        agent = self.agent
        if explain and agent:
            processes.wait_until(
                lambda: agent.poll() is not None or _FIRST_FAILURE.search(self._log()), 3, pause=0.02
            )
        self.drain_logs()

    def close(self) -> None:
        if self.agent:
            self.agent.kill()
        self.kill_groups(self.pages)
        processes.wait_until(lambda: not self.living(), 10, pause=0.01)
        self.drain_logs()
        for log in self.logs:
            log.close()

    def drain_logs(self) -> None:
        for log in self.logs:
            log.drain()

    def reports(self, failed: bool) -> tuple[list[RankReport], str | None]:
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
        return [self.report(local, statuses.get(local)) for local in range(len(self.pages))], problem

    def _log(self) -> str:
        return files.tail(self.attempt.node_log(self.node), 65536)
