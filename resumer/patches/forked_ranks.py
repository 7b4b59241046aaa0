"""Have torchrun's agent take ranks that were forked beforehand, in place of starting a new Python for each."""

from __future__ import annotations

import json
import math
import os
import subprocess
from collections.abc import Mapping
from typing import Any, cast

from resumer.ipc.processes import wait_until
from resumer.patches import base


class Waiting:
    """Stand in for the `subprocess.Popen` of a rank, which has been forked and waits for its environment."""

    def __init__(self, pid: int, pipe: int) -> None:
        self.pid = pid
        self.pipe = pipe
        self.returncode: int | None = None

    def start(self, env: Mapping[str, str]) -> Waiting:
        with open(self.pipe, "w") as pipe:
            json.dump(dict(env), pipe)
        return self

    def poll(self) -> int | None:
        if self.returncode is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            if ended:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        seconds = math.inf if timeout is None else timeout
        if not wait_until(lambda: self.poll() is not None, seconds, pause=0.01):
            raise subprocess.TimeoutExpired("rank", seconds)
        return cast(int, self.returncode)


def install(ranks: list[Waiting]) -> base.Undo:
    """Hand these children to the agent, one for each rank that it starts.

    With a torch that has moved the name or changed its signature, they are never used, and ranks start cold.
    """
    from torch.distributed.elastic.multiprocessing import api

    def take(handler: Any, args: Any, env: Mapping[str, str], *_: object, **__: object) -> Waiting:
        return ranks.pop(0).start(env)

    handler_class: Any = getattr(api, "SubprocessHandler", None)
    if hasattr(handler_class, "_popen") and base.accepts(handler_class._popen, "self, args, env"):
        return base.replace(handler_class, "_popen", take)
    return lambda: None
