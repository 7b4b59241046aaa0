"""Keep small snapshots of the script's objects, for the code that a resume runs again.

A resume enters each loop at its saved iteration, so the code between the head of one loop and the head of the next
runs for a second time. It rebuilds what cannot be stored, such as a progress bar, and has to read what it read before.
A snapshot has the small changes as of such a moment. Large objects exist only as they are at the save.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Set
from typing import Any, NamedTuple

import torch

from resumer.checkpoint.format.encode import State
from resumer.snapshot import contents, digests, entries
from resumer.snapshot.baseline import ELEMENTS, ITEMS, KEYS, Baseline, Change
from resumer.snapshot.boundary import BoundaryObjects
from resumer.snapshot.graph import BULK_ITEMS, Node, ObjectGraph, steps_to_items
from resumer.snapshot.kinds import Kind
from resumer.snapshot.quiet import QuietNodes
from resumer.snapshot.writer import TableWriter
from resumer.training.state import randomness
from resumer.training.state.changes import Changes

_BUDGET = 100_000


class Point(enum.IntEnum):
    """A point in the course of a loop."""

    END = 0
    """An earlier loop at this depth has ended, in the same iteration of the loop around it."""
    START = 1
    ITERATION = 2


class Moment(NamedTuple):
    """When a snapshot is taken. The moments that lead to one position are in the order in which they came."""

    depth: int
    point: Point
    number: int = 0
    """Which loop has ended, counted from 0 within the iteration."""

    @property
    def table(self) -> str:
        """The name of its table in a checkpoint."""
        return f".{self.point.name.lower()}-{self.depth}-{self.number}"


class _Look:
    """What a snapshot has found in the quiet objects. The next one of that moment need not look at them again."""

    def __init__(self, view: BoundaryObjects, changed: list[Change], written: list[entries.Entry]) -> None:
        self._nodes = view.nodes
        self._marks = _marks(view.baseline)
        self.quiet = QuietNodes(view.nodes, changed)
        others = set(self.quiet.others)
        modes = (
            entry for entry in written if entry["slot"] == ".training" and not entries.is_variable(entry)
        )
        self.entries = [entry for entry in modes if view.find(entry["path"]) not in others]

    def holds_for(self, view: BoundaryObjects) -> bool:
        return (
            view.nodes is self._nodes and _marks(view.baseline) == self._marks and self.quiet.are_unchanged()
        )


def _marks(baseline: Baseline) -> int:
    """Count the objects that the baseline takes as changed without looking. That number only grows."""
    return len(baseline.always_saved) + len(baseline.replaced)


class Snapshots:
    """The snapshots of the moments that lead to this rank's position."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._taken: dict[Moment, State] = {}
        self._last_looks: dict[Moment, _Look] = {}

    def add_to(self, state: State) -> None:
        """Add all snapshots to a state that is to be saved."""
        for snapshot in self._taken.values():
            state.trees |= snapshot.trees
            state.tensors |= snapshot.tensors

    def forget(self, moment: Moment) -> None:
        """Drop the snapshots from this moment on."""
        if moment == Moment(0, Point.START):
            self._last_looks = {}  # They would keep the last loop's objects alive.
        self._taken = {earlier: state for earlier, state in self._taken.items() if earlier < moment}
        if moment.point is not Point.END:
            self._changes.forget_places(moment.depth + (moment.point is Point.ITERATION))

    def take(self, moment: Moment, data_inputs: Iterable[object] = ()) -> State:
        """Take a snapshot. It leaves out large changes, except in the objects that decide a pass's batches."""
        changes = self._changes
        baseline = changes.baseline
        state = State()
        by_id = {id(value): value for value in data_inputs}
        with changes.view(at_end=moment.point is Point.END) as view:
            inputs = set(view.index.among(by_id))
            replaced = baseline.hash_all(but=baseline.large - inputs)
            last_look = self._last_looks.get(moment)
            if last_look and not last_look.holds_for(view):
                last_look = None
            baseline.let_go(last_look.quiet.others if last_look else baseline.index.nodes)
            changed = view.changes(None, last_look.quiet.others if last_look else None)
            if moment.point is Point.START:
                changes.note_places(moment.depth, _places_of(changed, view.index))
            needed, optional = self._by_need(changed, inputs, by_id.keys())
            writer = TableWriter(state, moment.table, changes.known(replaced), copies=True)
            written, left_out = entries.write(writer, needed)
            also_written, also_left_out = entries.write(writer, optional, _BUDGET)
            written += also_written
            layouts = entries.set_layouts(writer, view, written)
            if last_look:
                written += last_look.entries
            else:
                self._last_looks[moment] = _Look(view, changed, written)
        unchanged = (baseline.large & inputs) - {change.node for change in needed}
        generators = None
        if moment.point is not Point.START:  # A pass keeps those that it needs.
            generators = randomness.states(changes.tracked.process_generators)
        state.trees[moment.table] = {
            "blocks": writer.blocks,
            "entries": written,
            "sets": layouts,
            "left out": [entry for entry, _ in left_out + also_left_out],
            "as set up": sorted(node.path for node in unchanged),
            "random": state.encode(generators, f"{moment.table}/random"),
        }
        self._taken[moment] = state
        return state

    def _by_need(
        self, changed: list[Change], inputs: set[Node], input_ids: Set[int]
    ) -> tuple[list[Change], list[Change]]:
        """Return the changes that a snapshot must have, as they decide the batches, and the others that are small."""
        needed = self._named_contents(inputs, changed)
        optional = []
        for change in changed:
            holds_input = change.slot.startswith(".") and not input_ids.isdisjoint(map(id, change.values))
            if change.node in inputs or holds_input:
                needed.append(change)
            elif change.node not in self._changes.baseline.large:
                optional.append(change)
        return needed, optional

    def _named_contents(self, nodes: set[Node], changed: Collection[Change]) -> list[Change]:
        """Return the contents of those nodes that are tracked. A restore overwrites them, changed or not."""
        tracked = self._changes.baseline.index.node_of(self._changes.tracked.scope)
        if tracked is None or not nodes:
            return []
        known = {change.node for change in changed if change.slot in (ELEMENTS, ITEMS)}
        named = tracked.below(lambda node: issubclass(node.cls, (torch.nn.Module, torch.optim.Optimizer)))
        added = []
        for node in sorted((nodes & named) - known, key=lambda node: node.path):
            value = node.get()
            if node.bulk is not None:
                added.append(Change(node, ITEMS, contents.items(value)))
            elif node.kind is Kind.ARRAY and digests.size_of(value) and not digests.is_constant(value):
                added.append(Change(node, ELEMENTS, [value]))
        return added


def _places_of(changed: Iterable[Change], known: ObjectGraph) -> ObjectGraph:
    """Return a graph of the new objects in these changes. Each root is named after the place that holds it."""
    places = ObjectGraph(lambda node: known.node_of(node.get()) is not None, with_globals=False)
    roots: dict[str, Any] = {}
    for node, slot, values in changed:
        if slot != ELEMENTS and len(values) <= BULK_ITEMS:
            steps = [slot] if slot.startswith(".") else steps_to_items(node.get(), values)
            prefix = "".join(node.path) + ("+" if slot == KEYS else "")
            roots.update({prefix + step: value for step, value in zip(steps, values, strict=False)})
    places.add(roots)
    return places
