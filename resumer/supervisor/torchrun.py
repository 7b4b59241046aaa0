"""The two ways in which a supervisor starts torchrun's agent: as a new Python, or through the fork server."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from resumer.exactness.trace import ENV_PROBE
from resumer.ipc import processes
from resumer.rundir.records import Launch
from resumer.supervisor import preload

TORCHRUN = "resumer.supervisor.bound_torchrun"
_RANK = "resumer.supervisor.rank"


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
    """Lasts as long as the supervisor, and so does its fork server."""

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
