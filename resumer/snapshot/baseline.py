"""The script's objects as they were when its loop was entered, what has changed in them, and the way back."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from resumer.checkpoint.format import sharded
from resumer.snapshot import contents, digests, kinds
from resumer.snapshot.contents import ABSENT, Scope
from resumer.snapshot.graph import Node, ObjectGraph, digest_of, is_atom, name_of
from resumer.snapshot.kinds import Kind

# A slot is one of these, or a dot and the name of an attribute.
CLASS = "class"
ITEMS = "items"
KEYS = "keys"
"""Some of a dict's items. The others are as they were."""
ORDER = "order"
"""Of a module's parameters, buffers and children."""
ELEMENTS = "elements"

SMALL_BYTES = 1024**2
AT_ONCE_BYTES = 64 * 1024**2
"""So much is hashed while training waits. What is larger is checked beside it."""
_BYTES_PER_ITEM = 2000
"""An item of a large container takes as long to hash as so many bytes of an array."""
_FIXED = (types.MethodType, types.BuiltinMethodType, functools.partial)
_LOOKED_INTO = (Kind.OBJECT, Kind.LINK, Kind.ARRAY, Kind.NAMESPACE)


class Change(NamedTuple):
    node: Node
    slot: str
    values: list[Any]
    """What the slot holds now. None for an attribute that is gone."""


def name_of_slot(path: list[str], slot: str) -> str:
    return name_of([*path, slot] if slot.startswith(".") else path)


class Baseline:
    """`is_owned` says whether an array's elements are stored under a name."""

    def __init__(self, index: ObjectGraph, is_owned: Callable[[Any], bool]) -> None:
        self.index = index
        self.always_saved: set[tuple[Node, str]] = set()
        """Slots that count as changed, whatever they hold. Those that a restore has set do."""
        self.replaced: set[Node] = set()
        """Objects that have changed, and cannot be changed back in place. Each of their holders gets a new one."""
        self._costs: dict[Node, int] = {}
        arrays = (node.get() for node in index.nodes if node.kind is Kind.ARRAY)
        on_devices = digests.of_those_on_devices(itertools.filterfalse(is_owned, arrays))
        for node in index.nodes:
            value = node.get()
            if node.kind is Kind.NOT_SAVED or (node.kind is Kind.ARRAY and is_owned(value)):
                continue
            node.digest = on_devices.get(id(value)) or digest_of(node, value)
            if node.digest is not None:
                size = digests.size_of(value) if node.kind is Kind.ARRAY and node.bulk is None else 0
                self._costs[node] = size + (node.bulk or 0) * _BYTES_PER_ITEM
        on_host = sorted(
            (each for each in self._costs if getattr(each.get(), "is_cpu", True)), key=self._cost
        )
        totals = itertools.accumulate(map(self._cost, on_host))
        self.late = {node for node, total in zip(on_host, totals, strict=True) if total > AT_ONCE_BYTES}
        self.large = {node for node, cost in self._costs.items() if cost > SMALL_BYTES or node.bulk}

    def _cost(self, node: Node) -> int:
        return self._costs[node]

    def check(self, nodes: Iterable[Node]) -> list[Node]:
        """Hash these objects. Returns those that are newly seen to have changed. Any thread may call it."""
        found = []
        nodes = [
            node for node in nodes if node.digest is not None and (node, ELEMENTS) not in self.always_saved
        ]
        on_devices = digests.of_those_on_devices(node.get() for node in nodes)
        for node in nodes:
            slot = ELEMENTS if node.bulk is None else ITEMS
            if (node, slot) in self.always_saved or (value := node.get()) is None:
                continue
            if (
                node not in self.replaced
                and (on_devices.get(id(value)) or digest_of(node, value)) != node.digest
            ):
                found.append(node)
                if node.kind in (Kind.NATIVE, Kind.TUPLE, Kind.UNSEEN):
                    self.replaced.add(node)
                else:
                    self.always_saved.add((node, slot))
        return found

    def hash_all(self, but: Collection[Node]) -> set[int]:
        """Call this ahead of `changes`. Returns the ids of the replaced objects."""
        self.check(node for node in self._costs if node not in but)
        self._spread_replaced()
        return {id(node.get()) for node in self.replaced}

    def changes(self, nodes: Collection[Node], is_owned: Callable[[Any], bool] | None) -> list[Change]:
        """Without `is_owned`, the arrays are left out that were owned at first."""
        always_saved = collections.defaultdict(set)
        for node, slot in list(self.always_saved):
            always_saved[node].add(slot)
        found: list[Change] = []
        for node in nodes:
            if node.kind not in _LOOKED_INTO or (value := node.get()) is None:
                continue
            if node.cls in kinds.CONTAINERS and not (
                value or node.items or node.bulk or node in always_saved
            ):
                continue  # Most are a module's empty dicts of hooks.
            own = list(self._of(node, value, always_saved.get(node, ())))
            if node.kind is Kind.ARRAY and self._has_new_elements(node, value, own, is_owned):
                own.append(Change(node, ELEMENTS, [value]))
            found += own
        return found

    def let_go(self) -> None:
        """Of the objects that the script has let go of. Holders come first, so what they held goes too."""
        for node in self.index.nodes:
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
        changed = (node, ELEMENTS) in self.always_saved or any(each.slot == ".<form>" for each in own)
        return changed and not (is_owned and is_owned(value))

    def _spread_replaced(self) -> None:
        """A tuple or a bound method cannot take a new part."""
        if not self.replaced:
            return
        fixed = [each for each in self.index.nodes if each.kind is Kind.TUPLE or each.cls in _FIXED]
        while (
            new := {each for each in fixed if not self.replaced.isdisjoint(each.children.values())}
            - self.replaced
        ):
            self.replaced |= new

    def _of(self, node: Node, value: Any, always_saved: Collection[str]) -> Iterator[Change]:
        if node in self.replaced:
            return
        if type(value) is not node.cls and node.kind is Kind.OBJECT:
            yield Change(node, CLASS, [type(value)])
        before = node.attributes
        now = dict(contents.attributes(value))
        for name, each in now.items():
            was = before.get(name, ABSENT)
            differs = was is not each and not self._same(was, each)
            if (differs or (always_saved and f".{name}" in always_saved)) and not _is_sharded_parameter(was):
                yield Change(node, f".{name}", [each])
        if node.cls is not Scope:
            gone = (name for name in before if name not in now and not _is_sharded_parameter(before[name]))
            yield from (Change(node, f".{name}", []) for name in gone)
        if isinstance(value, torch.nn.Module) and (order := _parts(now)) != _parts(before):
            yield Change(node, ORDER, order)
        if node.bulk is not None:
            if ITEMS in always_saved or (node.kind is not Kind.ARRAY and contents.length(value) != node.bulk):
                self.always_saved.add((node, ITEMS))
                yield Change(node, ITEMS, contents.items(value))
        elif node.items or contents.length(value) or ITEMS in always_saved:
            yield from self._of_items(node, value, ITEMS in always_saved)

    def _of_items(self, node: Node, value: Any, whole: bool) -> Iterator[Change]:
        before = node.items
        now = contents.items(value)
        is_dict = kinds.of(value).container in kinds.DICTS
        if whole or len(now) < len(before) or not is_dict or not all(map(self._same, before[::2], now[::2])):
            if whole or len(now) != len(before) or not all(map(self._same, before, now)):
                yield Change(node, ITEMS, now)
            return
        changed = (at for at in range(0, len(before), 2) if not self._same(before[at + 1], now[at + 1]))
        if pairs := [each for at in changed for each in now[at : at + 2]] + now[len(before) :]:
            yield Change(node, KEYS, pairs)

    def _same(self, was: Any, now: Any) -> bool:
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


