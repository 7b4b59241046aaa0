"""Run Slurm's commands with a time limit, and try again while the controller does not answer."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from resumer.errors import ResumerError

TIMEOUT_SECONDS = 45.0

_PASSING = re.compile(
    r"Unable to contact|timed out|temporarily|Zero Bytes|Connection (refused|reset)|standby mode|"
    r"Communication connection failure|backoff and retry",
    re.IGNORECASE,
)


class SlurmError(ResumerError):
    pass


class Unreachable(SlurmError):
    """The controller gave no answer, so the command may or may not have taken effect."""


def installed() -> bool:
    return shutil.which("sbatch") is not None


def backoff(patience: float, sleep: Callable[[float], None] = time.sleep) -> Iterator[None]:
    """Yield once per try, with pauses that double, until `patience` seconds have passed."""
    deadline = time.monotonic() + patience
    pause = 0.5
    while True:
        yield
        if time.monotonic() + pause > deadline:
            return
        sleep(pause)
        pause = min(2 * pause, 30)


def run(
    command: Sequence[str],
    *,
    patience: float = 10,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    as_user_in: Path | None = None,
) -> str:
    """Return a command's output. `timeout` limits one try. With `as_user_in` it runs there, and shows its warnings."""
    for _ in backoff(patience):
        try:
            return _once(command, os.environ if env is None else env, timeout or TIMEOUT_SECONDS, as_user_in)
        except Unreachable as error:
            last = error
    raise last


def _once(command: Sequence[str], env: Mapping[str, str], timeout: float, as_user_in: Path | None) -> str:
    # These variables would filter or reformat the answer, or get it from another cluster.
    unwanted = ("SQUEUE_", "SINFO_", "SCANCEL_", "SACCT_", "SLURM_CLUSTERS")
    own = {name: value for name, value in env.items() if not name.startswith(unwanted)}
    try:
        done = subprocess.run(
            command,
            env={**own, "SLURM_TIME_FORMAT": "%s"} if command[0] != "sbatch" else own,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
            cwd=as_user_in,
        )
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{command[0]} gave no answer in {timeout:.0f} s") from None
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode == 0:
        if as_user_in:
            sys.stderr.write(os.fsdecode(done.stderr))
        return os.fsdecode(done.stdout)
    message = os.fsdecode(done.stderr or done.stdout).strip() or f"{command[0]} ended with {done.returncode}"
    raise Unreachable(message) if done.returncode < 0 or _PASSING.search(message) else SlurmError(message)
