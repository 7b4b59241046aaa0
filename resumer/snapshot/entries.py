"""Write changes as the entries of a table, and apply such entries to the script's objects.

An entry has the `path` of an object, one `slot` of it, and either a column of `values` or the tree of an `array`.
A list that has only been shuffled has its `order`, with the digest of the list that it is `of`.
`blocks` is the range of the table's blocks that were added for it.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format.trees import State
from resumer.errors import InputError
from resumer.snapshot import baseline, contents, digests, kinds, recipes, redaction
from resumer.snapshot.baseline import ELEMENTS, ITEMS, KEYS, BoundaryObjects, Change, name_of_slot
from resumer.snapshot.clocks import Pause
from resumer.snapshot.graph import UNORDERED, Node
from resumer.snapshot.reader import NOT_STORED, TableReader, merge, merge_items, put_elements
from resumer.snapshot.writer import TableWriter, TooLarge

Entry = dict[str, Any]
Key = tuple[str, ...]
"""An entry's path and slot."""

_BUDGET_PER_SLOT = 20_000


def key_of(entry: Entry) -> Key:
    """Return what identifies an entry across tables. KEYS and ITEMS of one dict have the same key."""
    return *entry["path"], ITEMS if entry["slot"] == KEYS else entry["slot"]


def is_variable(entry: Entry) -> bool:
    """Return whether the entry is of a variable, and not of a part of an object."""
    return len(entry["path"]) == 1 and entry["path"][0].endswith(" ")


def write(
    writer: TableWriter, changes: Iterable[Change], budget: float = math.inf
) -> tuple[list[Entry], list[tuple[Entry, str]]]:
    """Return the entries, and the slots that were left out, each with the reason. `budget` is in values."""
    entries = []
    left_out = []
    is_limited = budget < math.inf
    for change in sorted(changes, key=lambda change: change.slot == ELEMENTS):
        node, slot, values = change
        if id(node.get()) in writer.stored_whole and slot != baseline.CLASS:
            continue
        entry: Entry = {"path": node.path, "slot": slot}
        name = name_of_slot(entry["path"], slot)
        granted = min(budget, _BUDGET_PER_SLOT) if is_limited else budget
        writer.budget = granted
        try:
            if UNORDERED in entry["path"]:
                raise InputError("it is in a set, where it cannot be found again. Keep it in a list too")
            order = _first_positions(node, values) if slot == ITEMS else None
            if order is not None:
                entry |= {"order": writer.array(order, name), "of": node.digest}
            elif slot == ELEMENTS:
                entry["array"] = writer.array(_elements(values[0]), name)
            else:
                first = len(writer.blocks)
                entry["values"] = writer.write(name, _without_secrets(change, writer.markers))
                if len(writer.blocks) > first:
                    entry["blocks"] = [first, len(writer.blocks)]
        except (TooLarge, InputError, RecursionError, RuntimeError) as error:
            left_out.append((entry, str(error).rstrip(".")))
            continue
        entries.append(entry)
        if is_limited:
            budget -= granted - writer.budget
    return entries, left_out


def table_of(writer: TableWriter, boundary: BoundaryObjects, written: list[Entry]) -> dict[str, Any]:
    """Finish the table, and return its tree. That adds the hash table of each set that was stored."""
    nodes = (boundary.find(entry["path"]) for entry in written if entry["slot"] == ITEMS)
    layouts = writer.set_layouts(node.get() for node in nodes if node)
    return {"blocks": writer.blocks, "entries": written, "sets": layouts}


def _without_secrets(change: Change, markers: Mapping[str, str]) -> list[Any]:
    """Return the change's values, with a stand-in for each secret that has no marker."""
    node, slot, values = change
    if slot.startswith(".") and values:
        return redaction.without_secrets([slot[1:], values[0]], markers)[1:]
    if slot in (ITEMS, KEYS) and issubclass(node.cls, dict):
        return redaction.without_secrets(values, markers)
    if slot == ITEMS and node.cls in (list, set, collections.deque):
        _, items = redaction.without_secrets([node.step.lstrip("."), values], markers)
        return values if items is values else [items] * len(values)
    return values


def _elements(array: Any) -> Any:
    """Return an array in a form that can be stored: a NumPy array that is not plain numbers becomes its bytes."""
    if isinstance(array, np.ndarray) and not (type(array) is np.ndarray and array.dtype.kind in "biufc"):
        return digests.raw(array)
    return array


def _tensor_of(entry: Entry) -> str | None:
    """Return the name of the one stored tensor that has the elements of the entry's array, if there is one."""
    match entry.get("array"):
        case {"tensor": str(name)} | {"tensor+": [str(name), *_]} | {"ndarray": [str(name), *_]}:
            return name
    return None


