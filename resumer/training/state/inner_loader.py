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

from resumer.checkpoint.format.trees import State
from resumer.errors import InputError
from resumer.snapshot import digests
from resumer.snapshot.graph import Node, ObjectGraph, digest_of
from resumer.snapshot.kinds import Kind
from resumer.snapshot.reader import TableReader
from resumer.snapshot.writer import TableWriter, TooLarge
from resumer.training.base.component import SavedState
from resumer.training.records.reporter import Reporter
from resumer.training.state.changes import Changes, guarded_walk

_SUFFIX = "-loader"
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
        node = self._known.graph.node_of(value)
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

    def add_to(self, state: State, waypoint: str) -> None:
        """Store the digest beside the waypoint of this name, and the objects too if they are not too large."""
        table = waypoint + _SUFFIX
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
        reader = TableReader(tree, decode, self._known.graph, places, self._known.markers)
        reader.values(tree["values"])
        reader.fill_all()


def restore(saved: SavedState, waypoint: str, loader: object, changes: Changes, reporter: Reporter) -> None:
    """Make a loader that the script has just built again the one that is stored beside this waypoint."""
    table = waypoint + _SUFFIX
    tree = saved.loader.index.trees.get(table)
    if tree is None:
        return
    with guarded_walk(reporter), saved.loader.reading():
        built = InnerLoader(loader, changes)
        if built.digest() != tree["digest"] and "values" in tree:
            decode = saved.loader.decoder(saved.loader.on_demand(), saved.live)
            built.put_back(tree, lambda part: decode(part, table))
        if InnerLoader(loader, changes).digest() != tree["digest"]:
            reporter.unrestored(
                f"the loader of step {saved.manifest.step} was built otherwise than before, and could not be "
                "put back. Keep it in a variable that the script reads again after the pass."
            )
