"""The loops and trainers of a script that resumer has ported by itself."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from typing import Any

from resumer.integrations.lightning import packages
from resumer.training import start as runs
from resumer.training.data.base import Counting
from resumer.training.extensions import is_a
from resumer.training.run import Run

_ENDLESS = range(2**53)


def epochs(numbers: Any) -> Any:
    return _inside_bar(numbers, lambda inner: _run().epochs(_range(inner)))


def steps(numbers: Any) -> Any:
    return _inside_bar(numbers, lambda inner: _run().steps(_range(inner)))


def batches(loader: Any) -> Any:
    return _inside_bar(loader, _run().batches)


def items(iterable: Any) -> Any:
    """A loop over folds, phases or the like, which holds another."""
    return _inside_bar(
        iterable, lambda inner: _run()._loops.one_pass("items", _run()._state.data.source_for(inner))
    )


def epochs_while(condition: Callable[[], object]) -> Any:
    return _run()._loops.epochs(_ENDLESS, condition)


def steps_while(condition: Callable[[], object]) -> Any:
    return _run()._loops.one_pass("steps", Counting(_ENDLESS, condition))


def trainer(theirs: Any) -> Any:
    """Lightning's or Transformers', with the adapter attached."""
    if vars(theirs).setdefault("_has_resumer", mark := object()) is not mark:
        return theirs
    if hasattr(theirs, "fit_loop"):
        packages.of(theirs)  # It refuses one that the callback could not follow.
        theirs.callbacks.insert(0, importlib.import_module("resumer.lightning").Resumer(reseed=False))
    else:
        importlib.import_module("resumer.transformers").attach(theirs, reseed=False)
    return theirs


def _run() -> Run:
    run = runs.current() or runs.start(reseed=False, join_group=False)
    run._state.changes.keeps_numbers = True
    return run


def _inside_bar(iterable: Any, wrap: Callable[[Any], Any]) -> Any:
    """A progress bar stays outside, so that it goes on to show the progress."""
    if not is_a(iterable, "tqdm"):
        return wrap(iterable)
    iterable.iterable = wrap(vars(iterable).setdefault("_before_resumer", iterable.iterable))
    return iterable


def _range(numbers: Any) -> Any:
    if isinstance(numbers, itertools.count):
        first = next(numbers)
        return range(first, _ENDLESS.stop, next(numbers) - first)
    return numbers
