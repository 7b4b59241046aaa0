"""The state that loading a batch changes: random generators, and numbers in the dataset and its transforms.

A worker sends it along with each batch, so that a resume can start the worker from there. If loading changes
anything else, such as a cache or a list of recent samples, the state is not whole, and the pass is replayed.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from resumer.checkpoint.format.encode import GENERATORS
from resumer.snapshot.graph import name_of
from resumer.snapshot.kinds import Kind
from resumer.training.data import reach
from resumer.training.data.inputs import Saved, numbers_of
from resumer.training.state import randomness

_MOST_OBJECTS = 50


class Carried:
    """Reads and sets that state in the process that loads. With `checks`, it finds out whether that is all."""

    def __init__(self, dataset: object, collate: object, *, checks: bool) -> None:
        self._roots = {"dataset": dataset, "collate_fn": collate}
        nodes = reach.graph_of(self._roots).nodes
        own = {name_of(node.path): node.get() for node in nodes if issubclass(node.cls, GENERATORS)}
        self._own_generators = {
            name: one for name, one in own.items() if one not in randomness.GLOBAL.values()
        }
        self._generators = {**own, **randomness.GLOBAL}
        with_numbers = (node for node in nodes if node.kind is Kind.OBJECT and numbers_of(node.get()))
        self._objects = {
            name_of(node.path): node.get() for node in itertools.islice(with_numbers, _MOST_OBJECTS)
        }
        self._rest = self._read_rest() if checks else None
        self._batches = 0
        self._next_check = 1
        self.is_whole = True

    def get(self, *, with_global: bool = True) -> Saved:
        """Return the state. Leave out the global generators if training may draw from them before the next batch."""
        generators = self._generators if with_global else self._own_generators
        numbers = {name: numbers_of(owner) for name, owner in self._objects.items()}
        return {"random": randomness.states(generators), "numbers": numbers}

    def set(self, saved: Saved) -> None:
        randomness.set_states(self._generators, saved["random"])
        for name in saved["numbers"].keys() & self._objects.keys():
            vars(self._objects[name]).update(saved["numbers"][name])

    def loaded(self) -> None:
        """Call it after each batch. Hashing a dataset is slow, so the checks get ever rarer."""
        self._batches += 1
        if self._rest is not None and self.is_whole and self._batches == self._next_check:
            self._next_check *= 4
            self.is_whole = self._read_rest() == self._rest

    def _read_rest(self) -> dict[str, str]:
        carried = {
            f"{name}.{number}" for name, owner in self._objects.items() for number in numbers_of(owner)
        }
        settings = reach.settings(self._roots, but_unsaved=True)
        return {
            name: repr(value)
            for name, value in settings.items()
            if name not in carried and _is_something(value)
        }


def _is_something(value: object) -> bool:
    return value is not None and not (type(value) is list and not value)


@dataclass
class Parcel:
    """A batch on its way from a worker."""

    batch: Any
    worker: int
    state: bytes
    """Pickled, since a tensor would travel through shared memory. It never leaves the rank in this form."""
    is_whole: bool

    def pin_memory(self) -> Parcel:
        self.batch = pin_memory(self.batch)
        return self


class InWorker:
    """Stands in for a loader's `worker_init_fn` and `collate_fn`.

    A worker with an entry in `states` starts from that, and first loads and drops its `unfinished` batches.
    """

    def __init__(
        self, loader: Any, states: dict[int, Saved], unfinished: Sequence[tuple[int, Any]], *, checks: bool
    ) -> None:
        self._script_init: Callable[[int], None] | None = loader.worker_init_fn
        self._script_collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._states = states
        self._unfinished = unfinished
        self._checks = checks

    def start(self, worker: int) -> None:
        if self._script_init:
            self._script_init(worker)
        info: Any = get_worker_info()
        self._worker = worker
        self._carried = Carried(info.dataset, self._script_collate, checks=self._checks and worker == 0)
        if worker in self._states:
            self._carried.set(self._states[worker])
        for indices in (indices for owner, indices in self._unfinished if owner == worker):
            self._script_collate(
                _samples(info.dataset, indices) if self._is_batched else info.dataset[indices]
            )

    def collate(self, samples: Any) -> Parcel:
        batch = self._script_collate(samples)
        carried = self._carried
        carried.loaded()
        state = carried.get()
        state["random"] = {name: _without_tensor(value) for name, value in state["random"].items()}
        return Parcel(batch, self._worker, pickle.dumps(state), carried.is_whole)


def _samples(dataset: Any, indices: Any) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def _without_tensor(state: Any) -> Any:
    return state.numpy() if isinstance(state, torch.Tensor) else state


def unpacked(state: bytes | Saved) -> Saved:
    """Return a parcel's state as `Carried.set` takes it."""
    if not isinstance(state, bytes):
        return state
    saved: Saved = pickle.loads(state)
    for name, value in saved["random"].items():
        if isinstance(value, np.ndarray):
            saved["random"][name] = torch.from_numpy(value.copy())
    return saved
