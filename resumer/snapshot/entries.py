"""Changes as the entries of a table, and back.

An entry has the `path` of an object, one `slot` of it, and either a column of `values` or the tree of an `array`.
`blocks` is the range of the table's blocks that were added for it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format.encode import State
from resumer.errors import InputError
from resumer.snapshot import baseline, contents, digests, kinds, recipes
from resumer.snapshot.baseline import ELEMENTS, ITEMS, KEYS, Change, name_of_slot
from resumer.snapshot.graph import UNORDERED, Node
from resumer.snapshot.reader import NOT_STORED, TableReader, or_live, put_elements
from resumer.snapshot.view import View
from resumer.snapshot.writer import TableWriter, TooLarge

Entry = dict[str, Any]
Key = tuple[str, ...]
"""An entry's path and slot."""

_BUDGET_PER_SLOT = 20_000


def key_of(entry: Entry) -> Key:
    return *entry["path"], ITEMS if entry["slot"] == KEYS else entry["slot"]


def write(
    writer: TableWriter, changes: Iterable[Change], budget: float = math.inf
) -> tuple[list[Entry], list[tuple[Entry, str]]]:
    """Return the entries, and the slots that were left out, each with the reason. `budget` is in values."""
    entries, left_out = [], []
    is_limited = budget < math.inf
    for node, slot, values in sorted(changes, key=lambda each: each.slot == ELEMENTS):
        if id(node.get()) in writer.stored_whole and slot != baseline.CLASS:
            continue
        entry: Entry = {"path": node.path, "slot": slot}
        name = name_of_slot(entry["path"], slot)
        writer.budget = granted = min(budget, _BUDGET_PER_SLOT) if is_limited else budget
        try:
            if UNORDERED in entry["path"]:
                raise InputError("it is in a set, where it cannot be found again. Keep it in a list too")
            if slot == ELEMENTS:
                entry["array"] = writer.array(_elements(values[0]), name)
            else:
                first = len(writer.blocks)
                entry["values"] = writer.write(name, _without_secrets(writer, Change(node, slot, values)))
                if len(writer.blocks) > first:
                    entry["blocks"] = [first, len(writer.blocks)]
        except (TooLarge, InputError, RecursionError, RuntimeError) as error:
            left_out.append((entry, str(error).rstrip(".")))
            continue
        entries.append(entry)
        if is_limited:
            budget -= granted - writer.budget
    return entries, left_out


def _without_secrets(writer: TableWriter, change: Change) -> list[Any]:
    node, slot, values = change
    if slot.startswith(".") and values:
        return writer.without_secrets([slot[1:], values[0]])[1:]
    if slot in (ITEMS, KEYS) and issubclass(node.cls, dict):
        return writer.without_secrets(values)
    return values


def _elements(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array if type(array) is np.ndarray and array.dtype.kind in "biufc" else digests.raw(array)
    return array


def tensor_of(entry: Entry) -> str | None:
    """The name of the one tensor that has the elements of its array."""
    match entry.get("array"):
        case {"tensor": str(name)} | {"tensor+": [str(name), *_]} | {"ndarray": [str(name), *_]}:
            return name
    return None


class ChangeApplier:
    """Gives the script's objects the state that some entries describe. Other changes are undone."""

    def __init__(self, view: View, entries: Iterable[Entry]) -> None:
        self._view = view
        self.entries: list[tuple[Entry, Node]] = []
        self.missing: list[Entry] = []
        """Those whose object the script does not have, or whose function is not running."""
        for entry in entries:
            node = view.find(entry["path"])
            if node is None:
                self.missing.append(entry)
            elif not view.is_ignored(node, entry["slot"]):
                self.entries.append((entry, node))
        self._attributes: list[Change] = []

    def targets(self) -> dict[str, tuple[Node, torch.Tensor]]:
        """By the name of a stored tensor: the array that it can be read into, and that array's memory."""
        found = {}
        for entry, node in self.entries:
            if name := tensor_of(entry):
                scratch = State()
                with contextlib.suppress(InputError):
                    scratch.encode(_elements(node.get()), name)
                if name in scratch.tensors:
                    found[name] = node, scratch.tensors[name]
        return found

    def undo_others(self, is_kept: Callable[[Node, Key], bool] = lambda *_: False) -> None:
        view = self._view
        view.baseline.hash_all(but=view.baseline.large)
        saved = {(node, entry["slot"]) for entry, node in self.entries if entry["slot"] != KEYS}
        for change in view.changes(None):
            node, slot, _ = change
            if (node, slot) not in saved and not is_kept(node, key_of({"path": node.path, "slot": slot})):
                baseline.undo(change)

    def apply(self, reader: TableReader) -> None:
        for entry, node in self.entries:
            reader.label = name_of_slot(entry["path"], entry["slot"])
            try:
                self._apply(reader, entry, node)
            except (recipes.Unstorable, AttributeError, TypeError, ValueError, RuntimeError) as error:
                reader.problems[reader.label] = str(error)
        for number, block in enumerate(reader.blocks):
            if "path" in block and ("class" in block or "array" in block):  # It was stored whole.
                reader.made(number)
        reader.fill_all()

    def _apply(self, reader: TableReader, entry: Entry, node: Node) -> None:
        slot = entry["slot"]
        if slot == ELEMENTS:
            put_elements(node.get(), reader.decode(entry["array"]))
            return
        values = reader.values(entry["values"])
        before = reader.parts_to_keep(node.get())
        if slot in (ITEMS, KEYS):
            values = reader.with_live_items(node.get(), values)
        elif values and reader.has_gaps:
            live = contents.attributes(node.get()).get(slot[1:], NOT_STORED)
            if values[0] is NOT_STORED and kinds.is_listed(type(live), kinds.ARCHIVES):
                raise recipes.Unstorable("the loop had opened another file in its place")
            if isinstance(values[0], tuple):
                values = [or_live(values[0], live)]
            if values[0] is NOT_STORED:
                return
        baseline.apply(change := Change(node, slot, values))
        reader.fill_gaps(node.get(), before)
        if slot.startswith("."):
            self._attributes.append(change)

    def apply_attributes_again(self) -> None:
        """A `load_state_dict` may have put copies in place of objects that have other names too."""
        for change in self._attributes:
            baseline.apply(change)


def steady(saved: Iterable[Entry], at_epoch: Iterable[Entry], at_pass: Iterable[Entry]) -> set[Key]:
    """Plain variables that the code at the start of the epoch has set, and that have kept their value since."""
    then = {key_of(each): each.get("values") for each in at_pass}
    variables = (each for each in saved if len(each["path"]) == 1 and each["path"][0].endswith(" "))
    plain = (each for each in variables if type(each.get("values")) is list)
    return {key_of(each) for each in plain if then.get(key_of(each)) == each["values"]} - set(
        map(key_of, at_epoch)
    )
