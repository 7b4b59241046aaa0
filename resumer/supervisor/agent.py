"""The fork server: it imports torch once, and forks torchrun's agent and the ranks for each attempt on its node.

`python -m resumer.supervisor.agent MODULE...` runs the script's leading imports, and then imports those modules.
If the script has not come to torch by then, the ranks start cold. Each line on stdin is a request to start, as JSON, or
an empty one to kill the agent. It answers `started`, and later with the agent's exit status.
"""

from __future__ import annotations

import atexit
import dataclasses
import gc
import importlib
import json
import os
import select
import signal
import sys
from typing import Any, BinaryIO

from resumer.ipc import processes
from resumer.patches import forked_ranks
from resumer.supervisor import preload, rank

_POLL_SECONDS = 0.02


def main(modules: list[str]) -> int:
    requests = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115
    answers = os.dup(1)
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.dup2(2, 1)
    os.close(null)
    first = sys.path.pop(0)  # The working directory, whose modules are not the code snapshot's.
    plan = preload.Plan(**json.loads(os.environ.pop(preload.ENV_PLAN, "{}")))
    environment = dict(os.environ)
    harmless = preload.run(plan)
    if harmless < len(plan.imports):
        os.dup2(requests.fileno(), 0)
        os.dup2(answers, 1)
        shorter = dataclasses.replace(plan, imports=plan.imports[:harmless])
        os.execve(sys.executable, sys.orig_argv, environment | shorter.as_env())
    for name in modules if "torch" in sys.modules else ():
        importlib.import_module(name)
    is_warm = "torch" in sys.modules and sys.modules.keys().isdisjoint(plan.own)
    sys.path.insert(0, first)
    gc.freeze()  # Or the first collection in each rank would copy most of the pages that they share.
    request = _serve(requests, answers)
    return _become_agent(json.loads(request), environment, is_warm=is_warm) if request else 0


def _serve(requests: BinaryIO, answers: int) -> bytes | None:
    """Fork a child for each request, and return the request in that child. Return None once the supervisor is gone."""
    server = os.getpid()
    agent = 0
    while True:
        if agent and _has_ended(agent, answers):
            agent = 0
        if not select.select([requests], [], [], _POLL_SECONDS if agent else None)[0]:
            continue
        line = requests.readline()
        if not line:
            return None
        if not line.strip():
            if agent:
                processes.send(agent, signal.SIGKILL)
            continue
        agent = os.fork()
        if agent == 0:
            break
        os.write(answers, b"started\n")
    requests.close()
    os.close(answers)
    processes.signal_on_parent_death(signal.SIGKILL)
    if os.getppid() != server:
        sys.exit(1)
    return line


def _has_ended(agent: int, answers: int) -> bool:
    """Reap the children that have ended, and report the agent's status. In a container, orphans are among them."""
    while True:
        child, status = os.waitpid(-1, os.WNOHANG)
        if child == 0:
            return False
        if child == agent:
            os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(status))
            return True


def _become_agent(request: dict[str, Any], environment: dict[str, str], *, is_warm: bool) -> int:
    """Run torchrun's agent in this child. `environment` is the fork server's as it was ahead of any import."""
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    if not is_warm or preload.has_opened_a_gpu():
        command = [sys.executable, "-m", "resumer.supervisor.bound_torchrun", *request["arguments"]]
        os.execve(sys.executable, command, environment | request["env"])
    from resumer.supervisor import bound_torchrun

    os.environ.update(
        {name: value for name, value in request["env"].items() if value != environment.get(name)}
    )
    waiting: list[forked_ranks.Waiting] = []
    for _ in range(request["ranks"]):
        reading, writing = os.pipe()
        pid = os.fork()
        if pid == 0:
            for descriptor in (writing, *(earlier.pipe for earlier in waiting)):
                os.close(descriptor)
            return _become_rank(reading)
        os.close(reading)
        waiting.append(forked_ranks.Waiting(pid, writing))
    forked_ranks.install(waiting)
    bound_torchrun.main(request["arguments"])
    return 0


def _become_rank(pipe: int) -> int:
    os.setsid()
    atexit.register(_unfreeze_for_triton)
    with open(pipe) as file:
        text = file.read()
        if not text:  # The agent has ended.
            return 1
    os.environ.update(json.loads(text))
    preload.tell_rank()
    return rank.main()


def _unfreeze_for_triton() -> None:
    """Keep Triton from filling the log with the objects that it finds leaked. Collecting them takes a second."""
    if "triton" in sys.modules:
        gc.unfreeze()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
