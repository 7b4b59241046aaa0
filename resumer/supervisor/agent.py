"""The fork server: it imports torch once, and forks torchrun's agent and the ranks for each attempt on its node.

`python -m resumer.supervisor.agent MODULE...` runs the script's leading imports, and then imports those modules.
If the script has not come to torch by then, the ranks start cold. Each line on stdin is a request to start, as JSON, or
an empty one to kill the agent. It answers `started`, and later with the agent's exit status.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import importlib
import json
import os
import select
import signal
import sys
from typing import Any

from resumer.ipc import processes
from resumer.patches import forked_ranks
from resumer.supervisor import preload, rank

_POLL_SECONDS = 0.02


def main(modules: list[str]) -> int:
    requests, answers = open(os.dup(0), "rb", buffering=0), os.dup(1)  # noqa: SIM115
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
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
    agent, server = 0, os.getpid()
    while True:
        if select.select([requests], [], [], _POLL_SECONDS if agent else None)[0]:
            if not (line := requests.readline()):
                return 0
            if not line.strip():
                with contextlib.suppress(OSError):
                    if agent:
                        os.kill(agent, signal.SIGKILL)
            elif agent := os.fork():
                os.write(answers, b"started\n")
            else:
                requests.close()
                os.close(answers)
                processes.signal_on_parent_death(signal.SIGKILL)
                if os.getppid() != server:
                    return 1
                return _become_agent(json.loads(line), environment, is_warm=is_warm)
        while agent and (ended := os.waitpid(-1, os.WNOHANG))[0]:  # In a container it adopts orphans too.
            if ended[0] == agent:
                agent = 0
                os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def _become_agent(request: dict[str, Any], environment: dict[str, str], *, is_warm: bool) -> int:
    """`environment` is this process's as it was ahead of any import."""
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
        if (pid := os.fork()) == 0:
            for descriptor in (writing, *(each.pipe for each in waiting)):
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
        if not (text := file.read()):  # The agent has ended.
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
