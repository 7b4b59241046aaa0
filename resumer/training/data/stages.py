"""The stages of a data pipeline: the loaders, datasets and filters that a loader is made of, and their counters.

A stage such as WebDataset's `detshuffle` counts its passes, and shuffles by that count.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset

from resumer.training import extensions
from resumer.training.data.pass_start import as_built, is_torchs

Counters = dict[str, dict[str, int]]

_DEPTH = 5
_LONGEST_LIST = 256


def find(loader: object) -> dict[str, Any]:
    """Return the stages by their paths from the loader, which is the first."""
    by_id: dict[int, tuple[str, Any]] = {}
    layer = [("loader", loader)]
    for _ in range(_DEPTH):
        new = {
            id(stage): (path, stage) for path, stage in layer if id(stage) not in by_id and _is_open(stage)
        }
        by_id |= new
        layer = []
        for path, stage in new.values():
            if _yields_data(stage):
                layer += _inside(path, stage)
    return dict(by_id.values())


def _is_open(stage: object) -> bool:
    """Return whether resumer may read and set the stage's attributes. A library's stream keeps its own state."""
    plain = type(getattr(stage, "__dict__", None)) is dict and hasattr(stage, "__weakref__")
    return plain and extensions.exact_state.ask(stage) is None


def _yields_data(value: object) -> bool:
    """Return whether it is a dataset or another iterable. An iterator does not count: it belongs to one pass."""
    return isinstance(value, Dataset) or (isinstance(value, Iterable) and not isinstance(value, Iterator))


def _inside(path: str, stage: object) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that may be stages themselves, and the items of short lists, with their paths."""
    for name, value in vars(stage).items():
        if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST:
            yield from ((f"{path}.{name}.{number}", item) for number, item in enumerate(value))
        elif _yields_data(value):
            yield f"{path}.{name}", value


def restore(stages: Mapping[str, Any], counters: Counters) -> None:
    """Set the saved counters, having first noted what each stage was built with."""
    for path in counters.keys() & stages.keys():
        as_built(stages[path], _numbers)
        vars(stages[path]).update(counters[path])


def counters(stages: Mapping[str, Any]) -> Counters:
    """Return the whole numbers that have changed since each stage was first seen."""
    by_path: Counters = {}
    for path, stage in stages.items():
        first = {} if is_torchs(stage) else as_built(stage, _numbers)
        changed = {name: now for name, now in _numbers(stage).items() if now != first.get(name, now)}
        if changed:
            by_path[path] = changed
    return by_path


@contextlib.contextmanager
def preserved(stages: Mapping[str, Any]) -> Iterator[None]:
    """Put the counters back after the block."""
    before = [(stage, _numbers(stage)) for stage in stages.values() if not is_torchs(stage)]
    yield
    for stage, numbers in before:
        now = _numbers(stage)
        vars(stage).update({name: was for name, was in numbers.items() if now.get(name, was) != was})


def _numbers(stage: object) -> dict[str, int]:
    """Return the stage's whole numbers, with those of its classes, since a counter may begin as one of those."""
    numbers = {}
    for owner in (*reversed(type(stage).__mro__), stage):
        numbers.update({name: value for name, value in vars(owner).items() if type(value) is int})
    return numbers
