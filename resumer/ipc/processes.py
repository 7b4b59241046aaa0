"""Identify processes and their places among the ranks, wait for them, and pass signals between them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)

_PR_SET_PDEATHSIG = 1

_SPECIAL_STEPS = 2**32 - 16
"""From this id on, a step is the batch script or an interactive shell."""


def read_number(file: str | Path, name: str) -> int:
    """Return the last number on the line of this name in one of the kernel's tables, or 0 if it has no such line."""
    match = re.search(rf"^{name}(?:[ \t]+(\d+))+", Path(file).read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def birth(pid: int) -> str | None:
    """Return something that differs between two processes with this id. None if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *fields = file.read().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in (b"Z", b"X") else fields[18].decode()


def namespace(pid: int | str = "self") -> int:
    """Name the set of process ids that a process sees. 0 if that cannot be told."""
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:
        return 0


def as_seen_here(pid: int, its_namespace: int) -> int | None:
    """Return the id by which this process knows one in a container. None if it is not to be found."""
    if its_namespace == namespace():
        return pid
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if namespace(name) == its_namespace and read_number(f"/proc/{name}/status", "NSpid:") == pid:
                return int(name)
    return None


def name_of(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""


def with_variable(name: str, value: str) -> list[int]:
    """Return this user's processes that were started with this variable."""
    wanted = os.fsencode(f"{name}={value}")
    pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if wanted in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                pids.append(int(pid))
    return pids


def send(pid: int, number: int) -> None:
    """Signal a process, unless it has gone."""
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def wait_until(condition: Callable[[], object], seconds: float, *, pause: float) -> bool:
    """Poll for what another process or thread brings about. Return False if it has not come in so many seconds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def signal_on_parent_death(number: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def signal_main_thread(pid: int, number: int) -> None:
    """Signal a process's main thread.

    A signal to a stopped process goes to whichever thread wakes first, while the main one runs on.
    """
    import ctypes

    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, int(number))
    else:
        send(pid, number)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class SignalQueue:
    """Turn signals into something to `select` on. A handler only notes the signal: the main loop acts on it."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._received: list[int] = []
        self._wake, writer = os.pipe()
        os.set_blocking(self._wake, False)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda number, _: self._received.append(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def fileno(self) -> int:
        return self._wake

    def take(self) -> list[int]:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake, 4096)
        return [self._received.pop(0) for _ in range(len(self._received))]


class Place(NamedTuple):
    rank: int
    size: int


def is_launched() -> bool:
    """Return whether torchrun or its like has started the process."""
    return all(os.environ.get(name, "").isdecimal() for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def is_task() -> bool:
    """Return whether the process is in a step that srun has started."""
    return "SLURM_STEP_NUM_TASKS" in os.environ and int(os.environ.get("SLURM_STEP_ID", 0)) < _SPECIAL_STEPS


@functools.cache
def own_place() -> Place:
    """Return this process's place, by what its launcher has said. A script may change those variables later."""
    if is_launched():
        return Place(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    if is_task():
        return Place(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"]))
    return Place(0, 1)
