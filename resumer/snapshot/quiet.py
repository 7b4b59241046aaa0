"""See in a few calls that most of a graph is as it was at the last look. A model's modules and their hooks mostly are.

It goes by addresses, so once in a long while it may miss a change. That is good enough for a snapshot, which only code
that runs again will read. A save looks at every object.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch

from resumer.cpython import garbage
from resumer.snapshot import kinds
from resumer.snapshot.baseline import Change
from resumer.snapshot.graph import Node, is_atom
from resumer.snapshot.kinds import Kind

_PARTS = operator.attrgetter("__dict__", "_parameters", "_buffers", "_modules")
_FORM = operator.attrgetter("requires_grad", "shape", "dtype", "_backward_hooks")


class QuietNodes:
    """The modules, parameters and containers in which the loop has changed nothing but `training`."""

    def __init__(self, nodes: Collection[Node], changes: Iterable[Change]) -> None:
        changed = {change.node for change in changes if change.slot != ".training"}
        self._modules: list[Node] = []
        self._parameters: list[Node] = []
        self._containers: list[Node] = []
        self.others: list[Node] = []
        """All that have to be looked at one by one."""
        for node in nodes:
            if node.kind in (Kind.TUPLE, Kind.NOT_SAVED) or node.get() is None:
                continue
            if node in changed or node.digest is not None:
                self.others.append(node)
            elif node.cls in kinds.CONTAINERS:
                self._containers.append(node)
            elif node.cls is torch.nn.Parameter:
                self._parameters.append(node)
            elif issubclass(node.cls, torch.nn.Module) and "_parameters" in vars(node.get()):
                self._modules.append(node)
            else:
                self.others.append(node)
        self._atoms = list(filter(is_atom, gc.get_referents(*self._holders())))
        """Kept alive, so that no new number can get the address of an old one."""
        self._signature = self._read()

    def are_unchanged(self) -> bool:
        return self._signature is not None and self._read() == self._signature

    def _holders(self) -> list[Any]:
        holders = [node.get() for node in self._containers]
        for node in self._modules:
            holders += _PARTS(node.get())
        return holders

    def _read(self) -> tuple[bytes, list[int], list[Any]] | None:
        try:
            holders = self._holders()
            forms = [_FORM(node.get()) for node in self._parameters]
            return garbage.addresses(gc.get_referents(*holders)), list(map(len, holders)), forms
        except (AttributeError, TypeError):  # One of them is gone.
            return None