class SavedChanges:
    """Puts saved changes back into the script's live objects.

    It pairs each entry with the object at its path. `undo_others` takes back what this attempt has changed beyond
    the entries, and `apply` writes the entries.
    """

    def __init__(self, boundary: BoundaryObjects, entries: Iterable[Entry], pause: Pause) -> None:
        self._boundary = boundary
        self._pause = pause
        self.entries: list[tuple[Entry, Node]] = []
        self.missing: list[Entry] = []
        """The entries whose object the script does not have, or whose function is not running."""
        for entry in entries:
            node = boundary.find(entry["path"])
            if node is None:
                self.missing.append(entry)
            elif not boundary.is_ignored(node, entry["slot"]):
                self.entries.append((entry, node))
        self._attributes: list[Change] = []

    def targets(self) -> dict[str, tuple[Node, torch.Tensor]]:
        """Return, by a stored tensor's name, the array that it can be read straight into and that array's memory."""
        targets = {}
        for entry, node in self.entries:
            name = _tensor_of(entry)
            if name:
                scratch = State()
                with contextlib.suppress(InputError):
                    scratch.encode(_elements(node.get()), name)
                if name in scratch.tensors:
                    targets[name] = node, scratch.tensors[name]
        return targets

    def undo_others(self, is_kept: Callable[[Node, Key], bool] = lambda *_: False) -> None:
        """Undo this attempt's changes to all slots that no entry overwrites, except those that `is_kept` picks."""
        boundary = self._boundary
        boundary.baseline.hash_all(but=boundary.baseline.large)
        saved = {(node, entry["slot"]) for entry, node in self.entries if entry["slot"] != KEYS}
        for change in boundary.changes(None):
            node, slot, _ = change
            if (node, slot) not in saved and not is_kept(node, key_of({"path": node.path, "slot": slot})):
                baseline.undo(change)

    def apply(self, reader: TableReader) -> None:
        """Write each entry into its object. What fails is noted in `reader.problems`."""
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
        if "order" in entry:
            node.get()[:] = _reordered(node, reader.decode(entry["order"]), entry["of"])
            return
        values = reader.values(entry["values"])
        before = reader.parts_to_keep(node.get())
        if slot in (ITEMS, KEYS):
            if reader.has_gaps:
                values = merge_items(values, node.get())
        elif values and reader.has_gaps:
            live = contents.attributes(node.get()).get(slot[1:], NOT_STORED)
            if values[0] is NOT_STORED and kinds.is_listed(type(live), kinds.ARCHIVES):
                raise recipes.Unstorable("the loop had opened another file in its place")
            if isinstance(values[0], tuple):
                values = [merge(values[0], live)]
            if values[0] is NOT_STORED:
                return
        if slot.startswith(".") and values and type(values[0]) is float:
            values = [self._pause.carry_over(values[0], contents.attributes(node.get()).get(slot[1:]))]
        change = Change(node, slot, values)
        baseline.apply(change)
        reader.fill_gaps(node.get(), before)
        if slot.startswith("."):
            self._attributes.append(change)

    def apply_attributes_again(self) -> None:
        """Set the attributes again: a `load_state_dict` may have put copies in place of objects that are shared."""
        for change in self._attributes:
            baseline.apply(change)


# A large list that has only been shuffled is stored as its order. The set-up builds its items again.


def _in_first_order(node: Node, items: list[Any]) -> tuple[Any, Any] | None:
    """Return the items in their order at the loop's entry, and where each is now. None if these are other items."""
    if node.ids is None or len(items) != len(node.ids):
        return None
    objects = np.fromiter(items, object, len(items))
    ids = np.frombuffer(objects.tobytes(), np.uintp)  # An array of objects holds their addresses.
    places = np.empty(len(items), np.intp)
    places[np.argsort(node.ids)] = np.argsort(ids)
    return (objects[places], places) if np.array_equal(ids[places], node.ids) else None


def _first_positions(node: Node, items: list[Any]) -> Any:
    """Return the position that each item had at the loop's entry, or None if more than the order has changed."""
    matched = _in_first_order(node, items)
    if matched is None:
        return None
    first, places = matched
    if digests.of_items(first) != node.digest:
        return None
    positions = np.empty(len(items), np.int32)
    positions[places] = np.arange(len(items), dtype=np.int32)
    return positions


def _reordered(node: Node, saved: Any, digest: int) -> list[Any]:
    """Return the list's items in the saved order. `digest` is that of the list in the attempt that has saved it."""
    matched = _in_first_order(node, node.get())
    if matched is None or digest != node.digest:
        raise ValueError("only its order was saved, but the set-up has now built other items")
    in_order: list[Any] = matched[0][saved].tolist()
    return in_order
