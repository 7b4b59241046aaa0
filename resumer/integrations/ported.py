"""The loops and trainers of a script that resumer has ported by itself."""

from __future__ import annotations

import importlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from resumer.integrations.lightning import packages
from resumer.patches import tracker_calls
from resumer.porting import port
from resumer.training import start as runs
from resumer.training.data.base import Counting
from resumer.training.extensions import is_a
from resumer.training.loop.outermost import Phase
from resumer.training.records import metrics
from resumer.training.run import Run

_ENDLESS = range(2**53)


def epochs(iterable: Any) -> Any:
    """Hold a loop that has others inside it."""

    def hold(inner: Any) -> Any:
        numbers = _range(inner)
        if isinstance(numbers, range) and numbers.start >= 0 and numbers.step > 0:
            return _run().epochs(numbers)
        return _items(numbers)

    return _held(iterable, hold)


def items(iterable: Any) -> Any:
    """Hold a loop that has others inside it, and does not count."""
    return _held(iterable, _items)


def steps(iterable: Any) -> Any:
    """Hold a loop whose iterations are steps."""

    def hold(inner: Any) -> Any:
        numbers = _range(inner)
        return _run().steps(numbers) if isinstance(numbers, range) else _run().batches(inner)

    return _held(iterable, hold)


def batches(loader: Any) -> Any:
    """Hold a loop whose iterations are steps, and which does not count."""
    return _held(loader, lambda inner: _run().batches(inner))


def epochs_while(condition: Callable[[], object]) -> Any:
    if not _is_held():
        return _while(condition)
    return _run()._loops.epochs(_ENDLESS, condition)


def steps_while(condition: Callable[[], object]) -> Any:
    if not _is_held():
        return _while(condition)
    return _run()._loops.one_pass("steps", Counting(_ENDLESS, condition))


class Enumerate:
    """An `enumerate` that does not begin its iterable's pass until it is asked for an item."""

    def __init__(self, iterable: Any, start: int = 0) -> None:
        self.iterable = iterable
        self.start = start
        self._begun: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._begun or enumerate(self.iterable, self.start)

    def __next__(self) -> Any:
        self._begun = iter(self)
        return next(self._begun)


def trainer(theirs: Any) -> Any:
    """Return a trainer of Lightning or Transformers, with the adapter attached."""
    if hasattr(theirs, "fit_loop"):
        packages.of(theirs)  # It refuses one that the callback could not follow.
        callback = importlib.import_module("resumer.lightning").Resumer
        if not any(isinstance(other, callback) for other in theirs.callbacks):
            theirs.callbacks.insert(0, callback(reseed=False))
    elif "_run_epoch" not in vars(theirs):
        importlib.import_module("resumer.transformers").attach(theirs, reseed=False)
    return theirs


def followed(theirs: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """Attach the adapter to a trainer whose `fit` or `train` is being called, and return what to call instead."""
    _connect()
    is_new = "_run_epoch" not in vars(theirs)
    trainer(theirs)
    if hasattr(theirs, "fit_loop") or not is_new:
        return method
    from resumer.integrations.transformers import checking_resume

    return checking_resume(method)


def _is_held() -> bool:
    return port.current is None or port.current.holds()


def _held(iterable: Any, hold: Callable[[Any], Any]) -> Any:
    return _inside_wrappers(iterable, hold) if _is_held() else iterable


def _inside_wrappers(iterable: Any, hold: Callable[[Any], Any]) -> Any:
    """Hold what is inside a progress bar and an `enumerate`, so that those go on to show and count the progress."""
    if isinstance(iterable, Enumerate):
        return Enumerate(_inside_wrappers(iterable.iterable, hold), iterable.start)
    if not is_a(iterable, "tqdm"):
        return hold(iterable)
    inner = vars(iterable).setdefault("_before_resumer", iterable.iterable)
    iterable.iterable = _inside_wrappers(inner, hold)
    return iterable


def _items(iterable: Any) -> Any:
    return _run()._loops.one_pass("items", _run()._state.data.source_for(iterable))


def _while(condition: Callable[[], object]) -> Iterator[object]:
    return iter(lambda: bool(condition()), False)


def _range(numbers: Any) -> Any:
    """Return an `itertools.count` of whole numbers as a range, and anything else as it is."""
    if not isinstance(numbers, itertools.count) or "." in repr(numbers):
        return numbers
    first = next(numbers)
    step = next(numbers) - first
    return range(first, _ENDLESS.stop, step) if step > 0 else itertools.count(first, step)


def _run() -> Run:
    _connect()
    run = runs.current() or runs.start(reseed=False, join_group=False)
    run._state.changes.is_ported = True
    return run


def _connect() -> None:
    """Let the port see where the run is, and have the run record what the script gives to a tracker."""
    if port.current and port.current.training is None:
        port.current.training = _Training()
        tracker_calls.on_values = _log


def _log(values: Mapping[str, Any]) -> None:
    run = runs.current()
    if run and threading.current_thread() is threading.main_thread():
        numbers = metrics.numbers_among(values)
        if numbers:
            run.log(**numbers)


class _Training:
    """Implements `port.Training`."""

    def is_inside(self) -> bool:
        run = runs.current()
        if run:
            run._loops.close_left()
        return run is not None and run._loop.is_inside

    def expects_step(self) -> bool:
        run = runs.current()
        return run is not None and (run._loop.phase is Phase.ITERATION or run._loop.is_stopped)

    def flush(self) -> None:
        run = runs.current()
        if run:
            run._loop.reporter.flush(wait=True)
