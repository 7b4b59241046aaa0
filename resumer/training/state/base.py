"""What every kind of named object has in common: one interface to save and restore it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from resumer.checkpoint.format.encode import State
from resumer.training.state.changes import contents
from resumer.training.state.changes.reader import KEEP, holds_keep, refill, with_live


class Adapter:
    """Anything with `state_dict` and `load_state_dict`. Subclasses serve other kinds of object."""

    is_standard = False
    """Whether its `state_dict` is torch's own."""
    is_split_by_rank = False
    """Whether it fits only the world size that saved it."""
    is_flat = False
    """Whether a library keeps it in flat buffers. Nothing can be imported into those, nor their gradients stored."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.target = target

    def get(self) -> Any:
        return self.target.state_dict()

    def set(self, value: Any) -> None:
        """The lists and tensors that the object holds stay the ones that they are: others may refer to them."""
        before = dict(contents.attributes(self.target))
        self.target.load_state_dict(value)
        for name, new in list(contents.attributes(self.target).items()):
            if name in before and (filled := refill(before[name], new)) is not new:
                contents.set_attribute(self.target, name, filled)

    def restore(self, value: Any) -> None:
        """From a checkpoint, where KEEP stands for what could not be stored."""
        if value is not self.target and value is not KEEP:
            self.set(with_live(value, self.get()) if holds_keep(value) else value)

    def classify(self, state: State, added: Iterable[str]) -> None:
        """Say what may be assumed of the tensors that `get` returned."""

    def managed(self) -> list[Any]:
        """The objects that only this adapter may look into."""
        return []

    def parts(self) -> Iterator[Adapter]:
        """This adapter, and those of the objects inside its target."""
        yield self


def has_state(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))
