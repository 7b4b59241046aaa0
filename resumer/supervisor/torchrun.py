"""Start a node's ranks through torchrun, whose agent is a new Python or a child of the fork server."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from resumer.exactness.trace import ENV_PROBE
from resumer.ipc import processes
from resumer.ipc.messages import RankReport
from resumer.ipc.status_page import ENV_ATTEMPT, ENV_FOLDER, ENV_SCRATCH, Outcome, RankStatus, Slot
from resumer.rundir import files
from resumer.rundir.records import Launch
from resumer.supervisor import preload
from resumer.supervisor.rank_log import RankLog
from resumer.supervisor.ranks import Ranks

# Only the agent, their parent, learns how ranks ended. These are the lines in which it says so.
_FIRST_FAILURE = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")
_FLIGHT_RECORDER = {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}
_GIVING_UP = re.compile(r"failed \(exitcode:|closing signal")
TORCHRUN = "resumer.supervisor.bound_torchrun"
_RANK = "resumer.supervisor.rank"


@dataclass(eq=False)
class TorchrunRanks(Ranks):
    """The ranks of one attempt that a supervisor starts itself."""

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


def rendezvous_options(nodes: int, procs_per_node: int, host: str, port: int) -> list[str]:
    """Return the options that tell torchrun how many ranks there are, and where they meet."""
    return [
        f"--nnodes={nodes}",
        f"--nproc-per-node={procs_per_node}",
        f"--master-addr={host}",
        f"--master-port={port}",
    ]


class Agent(Protocol):
    def poll(self) -> int | None:
        """Return its exit status, once it has ended."""

    def kill(self) -> None:
        """Kill it, and wait until it has ended."""


class Torchrun:
    """Starts the agent of each attempt. It lasts as long as the supervisor, and so does its fork server."""

    def __init__(self, python: Sequence[str]) -> None:
        self._python = python
        self._server: _Process | None = None

    def start(self, launch: Launch, options: Sequence[str], env: Mapping[str, str], log: Path) -> Agent:
        """Start the agent. `env` has the variables of this attempt."""
        arguments = [*options, "--module", _RANK]
        plan = preload.make_plan(launch, is_trial=ENV_PROBE in {**os.environ, **launch.env})
        if launch.cold or all(package in sys.stdlib_module_names for package, _ in plan.imports):
            return _Process([*self._python, "-m", TORCHRUN, *arguments], launch, env, log, subprocess.DEVNULL)
        if self._server is None or self._server.poll() is not None:
            command = ["-u", "-m", "resumer.supervisor.agent", TORCHRUN, _RANK, *preload.extras(launch)]
            self._server = _Process(
                [*self._python, *command], launch, {**env, **plan.as_env()}, log, subprocess.PIPE
            )
        request = {
            "arguments": arguments,
            "ranks": launch.procs_per_node,
            "env": {**launch.env, **env},
            "log": str(log),
        }
        return _Forked(self._server, json.dumps(request))

    def close(self) -> None:
        if self._server:
            self._server.kill()


class _Process:
    """A child in a session of its own. With pipes it is the fork server."""

    def __init__(
        self, command: Sequence[str], launch: Launch, env: Mapping[str, str], log: Path, stdin: int
    ) -> None:
        with log.open("ab") as file:
            self.child = subprocess.Popen(
                command,
                bufsize=0,
                cwd=launch.workdir,
                env={**os.environ, **launch.env, **env},
                stdin=stdin,
                stdout=stdin if stdin == subprocess.PIPE else file,
                stderr=file,
                start_new_session=True,
                preexec_fn=_prepare,
            )

    def poll(self) -> int | None:
        return self.child.poll()

    def kill(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()


class _Forked:
    """An agent that is the fork server's child. In a container its process id would mean nothing here."""

    def __init__(self, server: _Process, request: str) -> None:
        self._server = server
        self._started = False
        self._status: int | None = None
        self._send(request)

    def poll(self, seconds: float = 0) -> int | None:
        answers = self._server.child.stdout
        assert answers is not None
        while self._status is None and select.select([answers], [], [], seconds)[0]:
            line = answers.readline().strip()
            if not line:
                break
            self._started |= line == b"started"
            if self._started and line.lstrip(b"-").isdigit():  # A container may print a greeting first.
                self._status = int(line)
        if self._status is None:
            self._status = self._server.poll()
        return self._status

    def kill(self) -> None:
        if self.poll() is None and self._started:
            self._send("")
        if self.poll(5 * self._started) is None:
            self._server.kill()

    def _send(self, line: str) -> None:
        assert self._server.child.stdin is not None
        with contextlib.suppress(OSError):
            self._server.child.stdin.write(f"{line}\n".encode())


def _prepare() -> None:
    # USR1 and USR2 would kill the agent, and on TERM it kills ranks that take over 30 s to save. Blocked,
    # they never reach it, in any version of torch. Each rank inherits the mask and lifts it.
    # The shell that starts a supervisor on Slurm has it ignore INT and QUIT, which the ranks must not inherit.
    for number in (*processes.STOP_SIGNALS, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
    processes.signal_on_parent_death(signal.SIGKILL)
