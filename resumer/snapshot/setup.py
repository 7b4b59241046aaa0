"""See to it that a later attempt's set-up is the same as the first one's, and find where it is not.

A restore sets only what the loop has changed. All else is as this attempt's set-up has built it.
"""

from __future__ import annotations

import argparse
import collections
import math
import os
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from resumer.checkpoint.format.trees import State
from resumer.patches import before_script
from resumer.snapshot import contents, digests, kinds, output_names
from resumer.snapshot.baseline import ELEMENTS, ITEMS, KEYS, BoundaryObjects, name_of_slot
from resumer.snapshot.clocks import Clocks
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import UNORDERED, Node, ObjectGraph, name_of
from resumer.snapshot.kinds import Kind

SETUP = ".setup"
LOOKALIKES = ".lookalikes"
DEADLINES = ".deadlines"
TEXTS = ".texts"
NUMBERS = ".numbers"

Slots = Iterable[tuple[Node, str]]
_LEAST_PID = 1025
"""In a container a process has a small id, which is often also a size or a count in the script."""
_DIFFER_BY_PROCESS = ("datetime", "_regex")
"""The modules whose objects have another state in each attempt: dates, and patterns that are compiled by address."""
_DEPTH = 2
"""Steps from a variable to what has a digest of its own."""


class Setup:
    """The records of the script's objects at the loop's entry, which each checkpoint has.

    Slots that a checkpoint overwrites do not count, nor does what they held.

    A lookalike is a number that equals this attempt's process id or port, or that a clock may have given. It may be
    a constant all the same, so a variable that has any gets two digests: without them, and with them.
    Neither matches if a variable has both a true id and such a constant. It is then named, which is the safe side.
    """

    def __init__(
        self,
        graph: ObjectGraph,
        skipped: Collection[Node] = (),
        temporary: dict[str, str] | None = None,
        names_of_run: Collection[str] = (),
        *,
        with_numbers: bool = False,
    ) -> None:
        """Hash all but the `skipped` objects. `temporary` has a marker for each folder of this attempt's own."""
        self._ids = {os.getpid(), *before_script.ports_of_this_attempt()}
        self._clocks = Clocks()
        self._seconds_ahead: dict[str, float] = {}
        """For each variable with a number that may be a deadline: how far that is ahead of `time.monotonic()`."""
        self._numbers = self._plain_numbers(graph) if with_numbers else []
        self._texts = output_names.record(graph, names_of_run)
        self._slots: dict[tuple[Node, str], tuple[str, int]] = {}
        self._totals: dict[str, int] = collections.defaultdict(int)
        self._with_lookalikes: dict[tuple[Node, str], tuple[str, int]] = {}
        """As `_slots`, for those slots that have any."""
        paths: dict[Node | None, list[str]] = {None: []}
        for node in graph.nodes:
            if node in skipped or node.parent not in paths or node.step == UNORDERED:
                continue
            if node.step.startswith(".__composable_api_"):  # FSDP2 draws these names at random.
                continue
            path = paths[node] = [*paths[node.parent], node.step]
            if node.kind is Kind.LINK or node.cls.__module__ in _DIFFER_BY_PROCESS:
                continue
            for name, value in node.attributes.items():
                if type(value) is not Node and self._repeats(value):
                    self._add(node, path, f".{name}", value)
                elif self._is_lookalike(value):
                    self._with_lookalikes[node, f".{name}"] = _hashed(path, f".{name}", value)
            if node.digest is not None and issubclass(node.cls, torch.Tensor) and node.get().is_sparse:
                self._add(node, path, ELEMENTS, node.get()._version)  # Stored runs have this, and no hash.
            elif node.digest is not None and node.bulk is not None and temporary:
                self._add(node, path, ITEMS, digests.of_items(node.get(), replacing=temporary))
            elif node.digest is not None:
                self._add(node, path, ELEMENTS if node.bulk is None else ITEMS, node.digest)
            elif node.items:
                self._add_items(node, path)

    def _add_items(self, node: Node, path: list[str]) -> None:
        """Hash those of a container's items that have no node of their own."""
        with_text = node.cls in (list, tuple)
        atoms = [item for item in node.items if type(item) is not Node]
        repeating = [atom for atom in atoms if self._repeats(atom, with_text)]
        self._add(node, path, ITEMS, repeating)
        if len(repeating) < len(atoms) and any(map(self._is_lookalike, atoms)):
            both = [atom for atom in atoms if self._is_lookalike(atom) or self._repeats(atom, with_text)]
            self._with_lookalikes[node, ITEMS] = _hashed(path, ITEMS, both)

    def _is_lookalike(self, value: Any) -> bool:
        if type(value) is float:
            return self._clocks.is_reading(value)
        return type(value) is int and value >= _LEAST_PID and value in self._ids

    def _repeats(self, value: Any, with_text: bool = False) -> bool:
        """Return whether every attempt should have this value.

        Names, paths, readings of a clock, ports and ids differ from one attempt to the next with good reason.
        """
        if self._is_lookalike(value):
            return False
        if type(value) is int:
            return abs(value) < 10**9
        if type(value) is str:
            return with_text and "/" not in value
        return not isinstance(value, (bytes, os.PathLike))

    def _add(self, node: Node, path: list[str], slot: str, value: Any) -> None:
        """Hash one slot into the total of the variable that it is in."""
        name, digest = _hashed(path, slot, value)
        self._slots[node, slot] = name, digest
        self._totals[name] ^= digest
        ahead = self._clocks.seconds_ahead(value)
        if ahead and len(path) < _depth_of(path):
            self._seconds_ahead[name] = ahead

    def add_to(self, state: State, changed: Slots) -> None:
        """Add the records to a state that is to be saved, which has the `changed` slots."""
        without, with_lookalikes = self._digests(changed)
        state.add(SETUP, without)
        state.add(LOOKALIKES, with_lookalikes)
        state.add(DEADLINES, self._seconds_ahead)
        state.add(TEXTS, self._texts)
        state.add(NUMBERS, self._numbers)

    def differences(self, stored: Callable[[str], Any], overwritten: Slots) -> list[str]:
        """Return the variables that differ from a checkpoint's records, and that no restore has set.

        `stored` returns a record by its name. A deadline counts as the same if it is as far ahead as it was then.
        """
        then = stored(SETUP) or {}
        then_with_lookalikes = then | (stored(LOOKALIKES) or {})
        deadlines = stored(DEADLINES) or {}
        now, with_lookalikes = self._digests(overwritten)
        now_with_lookalikes = now | with_lookalikes
        differing = []
        for name in sorted(then.keys() & now.keys()):
            is_same = then[name] == now[name] or then_with_lookalikes[name] == now_with_lookalikes[name]
            moved_by = abs(self._seconds_ahead.get(name, math.inf) - deadlines.get(name, -math.inf))
            if not is_same and moved_by >= self._clocks.window:
                differing.append(name)
        return differing

    def _plain_numbers(self, graph: ObjectGraph) -> list[list[Any]]:
        """Return the path, name and value of each plain number in the script's variables, and in their records."""
        scopes = [node for node in graph.roots.values() if node.cls is Scope]
        owners = list(scopes)
        for scope in scopes:
            owners += filter(_is_record, scope.children.values())
        numbers = []
        for node in dict.fromkeys(owners):
            for name, value in node.attributes.items():
                is_number = type(value) in (type(None), bool, int, float)
                if is_number and self._repeats(value) and not self._clocks.seconds_ahead(value):
                    numbers.append([node.path, name, value])
        return numbers

    def _digests(self, overwritten: Slots) -> tuple[dict[str, int], dict[str, int]]:
        """Return a digest for each variable, and for each thing directly inside one, without these slots.

        The second dict has those that hold lookalikes once more, with them.
        """
        slots = _with_what_they_held(overwritten)
        totals = dict(self._totals)
        for key in slots & self._slots.keys():
            name, digest = self._slots[key]
            totals[name] ^= digest
        with_lookalikes: dict[str, int] = {}
        for key in self._with_lookalikes.keys() - slots:
            name, digest = self._with_lookalikes[key]
            _, replaced = self._slots.get(key, (name, 0))
            with_lookalikes[name] = with_lookalikes.get(name, totals.get(name, 0)) ^ replaced ^ digest
        return _shortened(totals), _shortened(with_lookalikes)


