"""Keep waypoints: small tables of the script's objects, for the code that a resume runs again.

A resume enters each loop at its saved iteration, so the code between the head of one loop and the head of the next
runs for a second time. It rebuilds what cannot be stored, such as a progress bar, and has to read what it read before.
A waypoint has the small changes as of such a moment. Large objects exist only as they are at the save.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import operator
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from typing import Any, NamedTuple

import torch

from resumer.checkpoint.format.trees import State
from resumer.cpython import garbage
from resumer.snapshot import contents, digests, entries, kinds
from resumer.snapshot.baseline import ELEMENTS, ITEMS, KEYS, Baseline, BoundaryObjects, Change
from resumer.snapshot.graph import BULK_ITEMS, Node, ObjectGraph, is_atom, steps_to_items
from resumer.snapshot.kinds import Kind
from resumer.snapshot.writer import TableWriter
from resumer.training.records.reporter import Reporter
from resumer.training.state import randomness
from resumer.training.state.changes import Changes, guarded_walk
from resumer.training.state.inner_loader import InnerLoader

_BUDGET = 100_000
_WORTH_TELLING_SECONDS = 0.5
_PARTS = operator.attrgetter("__dict__", "_parameters", "_buffers", "_modules")
_FORM = operator.attrgetter("requires_grad", "shape", "dtype", "_backward_hooks")


class Point(enum.IntEnum):
    """A point in the course of a loop."""

    END = 0
    """An earlier loop at this depth has ended, in the same iteration of the loop around it."""
    START = 1
    ITERATION = 2


class Moment(NamedTuple):
    """When a waypoint is taken. The moments that lead to one position are in the order in which they came."""

    depth: int
    point: Point
    number: int = 0
    """Which loop has ended, counted from 0 within the iteration."""

    @property
    def table(self) -> str:
        """The name of its table in a checkpoint."""
        return f".{self.point.name.lower()}-{self.depth}-{self.number}"


class _QuietNodes:
    """The modules, parameters and containers in which a waypoint has found nothing changed but `training`.

    The next waypoint of that moment sees in a few calls that they are still so. That goes by addresses, so once in a
    long while it may miss a change, which only code that runs again would read. A save looks at every object.
    """

    def __init__(
        self, boundary: BoundaryObjects, changes: list[Change], written: list[entries.Entry]
    ) -> None:
        changed = {change.node for change in changes if change.slot != ".training"}
        self._modules: list[Node] = []
        self._parameters: list[Node] = []
        self._containers: list[Node] = []
        self.others: list[Node] = []
        """All that have to be looked at one by one."""
        for node in boundary.nodes:
            if node.kind in (Kind.TUPLE, Kind.NOT_SAVED) or node.get() is None:
                continue
            if node in changed or node.digest is not None:
                self.others.append(node)
            elif node.cls in kinds.CONTAINERS:
                self._containers.append(node)
            elif node.cls is torch.nn.Parameter:
                self._parameters.append(node)
            elif issubclass(node.cls, torch.nn.Module) and "_parameters" in vars(node.get()):
                self._modules.append(node)
            else:
                self.others.append(node)
        others = set(self.others)
        modes = (
            entry for entry in written if entry["slot"] == ".training" and not entries.is_variable(entry)
        )
        self.entries = [entry for entry in modes if boundary.find(entry["path"]) not in others]
        """Those of the quiet modules' modes."""
        self._nodes = boundary.nodes
        self._atoms = list(filter(is_atom, gc.get_referents(*self._holders())))
        """Kept alive, so that no new number can get the address of an old one."""
        self._signature = self._read(boundary.baseline)

    def are_unchanged(self, boundary: BoundaryObjects) -> bool:
        if boundary.nodes is not self._nodes or self._signature is None:
            return False
        return self._read(boundary.baseline) == self._signature

    def _holders(self) -> list[Any]:
        holders = [node.get() for node in self._containers]
        for node in self._modules:
            holders += _PARTS(node.get())
        return holders

    def _read(self, baseline: Baseline) -> tuple[Any, ...] | None:
        """Return something that changes with the quiet objects, or with what the baseline takes as changed."""
        marks = len(baseline.always_saved) + len(baseline.replaced)  # Both only grow.
        try:
            holders = self._holders()
            forms = [_FORM(node.get()) for node in self._parameters]
            return marks, garbage.addresses(gc.get_referents(*holders)), list(map(len, holders)), forms
        except (AttributeError, TypeError):  # One of them is gone.
            return None


