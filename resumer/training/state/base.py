"""The one interface through which every kind of tracked object is saved and restored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.trees import State
from resumer.snapshot import contents, digests
from resumer.snapshot.graph import is_atom
from resumer.snapshot.reader import NOT_STORED, holds_not_stored, merge_state_dict, refill


class Adapter:
    """Saves and restores anything with `state_dict` and `load_state_dict`. Subclasses serve other kinds of object."""

    is_standard = False
    """True if its `state_dict` is torch's own."""
    is_split_by_rank = False
    """True if its state fits only the world size that saved it."""
    is_flat = False
    """True if a library keeps it in flat buffers. Nothing can be imported into those, nor their gradients stored."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.target = target

    def get(self) -> Any:
        """Return the object's state, which may share memory with it."""
        return self.target.state_dict()

    def set(self, value: Any) -> None:
        """Load a state. The lists and tensors that the object holds stay the same ones: others may refer to them."""
        before = dict(contents.attributes(self.target))
        self.target.load_state_dict(value)
        for name, new in list(contents.attributes(self.target).items()):
            filled = refill(before[name], new) if name in before else new
            if filled is not new:
                contents.set_attribute(self.target, name, filled)

    def restore(self, value: Any) -> None:
        """Load a state from a checkpoint, where NOT_STORED stands for what could not be stored."""
        if value is self.target or value is NOT_STORED:
            return
        if holds_not_stored(value):
            value = merge_state_dict(value, self.get())
        try:
            self.set(value)
        except Exception:
            # Some objects cannot load what they save. The table of objects may have restored them all the same.
            if not is_same_state(self.get(), value):
                raise

    def classify(self, state: State, added: Iterable[str]) -> None:
        """Note in `state` what may be assumed of the tensors that `get` returned. `added` has their names."""

    def managed(self) -> list[Any]:
        """Return the objects that only this adapter may look into."""
        return []

    def parts(self) -> Iterator[Adapter]:
        """Yield this adapter, and those of the objects inside its target."""
        yield self


def is_same_state(live: Any, saved: Any) -> bool:
    """Return whether two state dicts have the same bits."""
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        return _is_same_tensor(sharded.local(live), sharded.local(saved))
    if isinstance(live, Mapping) and isinstance(saved, Mapping):
        return live.keys() == saved.keys() and all(is_same_state(live[key], saved[key]) for key in live)
    if isinstance(live, (list, tuple)) and isinstance(saved, (list, tuple)):
        return len(live) == len(saved) and all(map(is_same_state, live, saved))
    return live is saved or (is_atom(live) and type(live) is type(saved) and bool(live == saved))


def _is_same_tensor(live: torch.Tensor, saved: torch.Tensor) -> bool:
    if (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return False
    if not digests.size_of(live) or not digests.size_of(saved):
        return not live.numel()
    if live.is_set_to(saved):
        return True
    return digests.of_array(live) == digests.of_array(saved.to(live.device))


def has_state(value: object) -> bool:
    """Return whether this is an instance with `state_dict` and `load_state_dict`."""
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))
