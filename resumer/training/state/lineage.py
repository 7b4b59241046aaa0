"""Follow how tracked objects change between the start of a loop and a save.

A restore happens twice: at the start of the loop, and again at the start of the saved pass. So a checkpoint says,
for both moments, which objects were still in place when it was saved.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from resumer.training.state import adapters
from resumer.training.state.base import Adapter, Guide, Structure
from resumer.training.state.registry import Registry


def _reference(value: Any) -> Callable[[], Any]:
    """A tensor that the script lets go of must not stay alive."""
    return weakref.ref(value) if isinstance(value, (torch.Tensor, np.ndarray)) else lambda: value


class Lineage:
    """For one rank, on the training thread."""

    def __init__(self, tracked: Registry) -> None:
        self._tracked = tracked
        self._held: dict[str, dict[str, Callable[[], Any]]] = {"loop": {}, "pass": {}}
        self._original: dict[str, Structure] = {}
        self._groups: dict[str, int] = {}

    def note(self, moment: str) -> None:
        """At the start of a "loop" or a "pass", ahead of any restore."""
        self._held[moment] = {path: _reference(value) for path, value in self._holdings()}
        for part in self._tracked.parts():
            if part.name not in self._original:
                self._original[part.name] = part.structure()

    def note_epoch(self) -> None:
        optimizers = (each for each in self._tracked.parts() if isinstance(each, adapters.Optimizer))
        self._groups = {each.name: each.structure()["groups"] for each in optimizers}

    def get(self, *, in_pass: bool) -> dict[str, Any]:
        now = list(self._holdings())
        kept = {
            moment: [path for path, value in now if path in held and held[path]() is value]
            for moment, held in self._held.items()
            if in_pass or moment == "loop"
        }
        changed = {part.name: changes for part in self._tracked.parts() if (changes := self.changes(part))}
        return {"kept": kept, "changed": changed, "groups": self._groups if in_pass else {}}

    def guide(self, saved: dict[str, Any] | None, moment: str, *, last: bool) -> Guide:
        """`saved` is what `get` gave."""
        if saved is None:
            return Guide()
        kept = set(saved["kept"].get(moment, saved["kept"]["loop"]))
        groups = saved["groups"] if moment == "loop" and not last else {}
        return Guide(kept, self._original, saved["changed"], groups, self._tracked.parameters)

    def _holdings(self) -> Iterable[tuple[str, Any]]:
        return (pair for adapter in self._tracked.all.values() for pair in adapter.holdings())

    def changes(self, part: Adapter) -> Structure:
        """How its structure differs from that with which the script built it."""
        original = self._original.get(part.name, {})
        changes = {key: value for key, value in part.structure().items() if original.get(key, value) != value}
        if isinstance(part, adapters.Optimizer) and "groups" in changes:
            names = {id(parameter): name for name, parameter in self._tracked.parameters().items()}
            added = part.inner.param_groups[original["groups"] :]
            changes["added"] = [[names[id(parameter)] for parameter in group["params"]] for group in added]
        return changes
