"""See to it that a later attempt's set-up is the same as the first one's, and find where it is not.

A restore sets only what the loop has changed. All else is as this attempt's set-up has built it.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import math
import os
import pathlib
import time
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from resumer.checkpoint.format.encode import State
from resumer.patches import ports
from resumer.snapshot import baseline, contents, digests, kinds
from resumer.snapshot.baseline import ELEMENTS, ITEMS, KEYS, BoundaryObjects, Change, name_of_slot
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import UNORDERED, Node, ObjectGraph, name_of
from resumer.snapshot.kinds import Kind

SETUP = ".setup"
DEADLINES = ".deadlines"
TEXTS = ".texts"
NUMBERS = ".numbers"

Slots = Iterable[tuple[Node, str]]

_BEGAN = time.monotonic()
_BEFORE_IMPORT_SECONDS = 600.0
_LONGEST_LIMIT_SECONDS = 14 * 86400.0
_LEAST_PID = 1025
"""In a container a process has a small id, which is often also a size or a count in the script."""
_DIFFER_BY_PROCESS = ("datetime", "_regex")
"""The modules whose objects have another state in each attempt: dates, and patterns that are compiled by address."""
_TEXT_LENGTHS = range(6, 300)
_MOST_TEXTS = 1000
_DEPTH = 2
"""Steps from a variable to what has a digest of its own."""


class Setup:
    """The records of the script's objects at the loop's entry, which each checkpoint has.

    Slots that a checkpoint overwrites do not count, nor does what they held.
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
        self._ids = {os.getpid(), *ports.of_this_attempt()}
        self._clocks = _Clocks()
        self._seconds_ahead: dict[str, float] = {}
        """For each variable with a number that may be a deadline: how far that is ahead of `time.monotonic()`."""
        self._numbers = self._plain_numbers(graph) if with_numbers else []
        texts = itertools.islice(_texts(graph, names_of_run), _MOST_TEXTS)
        self._texts = [
            [node.path, name, len(_core(text)), _digest(_core(text))] for node, name, text in texts
        ]
        """The path, name, length and digest of each text that may name an output, nearest to the variables first."""
        self._slots: dict[tuple[Node, str], tuple[str, int]] = {}
        self._totals: dict[str, int] = collections.defaultdict(int)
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
            if node.digest is not None and issubclass(node.cls, torch.Tensor) and node.get().is_sparse:
                self._add(node, path, ELEMENTS, node.get()._version)  # Stored runs have this, and no hash.
            elif node.digest is not None and node.bulk is not None and temporary:
                self._add(node, path, ITEMS, digests.of_items(node.get(), replacing=temporary))
            elif node.digest is not None:
                self._add(node, path, ELEMENTS if node.bulk is None else ITEMS, node.digest)
            elif node.items:
                is_sequence = node.cls in (list, tuple)
                atoms = (item for item in node.items if type(item) is not Node)
                self._add(node, path, ITEMS, [atom for atom in atoms if self._repeats(atom, is_sequence)])

    def _repeats(self, value: Any, with_text: bool = False) -> bool:
        """Return whether every attempt should have this value.

        Names, paths, readings of a clock, ports and ids differ from one attempt to the next with good reason.
        """
        if type(value) is float:
            return not self._clocks.is_reading(value)
        if type(value) is int:
            return abs(value) < 10**9 and (value < _LEAST_PID or value not in self._ids)
        if type(value) is str:
            return with_text and "/" not in value
        return not isinstance(value, (bytes, os.PathLike))

    def _add(self, node: Node, path: list[str], slot: str, value: Any) -> None:
        """Hash one slot into the total of the variable that it is in."""
        depth = _DEPTH + 1 if path[0].endswith(" ") else _DEPTH
        name = name_of_slot(path[:depth], slot if len(path) < depth else ITEMS)
        digest = digests.of_bytes(repr((path[depth:], slot, value)).encode(errors="replace"))
        self._slots[node, slot] = name, digest
        self._totals[name] ^= digest
        ahead = self._clocks.seconds_ahead(value)
        if ahead and len(path) < depth:
            self._seconds_ahead[name] = ahead

    def add_to(self, state: State, changed: Slots) -> None:
        """Add the records to a state that is to be saved, which has the `changed` slots."""
        state.add(SETUP, self._digests(changed))
        state.add(DEADLINES, self._seconds_ahead)
        state.add(TEXTS, self._texts)
        state.add(NUMBERS, self._numbers)

    def differences(
        self, then: Mapping[str, int], deadlines: Mapping[str, float], overwritten: Slots
    ) -> list[str]:
        """Return the variables that differ from a checkpoint's SETUP and DEADLINES, and that no restore has set.

        A deadline counts as the same if it is as far ahead as it was then.
        """
        now = self._digests(overwritten)
        differing = []
        for name in sorted(then.keys() & now.keys()):
            moved_by = abs(self._seconds_ahead.get(name, math.inf) - deadlines.get(name, -math.inf))
            if then[name] != now[name] and moved_by >= self._clocks.window:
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

    def _digests(self, overwritten: Slots) -> dict[str, int]:
        """Return a digest for each variable, and for each thing directly inside one, without these slots."""
        totals = dict(self._totals)
        slots = {(node, ITEMS if slot == KEYS else slot) for node, slot in overwritten}
        dropped = []
        for node, slot in slots:
            if slot in node.children and node.children[slot].parent is node:
                dropped.append(node.children[slot])
        for node in dropped:  # It grows meanwhile.
            dropped += [child for child in dict.fromkeys(node.children.values()) if child.parent is node]
            attribute_slots = [f".{name}" for name in node.attributes]
            slots.update((node, slot) for slot in (ELEMENTS, ITEMS, *attribute_slots))
        for key in slots & self._slots.keys():
            name, digest = self._slots[key]
            totals[name] ^= digest
        return {name: total % 2**48 for name, total in totals.items() if total}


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