class Waypoints:
    """The waypoints of the moments that lead to this rank's position."""

    def __init__(self, changes: Changes, reporter: Reporter, data_inputs: Callable[[], list[Any]]) -> None:
        """Begin with none. `data_inputs` gives the objects that decide the batches of the open pass."""
        self._changes = changes
        self._reporter = reporter
        self._data_inputs = data_inputs
        self._taken: dict[Moment, State] = {}
        self._quiet: dict[Moment, _QuietNodes] = {}

    def add_to(self, state: State) -> None:
        """Add all waypoints to a state that is to be saved."""
        for waypoint in self._taken.values():
            state.trees |= waypoint.trees
            state.tensors |= waypoint.tensors

    def forget(self, moment: Moment) -> None:
        """Drop the waypoints from this moment on."""
        if moment == Moment(0, Point.START):
            self._quiet = {}  # They would keep the last loop's objects alive.
        self._taken = {earlier: state for earlier, state in self._taken.items() if earlier < moment}
        if moment.point is not Point.END:
            self._changes.forget_places(moment.depth + (moment.point is Point.ITERATION))

    def take(self, moment: Moment) -> None:
        """Take the waypoint at the start of an iteration or the end of a loop, in place of all from then on."""
        with self._replacing(moment):
            self._take(moment)

    def take_at_start(self, depth: int, loader: object, *, may_name: bool) -> bool:
        """Take the waypoint at the start of a loop, and return whether a new model or optimizer got a name.

        `loader` is given if the code ahead of the loop may have built it.
        """
        moment = Moment(depth, Point.START)
        has_named = False
        with self._replacing(moment):
            self._take(moment, self._data_inputs())
            has_named = may_name and self._changes.name_new(depth)
            if has_named:
                self._take(moment, self._data_inputs())
            if loader is not None and not self._changes.baseline.graph.node_of(loader):
                InnerLoader(loader, self._changes).add_to(self._taken[moment], moment.table)
        return has_named

    @contextlib.contextmanager
    def _replacing(self, moment: Moment) -> Iterator[None]:
        """Drop the waypoints from this moment on, and count the block as time that training has waited."""
        self.forget(moment)
        with guarded_walk(self._reporter):
            began = time.monotonic()
            yield
            seconds = time.monotonic() - began
            self._reporter.progress.blocked_seconds += seconds
            if seconds > _WORTH_TELLING_SECONDS:
                text = f"training waited {seconds:.1f} s for a look at the script's objects"
                self._reporter.tell(text, "blocked", step=self._reporter.progress.step, seconds=seconds)

    def _take(self, moment: Moment, data_inputs: Iterable[object] = ()) -> None:
        """Write one table. It leaves out large changes, except in the objects that decide a pass's batches."""
        changes = self._changes
        baseline = changes.baseline
        state = State()
        by_id = {id(value): value for value in data_inputs}
        with changes.at_boundary(at_end=moment.point is Point.END) as boundary:
            inputs = set(boundary.graph.among(by_id))
            replaced = baseline.hash_all(but=baseline.large - inputs)
            quiet = self._quiet.get(moment)
            if quiet and not quiet.are_unchanged(boundary):
                quiet = None
            baseline.let_go(quiet.others if quiet else baseline.graph.nodes)
            changed = boundary.changes(None, quiet.others if quiet else None)
            if moment.point is Point.START:
                changes.note_places(moment.depth, _places_of(changed, boundary.graph))
            needed, optional = self._by_need(changed, inputs, by_id.keys())
            writer = TableWriter(state, moment.table, changes.known(replaced), copies=True)
            written, left_out = entries.write(writer, needed)
            also_written, also_left_out = entries.write(writer, optional, _BUDGET)
            written += also_written
            table = entries.table_of(writer, boundary, written)
            if quiet:
                table["entries"] += quiet.entries
            else:
                self._quiet[moment] = _QuietNodes(boundary, changed, written)
        unchanged = (baseline.large & inputs) - {change.node for change in needed}
        generators = None
        if moment.point is not Point.START:  # A pass keeps those that it needs.
            generators = randomness.states(changes.tracked.process_generators)
        state.trees[moment.table] = table | {
            "left out": [entry for entry, _ in left_out + also_left_out],
            "as set up": sorted(node.path for node in unchanged),
            "random": state.encode(generators, f"{moment.table}/random"),
        }
        self._taken[moment] = state

    def _by_need(
        self, changed: list[Change], inputs: set[Node], input_ids: Set[int]
    ) -> tuple[list[Change], list[Change]]:
        """Return the changes that a waypoint must have, as they decide the batches, and the others that are small."""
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
        tracked = self._changes.baseline.graph.node_of(self._changes.tracked.scope)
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
