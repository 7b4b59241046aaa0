"""Guard the workers of every loader in the script against stop signals, a stuck `fork`, and an extra seed."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing.process
import multiprocessing.resource_tracker
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import worker

from resumer.ipc.processes import STOP_SIGNALS
from resumer.patches import base

FORK_PATIENCE_SECONDS = 3.0


def install(*, shield: bool = True) -> base.Undo:
    """Guard every worker against a stuck fork and, with `shield`, against stop signals."""
    base.require(worker, _worker_loop="dataset_kind, ...")
    base.require(multiprocessing.Process(), "_target", "_start_method")
    start = multiprocessing.process.BaseProcess.start

    @functools.wraps(start)
    def start_protected(process: Any) -> None:
        if getattr(process._target, "__name__", "") != "_worker_loop":
            return start(process)
        with _shielded(process) if shield else contextlib.nullcontext():
            if _is_forked(process):
                _start_until_alive(start, process)
            else:
                start(process)

    return base.replace(multiprocessing.process.BaseProcess, "start", start_protected)


def fork_by_default() -> base.Undo:
    """Keep `fork` as the default way to start a worker. The script can still choose another.

    From Python 3.14 on, a worker would otherwise run a script that has no `__main__` guard again.
    """
    contexts: Any = multiprocessing.context
    if sys.version_info < (3, 14):
        return lambda: None
    return base.replace(contexts._default_context, "_default_context", multiprocessing.get_context("fork"))


@contextlib.contextmanager
def _shielded(process: Any) -> Iterator[None]:
    """Have the worker that starts in this block ignore all stop signals but its own rank's TERM.

    Slurm signals every process of a job, and a rank whose worker dies raises before it can save.
    """
    process._target = functools.partial(_work, os.getpid(), process._target)
    # The worker inherits the mask, so there is no moment in which a signal could kill it.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if not _is_forked(process):
            multiprocessing.resource_tracker.ensure_running()  # Its first start lifts the mask.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(rank_pid: int, loop: Callable[..., None], *args: Any, **options: Any) -> None:
    """Run torch's loop in a worker, beside a thread that takes the stop signals."""

    def obey_only_the_rank() -> None:
        while True:
            received = signal.sigwaitinfo(STOP_SIGNALS)
            if received.si_pid == rank_pid and received.si_signo == signal.SIGTERM:
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=obey_only_the_rank, daemon=True).start()
    loop(*args, **options)


def _is_forked(process: Any) -> bool:
    return (process._start_method or multiprocessing.get_start_method()) == "fork"


def _start_until_alive(start: Callable[[Any], None], process: Any) -> None:
    """Start a worker with multiprocessing's own `start`, and start it again if it is stuck inside `fork`.

    After a collective, gloo's thread may enter Python to let go of a tensor, and takes a lock of the interpreter
    for that. Before Python 3.12, a child that is forked in that moment waits for the lock for ever, and its
    rank for the child. Workers are forked right after collectives, at the start of every pass.
    """
    unstarted = dict(vars(process))
    patience = FORK_PATIENCE_SECONDS
    while not _comes_alive(start, process, patience):
        process.kill()
        process.join()
        vars(process).update(unstarted)
        patience *= 2


def _comes_alive(start: Callable[[Any], None], process: Any, patience: float) -> bool:
    """Start a worker, and return whether it reports in time.

    It does nothing until it is answered, so one that is merely slow can be killed too.
    """
    rank_end, worker_end = socket.socketpair()
    loop = process._target

    @functools.wraps(loop)
    def report_then_loop(*args: Any, **options: Any) -> None:
        rank_end.close()
        with worker_end:
            worker_end.settimeout(None)
            worker_end.send(b"?")
            worker_end.recv(1)
        loop(*args, **options)

    process._target = report_then_loop
    with rank_end:
        with worker_end:
            start(process)
        rank_end.settimeout(patience)
        try:
            if rank_end.recv(1):  # If the child has died, the loader says so.
                rank_end.send(b"!")
        except TimeoutError:
            return False
    return True


class SeedDraws:
    """Decide which draws are taken back: all, or in a run that keeps the script's numbers only repeated ones."""

    def __init__(self, *, always: bool) -> None:
        self.always = always
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()

    def get(self) -> list[str]:
        """Return the labels of the loaders that have drawn, for a checkpoint."""
        return [] if self.always else sorted(map(label_of, self._started))

    def set(self, labels: Collection[str]) -> None:
        """Count the loaders that have drawn in an earlier attempt as started."""
        if not labels:
            return
        for value in gc.get_objects():
            is_persistent = issubclass(type(value), DataLoader) and vars(value).get("persistent_workers")
            if is_persistent and label_of(value) in labels:
                self._started.add(value)

    def is_extra(self, loader: Any) -> bool:
        """Note that a loader is about to draw, and return whether that draw is to be taken back."""
        extra = self.always or loader in self._started
        self._started.add(loader)
        return extra


def label_of(loader: Any) -> str:
    """Describe a loader so that a later attempt can find it again. Checkpoints hold this text."""
    size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    return f"{type(loader.dataset).__name__} {size} {loader.batch_size} {type(loader.sampler).__name__}"


def take_back_extra_seeds(draws: SeedDraws) -> base.Undo:
    """Put the generator back after the seed that a loader's persistent workers draw anew after a restart.

    They draw it once per process, so a restarted run would draw once more than an uninterrupted one.
    """
    base.require(dataloader, "_BaseDataLoaderIter", "_DatasetKind")
    base.require(dataloader._BaseDataLoaderIter, __init__="self, loader")
    construct = dataloader._BaseDataLoaderIter.__init__

    @functools.wraps(construct)
    def construct_aside(iterator: Any, loader: Any, *more: Any, **options: Any) -> None:
        generator = loader.generator or torch.default_generator
        before = generator.get_state() if loader.persistent_workers and draws.is_extra(loader) else None
        construct(iterator, loader, *more, **options)
        if before is not None:
            generator.set_state(before)

    return base.replace(dataloader._BaseDataLoaderIter, "__init__", construct_aside)


def before_each_pass(before_pass: Callable[[], None]) -> base.Undo:
    """Call a function in this worker before each pass, for which torch has no hook."""
    base.require(dataloader._DatasetKind, create_fetcher="kind, ...")
    create: Any = dataloader._DatasetKind.create_fetcher

    def create_after(*arguments: Any, **options: Any) -> Any:
        before_pass()
        return create(*arguments, **options)

    return base.replace(dataloader._DatasetKind, "create_fetcher", staticmethod(create_after))
