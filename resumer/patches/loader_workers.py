"""The workers of every loader in the script outlive stop signals, and are started again if stuck in `fork`."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.process
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data._utils import worker

from resumer.ipc.processes import STOP_SIGNALS
from resumer.patches import base, stuck_forks


def install(*, shield: bool = True) -> base.Undo:
    """Guard every worker against a stuck fork and, with `shield`, against stop signals."""
    base.require(worker, "_worker_loop")
    base.require(multiprocessing.Process(), "_target", "_start_method")
    start = multiprocessing.process.BaseProcess.start

    @functools.wraps(start)
    def start_protected(process: Any) -> None:
        if getattr(process._target, "__name__", "") != "_worker_loop":
            return start(process)
        with _shielded(process) if shield else contextlib.nullcontext():
            stuck_forks.start_guarded(start, process) if stuck_forks.is_forked(process) else start(process)

    return base.replace(multiprocessing.process.BaseProcess, "start", start_protected)


def fork_by_default() -> base.Undo:
    """From Python 3.14 on, a worker would run a script with no `__main__` guard again. The script can still choose."""
    contexts: Any = multiprocessing.context
    if sys.platform != "linux" or sys.version_info < (3, 14):
        return lambda: None
    return base.replace(contexts._default_context, "_default_context", multiprocessing.get_context("fork"))


@contextlib.contextmanager
def _shielded(process: Any) -> Iterator[None]:
    """Slurm signals every process of a job, and a rank whose worker dies raises before it can save."""
    if hasattr(signal, "sigwaitinfo"):
        process._target = functools.partial(_work, os.getpid(), process._target)
    # The worker inherits the mask, so there is no moment in which a signal could kill it.
    blocked = STOP_SIGNALS if hasattr(signal, "sigwaitinfo") else STOP_SIGNALS[:2]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        if not stuck_forks.is_forked(process):
            multiprocessing.resource_tracker.ensure_running()  # Its first start lifts the mask.
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(rank_pid: int, loop: Callable[..., None], *args: Any) -> None:
    def obey_only_the_rank() -> None:
        while (
            received := signal.sigwaitinfo(STOP_SIGNALS)
        ).si_pid != rank_pid or received.si_signo != signal.SIGTERM:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=obey_only_the_rank, daemon=True).start()
    loop(*args)
