"""Have torchrun's agent take ranks that were forked beforehand, in place of starting a new Python for each."""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Mapping
from typing import Any

from resumer.patches import base


class Waiting:
    """A child that waits for its environment. It has what torchrun uses of a `subprocess.Popen`."""

    def __init__(self, pid: int, pipe: int) -> None:
        self.pid, self.pipe = pid, pipe
        self.returncode: int | None = None

    def start(self, env: Mapping[str, str]) -> Waiting:
        with open(self.pipe, "w") as pipe:
            json.dump(dict(env), pipe)
        return self

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("rank", timeout)
            time.sleep(0.01)
        return status


def install(ranks: list[Waiting]) -> base.Undo:
    """With a torch that has moved the name, the children are never used, and ranks start cold."""
    from torch.distributed.elastic.multiprocessing import api

    def take(handler: Any, args: Any, env: Mapping[str, str]) -> Waiting:
        return ranks.pop(0).start(env)

    owner = getattr(api, "SubprocessHandler", None)
    return base.replace(owner, "_popen", take) if hasattr(owner, "_popen") else lambda: None