def undo(change: Change) -> bool:
    """Give the slot what it had at first. Returns whether that is still known."""
    node, slot, _ = change
    if slot == ELEMENTS or (slot == ITEMS and node.bulk is not None):
        return False
    if slot in (CLASS, ORDER):
        values = [node.cls] if slot == CLASS else _parts(node.attributes)
    else:
        name = slot[1:]
        before = (
            node.items
            if slot in (ITEMS, KEYS)
            else [node.attributes[name]]
            if name in node.attributes
            else []
        )
        if any(type(each) is Node and each.get() is None for each in before):
            return False
        values = [each.get() if type(each) is Node else each for each in before]
    apply(Change(node, ITEMS if slot == KEYS else slot, values))
    return True


def apply(change: Change) -> None:
    """Of any slot but ELEMENTS."""
    node, slot, values = change
    owner = node.get()
    if slot == CLASS:
        object.__setattr__(owner, "__class__", values[0])
    elif slot == ORDER:
        for part, _, key in (each.partition(":") for each in values):
            if key in (members := vars(owner)[part]):
                members[key] = members.pop(key)
    elif slot in (ITEMS, KEYS):
        contents.set_items(owner, values, clear=slot == ITEMS)
    elif values or slot[1:] in contents.attributes(owner):
        contents.set_attribute(owner, slot[1:], values[0] if values else ABSENT)


def _parts(attributes: dict[str, Any]) -> list[str]:
    return [name for name in attributes if ":" in name]


def _is_sharded_parameter(was: Any) -> bool:
    """FSDP puts whole copies in their place for a while."""
    if type(was) is not Node or not issubclass(was.cls, torch.Tensor):
        return False
    return was.kind is Kind.NOT_SAVED or (
        was.step.startswith("._parameters:") and sharded.is_dtensor(was.get())
    )
