"""Loader workers, of any loader in the script: they outlive stop signals and leave the random stream alone.

Private names of torch's loader and of multiprocessing are used only here and in forks.py.
"""

from __future__ import annotations

import functools
import multiprocessing.process
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader

from resumer.ipc.processes import STOP_SIGNALS
from resumer.training.patches import stuck_forks


@functools.cache
def protect() -> None:
    _shield_from_signals()
    stuck_forks.guard()
    _keep_persistent_workers_off_the_stream()


def _shield_from_signals() -> None:
    """Slurm signals every process of a job, and a rank whose worker dies raises before it can save."""
    start = multiprocessing.process.BaseProcess.start

    @functools.wraps(start)
    def start_shielded(process: Any) -> None:
        if not stuck_forks.is_worker(process):
            return start(process)
        if hasattr(signal, "sigwaitinfo"):
            process._target = functools.partial(_work, os.getpid(), process._target)
        # The worker inherits the mask, so there is no moment in which a signal could kill it.
        blocked = STOP_SIGNALS if hasattr(signal, "sigwaitinfo") else STOP_SIGNALS[:2]
        before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            if not stuck_forks.is_forked(process):
                multiprocessing.resource_tracker.ensure_running()  # Its first start lifts the mask.
                signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    multiprocessing.process.BaseProcess.start = start_shielded  # type: ignore[assignment,method-assign]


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


def _keep_persistent_workers_off_the_stream() -> None:
    """Persistent workers draw their seed once per process, so a restarted run would draw once more."""
    construct = dataloader._BaseDataLoaderIter.__init__

    @functools.wraps(construct)
    def construct_aside(iterator: Any, loader: Any) -> None:
        generator = loader.generator or torch.default_generator
        before = generator.get_state() if loader.persistent_workers else None
        construct(iterator, loader)
        if before is not None:
            generator.set_state(before)

    dataloader._BaseDataLoaderIter.__init__ = construct_aside  # type: ignore[assignment,method-assign]
