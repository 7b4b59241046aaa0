"""Remember the script's objects as they were when its loop was entered, find what has changed, and undo that.

`Baseline` lasts for the whole loop. `BoundaryObjects` chooses those of its objects that count at one boundary.
"""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.trees import State
from resumer.snapshot import contents, digests, kinds, scopes
from resumer.snapshot.contents import ABSENT, Scope
from resumer.snapshot.graph import Node, ObjectGraph, digest_of, is_atom, name_of
from resumer.snapshot.kinds import Kind

# A slot is the part of an object that changes as one: one of these, or a dot and the name of an attribute.
CLASS = "class"
ITEMS = "items"
KEYS = "keys"
"""Some of a dict's items. The others are as they were."""
ORDER = "order"
"""The order of a module's parameters, buffers and children."""
ELEMENTS = "elements"
"""The data of a tensor or array."""

SMALL_BYTES = 1024**2
AT_ONCE_BYTES = 64 * 1024**2
"""So much is hashed while training waits. What is larger is checked beside it."""
_BYTES_PER_ITEM = 2000
"""An item of a large container takes as long to hash as so many bytes of an array."""
_IMMUTABLE_CALLABLES = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial)
_LOOKED_INTO = (Kind.OBJECT, Kind.LINK, Kind.ARRAY, Kind.NAMESPACE)


class Change(NamedTuple):
    """One slot of one object that differs from the baseline."""

    node: Node
    slot: str
    values: list[Any]
    """What the slot holds now. It is empty for an attribute that is gone."""


def name_of_slot(path: list[str], slot: str) -> str:
    """Return the slot's name as the script would write it, such as `model.cache`."""
    return name_of([*path, slot] if slot.startswith(".") else path)


