"""Keep a loader that the code at the start of an iteration has built, and that no variable leads to.

That code may choose the data by the model's predictions. When it runs again the model is as it was at the save, so it
builds another loader. A digest shows that, and the stored loader is then written into the new one.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from resumer.checkpoint.format.encode import State
from resumer.errors import InputError
from resumer.snapshot import digests
from resumer.snapshot.graph import Node, ObjectGraph, digest_of
from resumer.snapshot.kinds import Kind
from resumer.snapshot.reader import TableReader
from resumer.snapshot.writer import TableWriter, TooLarge
from resumer.training.state.changes import Changes

_BUDGET = 1_000_000
"""In values, or 64 MB of arrays. A larger loader has only its digest."""


class InnerLoader:
    """The objects of one such loader, as its pass begins. Those that a variable leads to are not among them."""

    def __init__(self, loader: Any, changes: Changes) -> None:
        self._changes = changes
        self._roots = inspect.getgeneratorlocals(loader) if inspect.isgenerator(loader) else {"": loader}
        self._known = changes.known(())
        self._graph = ObjectGraph(lambda node: self._path_of(node.get()) is not None, with_globals=False)
        self._graph.add({f"loader {name}": value for name, value in self._roots.items()})
        self._own = [node for node in self._graph.nodes if node.kind is not Kind.NOT_SAVED]

    def _path_of(self, value: object) -> list[str] | None:
        """Return the path from the script's variables to an object, if there is one."""
        node = self._known.index.node_of(value)
        return node.path if node else self._known.places.get(id(value), (None, None))[1]

    def digest(self) -> int:
        parts: list[object] = [self._path_of(node.get()) for node in self._graph.nodes]
        for node in self._own:
            parts += [part for part in (*node.attributes.values(), *node.items) if type(part) is not Node]
            parts.append(digest_of(node, node.get()))
        text = repr(parts)
        for hidden, marker in self._known.markers.items():
            text = text.replace(hidden, marker)
        return digests.of_bytes(text.encode(errors="replace"))

    def add_to(self, state: State, table: str) -> None:
        """Store the digest, and the objects too if they are not too large."""
        if not self._own:
            return
        state.trees[table] = {"digest": self.digest()}
        places = {id(node.get()): (node.get(), node.path) for node in self._own}
        known = replace(self._known, places={**self._known.places, **places}, by_place=self._known.places)
        copy = State()
        writer = TableWriter(copy, table, known, copies=True)
        writer.budget = _BUDGET
        with contextlib.suppress(TooLarge, InputError, RecursionError, RuntimeError):
            values = writer.write("loader", list(self._roots.values()))
            state.trees[table] |= {"values": values, "blocks": writer.blocks}
            state.tensors |= copy.tensors

    def put_back(self, tree: dict[str, Any], decode: Callable[[Any], Any]) -> None:
        """Write the objects that `add_to` has stored into these."""
        places = self._changes.placed() | {tuple(node.path): node.get() for node in self._own}
        reader = TableReader(tree, decode, self._known.index, places, self._known.markers)
        reader.values(tree["values"])
        reader.fill_all()
