"""What every kind of tracked object has in common: one interface to save and restore it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from resumer.checkpoint.format.encode import State

Structure = dict[str, Any]
"""Facts about an object that its `state_dict` leaves out, such as which parameters are frozen."""


@dataclass(frozen=True)
class Guide:
    """What a checkpoint says about putting state back, beyond the values. The default says nothing, as in format 1."""

    kept: Collection[str] | None = None
    """The paths at which the script still had the object that it began with. Those are restored in place, so that
    its other names for them stay good. Any other may be in use elsewhere, and is replaced."""
    original: Mapping[str, Structure] = field(default_factory=dict)
    """Each object's structure as the script built it."""
    changed: Mapping[str, Structure] | None = None
    """How that had changed by the save."""
    groups: Mapping[str, int] = field(default_factory=dict)
    """Ahead of the code at an epoch's start, which may add one: how many parameter groups each optimizer had."""
    parameters: Callable[[], Mapping[str, torch.Tensor]] = dict
    incomplete: set[str] = field(default_factory=set)
    """Adapters add their name if they have to be restored again."""

    def was_replaced(self, path: str) -> bool:
        return self.kept is not None and path not in self.kept

    def changes(self, name: str) -> Structure:
        return (self.changed or {}).get(name, {})


class Adapter:
    """Anything with `state_dict` and `load_state_dict`. Subclasses serve other kinds of object."""

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target

    def get(self) -> Any:
        return self.target.state_dict()

    def set(self, value: Any) -> None:
        self.target.load_state_dict(value)

    def restore(self, value: Any, guide: Guide) -> None:
        self.set(value)

    def classify(self, state: State, added: Iterable[str]) -> None:
        """Say what may be assumed of the tensors that `get` returned."""

    def parts(self) -> Iterator[Adapter]:
        """This adapter, and those of the objects inside its target."""
        yield self

    def holdings(self) -> Iterator[tuple[str, Any]]:
        """The objects that could be restored in place, by their path in the state."""
        return iter(())

    def structure(self) -> Structure:
        return {}

    def restructure(self, guide: Guide) -> None:
        """Put back the structure that does not depend on the values."""


def has_state(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def find_class(base: type, name: str) -> Any:
    """A subclass that exists already. A checkpoint never causes an import."""
    todo: list[Any] = [base]
    seen: set[int] = set()
    while todo:
        if class_name(cls := todo.pop()) == name:
            return cls
        new: list[Any] = [each for each in list[Any](type.__subclasses__(cls)) if id(each) not in seen]
        seen.update(map(id, new))
        todo += new
    return None