class Baseline:
    """The graph of objects at the loop's entry, with a digest of each that is not compared part by part.

    `is_owned` says whether an array's elements are stored under a tracked name. Such an array is not hashed.
    """

    def __init__(self, graph: ObjectGraph, is_owned: Callable[[Any], bool] = lambda _: False) -> None:
        self.graph = graph
        self.always_saved: set[tuple[Node, str]] = set()
        """Slots that count as changed, whatever they hold. Those that a restore has set do."""
        self.replaced: set[Node] = set()
        """Objects that have changed, and cannot be changed back in place. Each of their holders gets a new one."""
        self.counted: dict[object, tuple[set[tuple[Node, str]], list[Node]]] = {}
        """What `BoundaryObjects` has last worked out from the graph, by what it was given."""
        self._costs: dict[Node, int] = {}
        arrays = (node.get() for node in graph.nodes if node.kind is Kind.ARRAY)
        on_devices = digests.of_those_on_devices(itertools.filterfalse(is_owned, arrays))
        for node in graph.nodes:
            value = node.get()
            if node.kind is Kind.NOT_SAVED or (node.kind is Kind.ARRAY and is_owned(value)):
                continue
            node.digest = on_devices.get(id(value)) or digest_of(node, value)
            if node.digest is not None:
                size = digests.size_of(value) if node.kind is Kind.ARRAY and node.bulk is None else 0
                self._costs[node] = size + (node.bulk or 0) * _BYTES_PER_ITEM
        on_host = [node for node in self._costs if getattr(node.get(), "is_cpu", True)]
        on_host.sort(key=self._costs.__getitem__)
        totals = itertools.accumulate(self._costs[node] for node in on_host)
        self.late = {node for node, total in zip(on_host, totals, strict=True) if total > AT_ONCE_BYTES}
        """The objects that a background save hashes beside training."""
        self.large = {node for node, cost in self._costs.items() if cost > SMALL_BYTES or node.bulk}
        """The objects that are too costly to hash at the start of each epoch."""

    def check(self, nodes: Iterable[Node]) -> list[Node]:
        """Hash these objects, and return those that are newly seen to have changed. Any thread may call it."""
        changed = []
        nodes = [
            node for node in nodes if node.digest is not None and (node, ELEMENTS) not in self.always_saved
        ]
        on_devices = digests.of_those_on_devices(node.get() for node in nodes)
        for node in nodes:
            slot = ELEMENTS if node.bulk is None else ITEMS
            value = node.get()
            if value is None or (node, slot) in self.always_saved or node in self.replaced:
                continue
            if (on_devices.get(id(value)) or digest_of(node, value)) == node.digest:
                continue
            changed.append(node)
            if node.kind in (Kind.NATIVE, Kind.TUPLE, Kind.UNSEEN):
                self.replaced.add(node)
            else:
                self.always_saved.add((node, slot))
        return changed

    def hash_all(self, but: Collection[Node]) -> set[int]:
        """Hash all objects but these, and return the ids of the replaced ones. Call it ahead of `changes`."""
        self.check(node for node in self._costs if node not in but)
        self._spread_replaced()
        return {id(node.get()) for node in self.replaced}

    def changes(self, nodes: Collection[Node], is_owned: Callable[[Any], bool] | None) -> list[Change]:
        """Return what has changed in these objects. Without `is_owned`, arrays that were owned at first are skipped."""
        always_saved = collections.defaultdict(set)
        for node, slot in list(self.always_saved):
            always_saved[node].add(slot)
        changes: list[Change] = []
        for node in nodes:
            value = node.get()
            if node.kind not in _LOOKED_INTO or value is None:
                continue
            if node.cls in kinds.CONTAINERS and not (
                value or node.items or node.bulk or node in always_saved
            ):
                continue  # Most are a module's empty dicts of hooks.
            own = list(self._changed_slots(node, value, always_saved.get(node, ())))
            if node.kind is Kind.ARRAY and self._has_new_elements(node, value, own, is_owned):
                own.append(Change(node, ELEMENTS, [value]))
            changes += own
        return changes

    def let_go(self, nodes: Iterable[Node]) -> None:
        """Release those objects that only the graph still holds. Holders come first, so what they held goes too."""
        for node in nodes:
            is_held = type(node.get) is types.FunctionType and not issubclass(node.cls, Scope)
            if is_held and sys.getrefcount(node.get()) <= 2:
                node.get = type(None)

    def _has_new_elements(
        self, node: Node, value: Any, own: list[Change], is_owned: Callable[[Any], bool] | None
    ) -> bool:
        if kinds.is_composite(value) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
            return False
        if node.digest is None:
            return is_owned is not None and not is_owned(value) and not digests.is_constant(value)
        changed = (node, ELEMENTS) in self.always_saved or any(change.slot == ".<form>" for change in own)
        return changed and not (is_owned and is_owned(value))

    def _spread_replaced(self) -> None:
        """Mark each tuple or bound method that holds a replaced object as replaced: it cannot take a new part."""
        if not self.replaced:
            return
        immutable = [
            node for node in self.graph.nodes if node.kind is Kind.TUPLE or node.cls in _IMMUTABLE_CALLABLES
        ]
        while True:
            holders = {node for node in immutable if not self.replaced.isdisjoint(node.children.values())}
            if holders <= self.replaced:
                return
            self.replaced |= holders

    def _changed_slots(self, node: Node, value: Any, always_saved: Collection[str]) -> Iterator[Change]:
        """Yield the changes to one object, in all slots but ELEMENTS."""
        if node in self.replaced:
            return
        if type(value) is not node.cls and node.kind is Kind.OBJECT:
            yield Change(node, CLASS, [type(value)])
        before = node.attributes
        now = dict(contents.attributes(value))
        for name, attribute in now.items():
            was = before.get(name, ABSENT)
            differs = was is not attribute and not self._same(was, attribute)
            if (differs or (always_saved and f".{name}" in always_saved)) and not _is_sharded_parameter(was):
                yield Change(node, f".{name}", [attribute])
        if node.cls is not Scope:
            gone = (name for name in before if name not in now and not _is_sharded_parameter(before[name]))
            yield from (Change(node, f".{name}", []) for name in gone)
        if isinstance(value, torch.nn.Module) and _module_order(now) != _module_order(before):
            yield Change(node, ORDER, _module_order(now))
        if node.bulk is not None:
            if ITEMS in always_saved or (node.kind is not Kind.ARRAY and contents.length(value) != node.bulk):
                self.always_saved.add((node, ITEMS))
                yield Change(node, ITEMS, contents.items(value))
        elif node.items or contents.length(value) or ITEMS in always_saved:
            yield from self._changed_items(node, value, ITEMS in always_saved)

    def _changed_items(self, node: Node, value: Any, whole: bool) -> Iterator[Change]:
        """Yield the change to a container's items. Of a dict that has kept its keys, only new values are taken."""
        before = node.items
        now = contents.items(value)
        is_dict = kinds.of(value).container in kinds.DICTS
        if whole or len(now) < len(before) or not is_dict or not all(map(self._same, before[::2], now[::2])):
            if whole or len(now) != len(before) or not all(map(self._same, before, now)):
                yield Change(node, ITEMS, now)
            return
        pairs = []
        for position in range(0, len(before), 2):
            if not self._same(before[position + 1], now[position + 1]):
                pairs += now[position : position + 2]
        pairs += now[len(before) :]
        if pairs:
            yield Change(node, KEYS, pairs)

    def _same(self, was: Any, now: Any) -> bool:
        """Return whether a place still holds what it did. `was` is an atom or a node."""
        if type(was) is not Node:
            if was is now or type(was) is not type(now) or not is_atom(now):
                return was is now
            return bool(was == now) and (type(now) in (str, bytes) or repr(was) == repr(now))
        if was in self.replaced:
            return False
        if was.get() is now:
            return now is not None
        alike = was.kind is Kind.TUPLE and was.cls is type(now) and was.bulk is None
        return alike and len(was.items) == len(now) and all(map(self._same, was.items, contents.items(now)))


