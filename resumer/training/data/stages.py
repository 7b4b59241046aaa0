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

_DEPTH, _LONGEST_LIST = 5, 256


def find(loader: object) -> dict[str, Any]:
    """By their paths from the loader, which is the first."""
    found: dict[int, tuple[str, Any]] = {}
    layer = [("loader", loader)]
    for _ in range(_DEPTH):
        new = {id(each): (path, each) for path, each in layer if id(each) not in found and _is_open(each)}
        found |= new
        layer = [inner for path, each in new.values() if _yields_data(each) for inner in _inside(path, each)]
    return dict(found.values())


def _is_open(stage: object) -> bool:
    """The state of a library's stream is its own affair."""
    plain = type(getattr(stage, "__dict__", None)) is dict and hasattr(stage, "__weakref__")
    return plain and extensions.exact_state.ask(stage) is None


def _yields_data(value: object) -> bool:
    """An iterator belongs to one pass."""
    return isinstance(value, Dataset) or (isinstance(value, Iterable) and not isinstance(value, Iterator))


def _inside(path: str, stage: object) -> Iterator[tuple[str, Any]]:
    for name, value in vars(stage).items():
        if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST:
            yield from ((f"{path}.{name}.{number}", each) for number, each in enumerate(value))
        elif _yields_data(value):
            yield f"{path}.{name}", value


def restore(stages: Mapping[str, Any], counters: Counters) -> None:
    for path in counters.keys() & stages.keys():
        as_built(stages[path], _numbers)
        vars(stages[path]).update(counters[path])


def counters(stages: Mapping[str, Any]) -> Counters:
    """The whole numbers that have changed since each stage was first seen."""
    found: Counters = {}
    for path, stage in stages.items():
        first = {} if is_torchs(stage) else as_built(stage, _numbers)
        if changed := {name: now for name, now in _numbers(stage).items() if now != first.get(name, now)}:
            found[path] = changed
    return found


@contextlib.contextmanager
def preserved(stages: Mapping[str, Any]) -> Iterator[None]:
    """Put the counters back after the block."""
    before = [(stage, _numbers(stage)) for stage in stages.values() if not is_torchs(stage)]
    yield
    for stage, numbers in before:
        now = _numbers(stage)
        vars(stage).update({name: was for name, was in numbers.items() if now.get(name, was) != was})


def _numbers(stage: object) -> dict[str, int]:
    """A counter may begin as an attribute of the class."""
    owners = (*reversed(type(stage).__mro__), stage)
    return {name: value for owner in owners for name, value in vars(owner).items() if type(value) is int}
