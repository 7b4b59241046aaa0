"""Look at the script's objects at one boundary: which of them count, and which have changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.encode import State
from resumer.snapshot import kinds, scopes
from resumer.snapshot.baseline import Baseline, Change, name_of_slot
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import Node, ObjectGraph
from resumer.snapshot.kinds import Kind


class BoundaryObjects:
    """The script's objects that a save or a restore at this boundary has to deal with.

    Those are the baseline's objects and the variables of functions that the loop has called, less what the job
    ignores and what a loader saves itself. It is valid only while the frames of `running` stand still.
    """

    def __init__(
        self,
        baseline: Baseline,
        running: Mapping[str, Scope],
        ignored: Collection[str],
        self_saving: Iterable[Any],
    ) -> None:
        """Choose the objects. `self_saving` are the loaders that save their own position."""
        self.baseline = baseline
        self.index = index = baseline.index
        self._ignored = ignored
        self.inner = {
            name: Node(scope, None, name) for name, scope in running.items() if name not in index.roots
        }
        """Functions that the loop has called. All their variables are new."""
        loaders = frozenset(filter(None, map(index.node_of, self_saving)))
        key = frozenset(ignored), loaders
        if key not in baseline.counted:
            baseline.counted = {key: _counted(index, ignored, loaders)}
        self._ignored_slots, self.nodes = baseline.counted[key]

    def find(self, path: Sequence[str]) -> Node | None:
        """Return the node at a path, or None if there is none or its object is gone."""
        node = self.inner.get(path[0]) or self.index.find(path)
        return node if node and node.get() is not None else None

    def is_ignored(self, node: Node, slot: str) -> bool:
        """Return whether the job's `ignore` covers this slot."""
        if not self._ignored:
            return False
        if (node, slot) in self._ignored_slots:
            return True
        return scopes.covers(self._ignored, name_of_slot(node.path, slot))

    def changes(
        self, is_owned: Callable[[Any], bool] | None, among: list[Node] | None = None
    ) -> list[Change]:
        """Return all changes since the loop's entry that are not ignored. `Baseline.changes` explains `is_owned`."""
        changes = self.baseline.changes([*self.inner.values(), *(among or self.nodes)], is_owned)
        return [change for change in changes if not self.is_ignored(change.node, change.slot)]


def _counted(
    index: ObjectGraph, ignored: Iterable[str], loaders: Iterable[Node]
) -> tuple[set[tuple[Node, str]], list[Node]]:
    """Return the slots that are ignored, and the nodes that are neither behind those nor inside these loaders."""
    slots: set[tuple[Node, str]] = set()
    for name in ignored:
        slots.update(scopes.resolve(index, name))
    hidden = {node.children[step] for node, step in slots if step in node.children}
    counted = set(index.nodes)
    if hidden:
        counted = set().union(*(root.below(hidden.__contains__) for root in index.roots.values()))
    for loader in loaders:
        counted -= {node for node in loader.below(_is_scripts) if not _is_scripts(node)}
    return slots, [node for node in index.nodes if node in counted]


def _is_scripts(node: Node) -> bool:
    """Return whether an object belongs to the script, so that a library's loader only refers to it."""
    shared = node.kind is Kind.NAMESPACE or issubclass(node.cls, (torch.nn.Module, *kinds.GENERATORS))
    return shared or kinds.of_class(node.cls).of_script


def owned_by(state: State) -> Callable[[Any], bool]:
    """Return a test of whether an array's elements are in this state, and are read back in place from there."""
    tensors = map(state.tensors.__getitem__, state.writable & state.tensors.keys())
    places = set(map(_place, tensors)) - {None}
    return lambda array: _place(array) in places


def _place(array: Any) -> tuple[int, int] | None:
    """Return an array's address and size, or None if it has no plain memory."""
    if isinstance(array, np.ndarray):
        return (array.ctypes.data, array.nbytes) if array.flags.c_contiguous else None
    if type(array) not in (torch.Tensor, torch.nn.Parameter):
        if sharded.is_dtensor(array):
            return _place(sharded.local(array))
        if (
            torch.nn.parameter.is_lazy(array)
            or type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            return None
    return (array.data_ptr(), array.nbytes) if array.layout == torch.strided and not array.is_nested else None
