"""Which Python runs a node's ranks, and whether it can."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

from resumer.ipc.status_page import VERSION
from resumer.rundir.records import Launch
from resumer.schedulers.base import ENV_PATH

_CHECK = """
import importlib.util, os, sys
for name in ("torch", "resumer"):
    importlib.util.find_spec(name) or sys.exit(f"it has no {name}")
try:
    from resumer.ipc.status_page import VERSION
except ImportError:
    VERSION = None
str(VERSION) == sys.argv[1] or sys.exit("its resumer is of another release than the one that submitted the job")
print("sees", os.path.isdir(sys.argv[2]))
"""


@dataclass(frozen=True)
class Interpreter:
    command: list[str]
    """With the container's command before it, if there is one."""
    problem: str | None = None
    warning: str | None = None
    sees_memory: bool = True
    """Whether the node's /dev/shm is its own too."""


def find(launch: Launch, in_memory: str) -> Interpreter:
    """Give it a completed launch. `in_memory` is a folder in /dev/shm. The check imports no torch."""
    if not launch.python and not launch.container:
        return Interpreter([sys.executable], warning=_other_python())
    env, name = {**os.environ, **launch.env}, launch.python or "python3"
    command = [*launch.container, name]
    try:
        done = subprocess.run(
            [*command, "-c", _CHECK, str(VERSION), in_memory],
            cwd=launch.workdir,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        why = (
            done.stderr.strip()[-1000:] or f"it ended with status {done.returncode}"
            if done.returncode
            else None
        )
    except OSError as error:
        why = f"{error.filename}: {error.strerror}"
    if why is None:
        return Interpreter(command, sees_memory="sees True" in done.stdout)
    where = (
        "in the container"
        if launch.container
        else f"({shutil.which(name, path=env.get('PATH')) or 'not found'})"
    )
    fix = "Install torch and this release of resumer for it, or set `python` to one that has them."
    return Interpreter(command, problem=f"{name} {where} cannot run the ranks: {why}.\n{fix}")


def _other_python() -> str | None:
    before, now = (shutil.which("python", path=os.environ.get(name)) for name in (ENV_PATH, "PATH"))
    if not now or now == before or os.path.dirname(now) == os.path.dirname(sys.executable):
        return None
    return (
        f"setup leads to {now}, but the ranks run {sys.executable}. To use the first, set `python: python`."
    )