def _depth_of(path: list[str]) -> int:
    return _DEPTH + 1 if path[0].endswith(" ") else _DEPTH


def _hashed(path: list[str], slot: str, value: Any) -> tuple[str, int]:
    """Return the name of the variable that a slot is in, and the slot's digest."""
    depth = _depth_of(path)
    name = name_of_slot(path[:depth], slot if len(path) < depth else ITEMS)
    return name, digests.of_bytes(repr((path[depth:], slot, value)).encode(errors="replace"))


def _shortened(totals: dict[str, int]) -> dict[str, int]:
    return {name: total % 2**48 for name, total in totals.items() if total}


def _with_what_they_held(overwritten: Slots) -> set[tuple[Node, str]]:
    """Return these slots, and those of all objects that the walk found through them."""
    slots = {(node, ITEMS if slot == KEYS else slot) for node, slot in overwritten}
    dropped = []
    for node, slot in slots:
        if slot in node.children and node.children[slot].parent is node:
            dropped.append(node.children[slot])
    for node in dropped:  # It grows meanwhile.
        dropped += [child for child in dict.fromkeys(node.children.values()) if child.parent is node]
        attribute_slots = [f".{name}" for name in node.attributes]
        slots.update((node, slot) for slot in (ELEMENTS, ITEMS, *attribute_slots))
    return slots


def _is_record(node: Node) -> bool:
    """Return whether an object may hold settings: a namespace, or one of the script's own that is no dataset."""
    is_own = kinds.of_class(node.cls).of_script and not issubclass(node.cls, torch.utils.data.Dataset)
    return node.kind is Kind.OBJECT and (is_own or node.cls in (argparse.Namespace, types.SimpleNamespace))


def put_back_numbers(boundary: BoundaryObjects, recorded: Iterable[list[Any]]) -> list[str]:
    """Undo what loading its own checkpoint has done to the set-up's numbers. Return the names of those."""
    replaced = []
    for path, name, value in recorded:
        node = boundary.find(path)
        if node is None or boundary.is_ignored(node, f".{name}"):
            continue
        if name in node.attributes and repr(node.attributes[name]) != repr(value):
            contents.set_attribute(node.get(), name, value)
            replaced.append(name_of([*path, f".{name}"]))
    return replaced