def undo(change: Change) -> None:
    """Give the slot what it had at the loop's entry, if that is still known."""
    node, slot, _ = change
    if slot == ELEMENTS or (slot == ITEMS and node.bulk is not None):
        return
    before: list[Any] = []
    if slot == CLASS:
        before = [node.cls]
    elif slot == ORDER:
        before = _module_order(node.attributes)
    elif slot in (ITEMS, KEYS):
        before = node.items
    elif slot[1:] in node.attributes:
        before = [node.attributes[slot[1:]]]
    if any(type(part) is Node and part.get() is None for part in before):
        return
    values = [part.get() if type(part) is Node else part for part in before]
    apply(Change(node, ITEMS if slot == KEYS else slot, values))


def apply(change: Change) -> None:
    """Write a saved value back into its object. Use `reader.put_elements` for the data of an array."""
    node, slot, values = change
    owner = node.get()
    if slot == CLASS:
        object.__setattr__(owner, "__class__", values[0])
    elif slot == ORDER:
        for part, _, key in (name.partition(":") for name in values):
            members = vars(owner)[part]
            if key in members:
                members[key] = members.pop(key)
    elif slot in (ITEMS, KEYS):
        contents.set_items(owner, values, clear=slot == ITEMS)
    elif values or slot[1:] in contents.attributes(owner):
        contents.set_attribute(owner, slot[1:], values[0] if values else ABSENT)


def _module_order(attributes: dict[str, Any]) -> list[str]:
    return [name for name in attributes if ":" in name]


def _is_sharded_parameter(was: Any) -> bool:
    """Return whether this is the node of a parameter that FSDP shards. It puts whole copies in their place at times."""
    if type(was) is not Node or not issubclass(was.cls, torch.Tensor):
        return False
    return was.kind is Kind.NOT_SAVED or (
        was.step.startswith("._parameters:") and sharded.is_dtensor(was.get())
    )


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
        self.graph = graph = baseline.graph
        self._ignored = ignored
        self.inner = {
            name: Node(scope, None, name) for name, scope in running.items() if name not in graph.roots
        }
        """Functions that the loop has called. All their variables are new."""
        loaders = frozenset(filter(None, map(graph.node_of, self_saving)))
        key = frozenset(ignored), loaders
        if key not in baseline.counted:
            baseline.counted = {key: _counted(graph, ignored, loaders)}
        self._ignored_slots, self.nodes = baseline.counted[key]

    def find(self, path: Sequence[str]) -> Node | None:
        """Return the node at a path, or None if there is none or its object is gone."""
        node = self.inner.get(path[0]) or self.graph.find(path)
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
    graph: ObjectGraph, ignored: Iterable[str], loaders: Iterable[Node]
) -> tuple[set[tuple[Node, str]], list[Node]]:
    """Return the slots that are ignored, and the nodes that are neither behind those nor inside these loaders."""
    slots: set[tuple[Node, str]] = set()
    for name in ignored:
        slots.update(scopes.resolve(graph, name))
    hidden = {node.children[step] for node, step in slots if step in node.children}
    counted = set(graph.nodes)
    if hidden:
        counted = set().union(*(root.below(hidden.__contains__) for root in graph.roots.values()))
    for loader in loaders:
        counted -= {node for node in loader.below(_is_scripts) if not _is_scripts(node)}
    return slots, [node for node in graph.nodes if node in counted]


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
