"""Give the script's objects the state that a checkpoint has of them.

The code between the heads of the saved loops runs for a second time, and so does the sampler's at the start of the
saved pass. Each has to read what it read before, and what it does has to be undone. So `apply` is called for each
waypoint and once more, and reads only what is not as it left it.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.trees import State
from resumer.cpython import garbage
from resumer.rundir.findings import Found
from resumer.snapshot import digests, entries
from resumer.snapshot.baseline import ELEMENTS, KEYS, BoundaryObjects, name_of_slot
from resumer.snapshot.clocks import Pause
from resumer.snapshot.entries import Entry, Key, SavedChanges, key_of
from resumer.snapshot.graph import Node
from resumer.snapshot.reader import TableReader
from resumer.training.base import replicas
from resumer.training.base.component import SavedState
from resumer.training.legacy import unrecorded
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, randomness
from resumer.training.state.changes import Changes
from resumer.training.state.named_restore import NamedRestore, Tensors
from resumer.training.state.waypoints import Moment, Point

Places = Mapping[tuple[str, ...], Any]


class ObjectRestore(NamedRestore):
    """Restores a checkpoint that has a table of objects."""

    def __init__(self, saved: SavedState, changes: Changes, reporter: Reporter) -> None:
        super().__init__(saved, changes, reporter)
        self._pause = Pause(saved.identity.created, saved.manifest.created)
        self._array_digests: dict[Node, int] = {}
        self._steady: set[Key] = set()
        position = unrecorded.position_in(saved)
        self._depth = len(position.levels) - 1 if position else 0
        if saved.setup_may_differ and position and self._depth > 0:
            self._steady = self._computed_anew(position.levels[-2].inner_loops)

    def _computed_anew(self, earlier_loops: int) -> set[Key]:
        """Return the plain variables that the code ahead of the innermost loop has set, and that kept their value.

        That code may now compute them from new settings, so they are not restored.
        """
        before = [Moment(self._depth - 1, Point.ITERATION)]
        before += [Moment(self._depth, Point.END, number) for number in range(earlier_loops)]
        waypoints = [self._waypoint(moment) for moment in (*before, Moment(self._depth, Point.START))]
        if not all(waypoints):
            return set()
        *earlier, at_start = (waypoint["entries"] for waypoint in waypoints)
        values_at_start = {key_of(entry): entry.get("values") for entry in at_start}
        variables = filter(entries.is_variable, self._trees[OBJECTS]["entries"])
        plain = (entry for entry in variables if type(entry.get("values")) is list)
        kept = {key_of(entry) for entry in plain if values_at_start.get(key_of(entry)) == entry["values"]}
        return kept - set(map(key_of, itertools.chain(*earlier)))

    def _waypoint(self, moment: Moment) -> dict[str, Any]:
        """Return the waypoint's table, which is empty if the checkpoint has none."""
        return self._trees.get(unrecorded.waypoint_table(self._saved, moment)) or {}

    @garbage.paused()
    def apply(self, moment: Moment | None) -> tuple[State, replicas.Fingerprints | None]:
        waypoint = self._waypoint(moment) if moment else {}
        places = self._changes.placed()
        at_end = self._at_end or (moment is not None and moment.point is Point.END)
        with self._changes.at_boundary(at_end=at_end) as boundary:
            applier = SavedChanges(boundary, self._wanted_entries(boundary, waypoint), self._pause)
            loaded = self._loader.group.together(lambda: self._read_tensors(applier))
            reader = self._table_reader(OBJECTS, loaded, boundary, places)
            applier.undo_others()
            applier.apply(reader)
            result = self._restore_named(loaded, reader.values, last=moment is None)
            applier.apply_attributes_again()
            reader.finish()
            if moment is None:
                self._conclude(applier, reader, boundary)
                return result
            for entry, node in applier.entries:
                if entry["slot"] == ELEMENTS and node in boundary.baseline.large:
                    self._array_digests[node] = digests.of_array(node.get())
            if waypoint:
                with self._loader.reading():
                    self._apply_waypoint(unrecorded.waypoint_table(self._saved, moment), boundary, places)
        return result

    def _wanted_entries(self, boundary: BoundaryObjects, waypoint: dict[str, Any]) -> list[Entry]:
        """Return the entries of the main table that are to be applied ahead of this waypoint, if there is one.

        Elements cannot be changed back, so those that the waypoint decides on are left to it.
        """
        left_out = set(map(key_of, waypoint["left out"])) if waypoint else set()
        in_use = left_out | set(map(key_of, waypoint.get("entries", ())))
        as_set_up = []
        for depth in range(self._depth + 1) if waypoint else ():
            as_set_up += self._waypoint(Moment(depth, Point.START)).get("as set up", [])

        def is_wanted(entry: Entry) -> bool:
            if entry["path"] in as_set_up:
                return False
            if waypoint and entries.is_variable(entry) and key_of(entry) not in in_use:
                return False  # It had not changed by then, or was not going to be read.
            node = boundary.find(entry["path"]) if waypoint and entry["slot"] == ELEMENTS else None
            if node:
                return node.digest is None or node in boundary.baseline.large or key_of(entry) in left_out
            return key_of(entry) not in self._steady

        return list(filter(is_wanted, self._trees[OBJECTS]["entries"]))

    def _read_tensors(self, applier: SavedChanges) -> Tensors:
        """Read the main table's tensors, in place where possible. A large array that is as it was left is skipped."""
        targets = applier.targets()
        unchanged = {
            name: tensor
            for name, (node, tensor) in targets.items()
            if node in self._array_digests and self._array_digests[node] == digests.of_array(node.get())
        }
        names = self._loader.names(OBJECTS.__eq__) | set(self._trees[OBJECTS]["borrowed"])
        into = State(tensors={name: tensor for name, (_, tensor) in targets.items()}, writable=set(targets))
        return self._loader.read(names - unchanged.keys(), into) | unchanged

    def _table_reader(
        self, table: str, loaded: Tensors, boundary: BoundaryObjects, places: Places
    ) -> TableReader:
        decode = self._loader.decoder(loaded, self._sharded_state())
        return TableReader(
            self._trees[table],
            lambda tree: decode(tree, table),
            boundary.graph,
            places,
            self._changes.markers,
        )

    def _sharded_state(self) -> State:
        """Return a state with the tensors after which stored shards are laid out. Most scripts have none."""
        parameters = self._tracked.parameters().values()
        if not self._changes.may_have_shards and not any(map(sharded.is_dtensor, parameters)):
            return State()
        live = self._tracked.capture(self._changes.named().values())
        self._changes.may_have_shards = bool(live.distributed)
        return live

    def _apply_waypoint(self, name: str, boundary: BoundaryObjects, places: Places) -> None:
        """Set the small objects back to what the waypoint of this name has."""
        table = self._trees[name]
        reader = self._table_reader(name, self._loader.on_demand(), boundary, places)
        kept = set(map(key_of, table["left out"])) | self._steady
        wanted = (entry for entry in table["entries"] if key_of(entry) not in self._steady)
        applier = SavedChanges(boundary, wanted, self._pause)
        applier.undo_others(lambda node, key: key in kept or node in boundary.baseline.large)
        applier.apply(reader)
        reader.finish()
        if table["random"] and not self._loader.resized:
            randomness.set_states(self._tracked.process_generators, reader.decode(table["random"]))

    def _conclude(self, applier: SavedChanges, reader: TableReader, boundary: BoundaryObjects) -> None:
        """Have later checkpoints keep all that was restored, and report what could not be.

        A restored value may happen to be the one of this set-up, and so look unchanged. The next set-up may have
        another.
        """
        self.overwritten = [(node, entry["slot"]) for entry, node in applier.entries]
        nodes = {node for node, _ in self.overwritten}
        changed = {(change.node, change.slot) for change in boundary.baseline.changes(nodes, None)}
        boundary.baseline.always_saved.update(
            (node, slot) for node, slot in self.overwritten if slot != KEYS and (node, slot) not in changed
        )
        missing = {
            name_of_slot(entry["path"], entry["slot"]): "the script no longer has it"
            for entry in applier.missing
        }
        step = self._saved.manifest.step
        for name, why in (missing | reader.problems).items():
            self._reporter.found(Found.UNRESTORED, f"{name} was not restored at step {step}: {why}.", name)

    def _set(self, adapter: adapters.Adapter, value: Any) -> None:
        if isinstance(adapter, adapters.Optimizer) and not adapter.is_standard:
            adapter.set_groups(value)
        else:
            adapter.restore(value)
