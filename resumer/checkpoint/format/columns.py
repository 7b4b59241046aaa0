"""Read a table of objects, as plain values. The training process has a subclass that builds the real objects.

Objects with an identity have numbers. A *block* defines consecutive numbers: many objects of one class, or of one
shape. A *column* is a list of values, packed by their type. So a long run of like items costs a few arrays, and
aliases and cycles need no special case.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

OBJECTS = ".objects"
"""The table's name in a checkpoint."""


class Table:
    """Builds a table's objects. `decode` turns a tree into its value. It runs no code but that."""

    def __init__(self, tree: Any, decode: Callable[[Any], Any]) -> None:
        self.blocks: list[dict[str, Any]] = tree["blocks"]
        self.decode = decode
        self._firsts = [0, *itertools.accumulate(block.get("count", 1) for block in self.blocks)]
        self._made: dict[int, list[Any]] = {}
        self._unfilled: list[int] = []

    def values(self, column: Any) -> list[Any]:
        """Return a column's values, with all objects that they lead to filled."""
        found = self.column(column)
        self.fill_all()
        return found

    def column(self, column: Any) -> list[Any]:
        if type(column) is list:
            return list(column)
        ((kind, payload),) = column.items()
        match kind, payload:
            case "mixed", [order, columns]:
                parts = [iter(self.column(field)) for field in columns]
                return list(map(next, map(parts.__getitem__, self.column(order))))
            case "numbers", tree:
                return self.decode(tree).tolist()  # type: ignore[no-any-return]
            case "scalars", tree:
                return list(self.decode(tree))
            case "trees", trees:
                return [self.decode(tree) for tree in trees]
            case "texts", [texts, are_paths]:
                return self.texts(texts, are_paths)
            case "tuples", [cls, count, columns]:
                rows = zip(*map(self.column, columns), strict=True) if columns else [()] * count
                return self.tuples(cls, rows)
            case "long tuples", [cls, width, flat]:
                return self.tuples(cls, zip(*[iter(self.column(flat))] * width, strict=True))
            case "objects", numbers:
                return self._objects(self.column(numbers))
        raise ValueError(f"unknown kind of column {kind}")

    def _objects(self, numbers: list[int]) -> list[Any]:
        found = []
        first = end = 0
        made: list[Any] = []
        for number in numbers:
            if not first <= number < end:
                index = bisect.bisect_right(self._firsts, number) - 1
                first, end = self._firsts[index : index + 2]
                made = self.made(index)
            found.append(made[number - first])
        return found

    def made(self, index: int) -> list[Any]:
        """Return the objects of a block. Those that have contents stay empty until `fill_all`."""
        if index not in self._made:
            self._made[index] = self.make(self.blocks[index])
            self._unfilled.append(index)
        return self._made[index]

    def fill_all(self) -> None:
        """Fill the objects that were made. Items come last, since a key's hash may depend on its attributes."""
        waiting: list[tuple[Any, list[Any]]] = []
        while self._unfilled:
            index = self._unfilled.pop()
            block = self.blocks[index]
            if "attributes" in block:
                for owner, flat in zip(self._made[index], self._runs(*block["attributes"]), strict=True):
                    self.set_attributes(owner, dict(zip(flat[::2], flat[1::2], strict=True)), block)
            if "items" in block:
                waiting += zip(self._made[index], self._runs(*block["items"]), strict=True)
        for owner, items in waiting:
            self.set_items(owner, items)

    def _runs(self, lengths: Any, column: Any) -> Iterator[list[Any]]:
        flat = iter(self.column(column))
        return (list(itertools.islice(flat, length)) for length in self.column(lengths))

    # What the training process does otherwise

    def make(self, block: dict[str, Any]) -> list[Any]:
        if "stacked" in block:
            stacked = self.decode(block["stacked"])
            if hasattr(stacked, "clone"):
                return [row.clone() for row in stacked]
            return (
                list(stacked) if stacked.ndim > 1 else [stacked[index, ...] for index in range(len(stacked))]
            )
        if "array" in block:
            return [self.decode(block["array"])]
        if "class" in block:
            return [[] if block["is_sequence"] else {} for _ in range(block["count"])]
        return [None]

    def texts(self, texts: list[str], are_paths: bool) -> list[Any]:
        return list(texts)

    def tuples(self, cls: Any, rows: Any) -> list[Any]:
        return list(rows)

    def set_attributes(self, owner: Any, found: dict[str, Any], block: dict[str, Any]) -> None:
        if type(owner) is dict:
            owner.update(found)

    def set_items(self, owner: Any, items: list[Any]) -> None:
        if type(owner) is list:
            owner.extend(items)
        elif type(owner) is dict:
            for key, item in zip(items[::2], items[1::2], strict=True):
                owner[id(key) if isinstance(key, (dict, list)) else key] = item