# A variable that names the run's outputs by the time, or by chance, gets the text that it had in earlier attempts.
# A checkpoint has only digests of the set-up's texts, since any of them may be a secret. The earlier text is found
# again in the paths that the run has written, so a text that names no output is never put back.


def _texts(graph: ObjectGraph, of_run: Collection[str]) -> Iterator[tuple[Node, str, Any]]:
    """Yield the owner, the name and the value of each attribute or entry that could be such a name.

    One that comes from the environment is none, nor is one with a text `of_run` in it, such as the run's directory.
    """
    of_this_process = {os.uname().nodename, *os.environ.values()}
    for node in graph.nodes:
        for name, value in node.named_parts():
            text = str(value) if type(name) is str and type(value) in (str, pathlib.PosixPath) else ""
            could_be_stamped = len(text) in _TEXT_LENGTHS and any(map(str.isdigit, text))
            if could_be_stamped and text not in of_this_process and not any(own in text for own in of_run):
                yield node, name, value


def _core(value: object) -> str:
    return str(value).removeprefix("./").rstrip("/")


def _digest(text: str) -> int:
    return digests.of_bytes(os.fsencode(text)) % 2**48


def put_back_texts(graph: ObjectGraph, recorded: Iterable[list[Any]], outputs: Collection[str]) -> list[str]:
    """Replace each text that has changed and named one of the outputs. Return the names of those."""
    earlier = {(*path, name): (length, digest) for path, name, length, digest in recorded}
    replaced = []
    for node, name, value in _texts(graph, ()):
        now = _core(value)
        length, digest = earlier.get((*node.path, name), (0, _digest(now)))
        if digest == _digest(now):
            continue
        parts = (path[start : start + length] for path in outputs for start in range(len(path) - length + 1))
        before = next((part for part in parts if _digest(part) == digest), None)
        if before:
            text = type(value)(str(value).replace(now, before))
            is_attribute = name in node.attributes
            baseline.apply(
                Change(node, f".{name}", [text]) if is_attribute else Change(node, KEYS, [name, text])
            )
            replaced.append(name_of([*node.path, f".{name}"]))
    return replaced


# Readings of a clock belong to one attempt, as the deadlines made from them do.


def _has_many_digits(value: float) -> bool:
    return value >= 10 and len(repr(value)) >= 10


class _Clocks:
    """The clocks at the end of the script's set-up."""

    def __init__(self) -> None:
        self._time = time.time()
        self._uptime = time.monotonic()
        self.window = self._uptime - _BEGAN + _BEFORE_IMPORT_SECONDS
        """No reading of this attempt is older than this."""

    def is_reading(self, value: float) -> bool:
        """Return whether this attempt may have read the number from a clock, or has added a time limit to the date."""
        if not _has_many_digits(value):
            return False
        is_deadline = not value.is_integer() and 0 < value - self._time < _LONGEST_LIMIT_SECONDS
        return is_deadline or any(0 <= now - value < self.window for now in (self._time, self._uptime))

    def seconds_ahead(self, value: object) -> float | None:
        """Return how far ahead of `time.monotonic()` a number is, if it may be a deadline on that clock."""
        if type(value) is not float or not _has_many_digits(value):
            return None
        return value - self._uptime if 0 < value - self._uptime < _LONGEST_LIMIT_SECONDS else None


class Pause:
    """The time from a save until now, during which the script's timers must not run."""

    def __init__(self, run_created: float, saved: float) -> None:
        self._run_created = run_created
        self._saved = saved
        self._seconds = time.time() - saved
        self._restored: set[float] = set()

    def carry_over(self, stored: float, live: Any) -> Any:
        """Return what a variable gets for a stored number. Only a `time.time()` from the run's life is changed.

        The variable keeps one that this attempt has put there, and otherwise the stored one is moved past the pause.
        """
        if not self._is_date(stored, self._saved):
            return stored
        if self._is_date(live, time.time()) and live not in self._restored:
            return live
        self._restored.add(stored + self._seconds)
        return stored + self._seconds

    def _is_date(self, value: Any, now: float) -> bool:
        if type(value) is not float or value.is_integer():
            return False
        return self._run_created - _BEFORE_IMPORT_SECONDS < value < now + _LONGEST_LIMIT_SECONDS
