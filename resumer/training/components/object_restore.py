"""Give the script's objects the state that a checkpoint has of them.

The code between the heads of the saved loops runs for a second time, and so does the sampler's at the start of the
saved pass. Each has to read what it read before, and what it does has to be undone. So `apply` is called for each
snapshot and once more, and reads only what is not as it left it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from resumer.checkpoint.format import sharded, tensors
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.encode import State
from resumer.cpython import garbage
from resumer.errors import Refused
from resumer.rundir.findings import Found
from resumer.snapshot import digests, entries
from resumer.snapshot.baseline import ELEMENTS, KEYS, name_of_slot
from resumer.snapshot.boundary import BoundaryObjects
from resumer.snapshot.clocks import Pause
from resumer.snapshot.entries import Entry, Key, SavedChanges, key_of
from resumer.snapshot.graph import Node
from resumer.snapshot.reader import NOT_STORED, TableReader
from resumer.training.base import replicas
from resumer.training.base.saved import SavedState
from resumer.training.legacy import unrecorded
from resumer.training.legacy.named_objects import NamedObjectRestore
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, randomness
from resumer.training.state.changes import Changes
from resumer.training.state.snapshots import Moment, Point

Tensors = Mapping[str, torch.Tensor]
Places = Mapping[tuple[str, ...], Any]


class ObjectRestore:
    """Restores the objects of one checkpoint on one rank. Make it once the loop has been entered."""

    def __init__(self, saved: SavedState, changes: Changes, reporter: Reporter) -> None:
        self._saved = saved
        self._pause = Pause(saved.identity.created, saved.manifest.created)
        self._loader = saved.loader
        self._reporter = reporter
        self._changes = changes
        self._tracked = changes.tracked
        self._at_end = saved.at_end
        self._trees = saved.loader.index.trees
        self._require_loadable(saved)
        self._legacy = None if saved.has(OBJECTS) else NamedObjectRestore(self._tracked, saved)
        self._steady: set[Key] = set()
        position = unrecorded.position_in(saved)
        self._depth = len(position.levels) - 1 if position else 0
        if saved.is_set_up_anew and position and self._depth > 0:
            self._steady = self._computed_anew(position.levels[-2].inner_loops)
        self._alive = [node.get() for node in changes.baseline.index.nodes]
        """Keeps the objects alive, since one entry may drop an object that another refers to."""
        self._named_digests: dict[str, int] | None = None
        """The named objects' digests as the last `apply` left them."""
        self._array_digests: dict[Node, int] = {}
        self._has_no_shards = False
        self.overwritten: list[tuple[Node, str]] = []

    def _require_loadable(self, saved: SavedState) -> None:
        """Refuse a resize or an import that a tracked object cannot take."""
        for part in self._tracked.parts():
            if part.is_split_by_rank and self._loader.resized:
                raise Refused(
                    f"{part.name} is split by rank, and cannot be resized. Go back to the old world size."
                )
            if part.is_flat and saved.is_import:
                raise Refused(
                    f"{part.name} is kept in flat buffers, which an import cannot fill. Pass --fresh, and load the "
                    "weights in the script, ahead of sharding them."
                )

    def _computed_anew(self, earlier_loops: int) -> set[Key]:
        """Return the plain variables that the code ahead of the innermost loop sets, perhaps from new settings."""
        before = [Moment(self._depth - 1, Point.ITERATION)]
        before += [Moment(self._depth, Point.END, number) for number in range(earlier_loops)]
        snapshots = [self._snapshot(moment) for moment in (*before, Moment(self._depth, Point.START))]
        if not all(snapshots):
            return set()
        *earlier, at_start = (snapshot["entries"] for snapshot in snapshots)
        return entries.steady(self._trees[OBJECTS]["entries"], itertools.chain(*earlier), at_start)

    def _snapshot(self, moment: Moment) -> dict[str, Any]:
        """Return the snapshot's table, which is empty if the checkpoint has none."""
        return self._trees.get(unrecorded.snapshot_table(self._saved, moment)) or {}

    @garbage.paused()
    def apply(self, moment: Moment | None) -> tuple[State, replicas.Fingerprints | None]:
        """Set the objects to their state at a snapshot's moment, or with None at the save. Collective.

        Named tensors and large objects exist only as they were at the save. Returns the live state of the named
        objects, and its fingerprints if they are known.
        """
        if self._legacy:
            in_pass = not self._at_end and (moment is None or moment.point is Point.START)
            self._legacy.prepare(in_pass=in_pass, last=moment is None)
            return self._restore_named({}, lambda _: [NOT_STORED], last=moment is None)
        snapshot = self._snapshot(moment) if moment else {}
        places = self._changes.placed()
        at_end = self._at_end or (moment is not None and moment.point is Point.END)
        with self._changes.view(at_end=at_end) as view:
            applier = SavedChanges(view, self._wanted_entries(view, snapshot), self._pause)
            loaded = self._loader.group.together(lambda: self._read_tensors(applier))
            reader = self._table_reader(OBJECTS, loaded, view, places)
            applier.undo_others()
            applier.apply(reader)
            result = self._restore_named(loaded, reader.values, last=moment is None)
            applier.apply_attributes_again()
            reader.finish()
            if moment is None:
                self._conclude(applier, reader, view)
                return result
            for entry, node in applier.entries:
                if entry["slot"] == ELEMENTS and node in view.baseline.large:
                    self._array_digests[node] = digests.of_array(node.get())
            if snapshot:
                with self._loader.reading():
                    self._apply_snapshot(unrecorded.snapshot_table(self._saved, moment), view, places)
        return result

    def _wanted_entries(self, view: BoundaryObjects, snapshot: dict[str, Any]) -> list[Entry]:
        """Return the entries of the main table that are to be applied ahead of this snapshot, if there is one.

        Elements cannot be changed back, so those that the snapshot decides on are left to it.
        """
        left_out = set(map(key_of, snapshot["left out"])) if snapshot else set()
        in_use = left_out | set(map(key_of, snapshot.get("entries", ())))
        as_set_up = []
        for depth in range(self._depth + 1) if snapshot else ():
            as_set_up += self._snapshot(Moment(depth, Point.START)).get("as set up", [])

        def is_wanted(entry: Entry) -> bool:
            if entry["path"] in as_set_up:
                return False
            if snapshot and entries.is_variable(entry) and key_of(entry) not in in_use:
                return False  # It had not changed by then, or was not going to be read.
            node = view.find(entry["path"]) if snapshot and entry["slot"] == ELEMENTS else None
            if node:
                return node.digest is None or node in view.baseline.large or key_of(entry) in left_out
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
        self, table: str, loaded: Tensors, view: BoundaryObjects, places: Places
    ) -> TableReader:
        decode = self._loader.decoder(loaded, self._sharded_state())
        return TableReader(
            self._trees[table], lambda tree: decode(tree, table), view.index, places, self._changes.markers
        )

    def _sharded_state(self) -> State:
        """Return a state with the tensors after which stored shards are laid out. Most scripts have none."""
        if self._has_no_shards and not any(map(sharded.is_dtensor, self._tracked.parameters().values())):
            return State()
        live = self._tracked.capture(self._changes.named().values())
        self._has_no_shards = not live.distributed
        return live

    def _apply_snapshot(self, name: str, view: BoundaryObjects, places: Places) -> None:
        """Set the small objects back to what the snapshot of this name has."""
        table = self._trees[name]
        reader = self._table_reader(name, self._loader.on_demand(), view, places)
        kept = set(map(key_of, table["left out"])) | self._steady
        wanted = (entry for entry in table["entries"] if key_of(entry) not in self._steady)
        applier = SavedChanges(view, wanted, self._pause)
        applier.undo_others(lambda node, key: key in kept or node in view.baseline.large)
        applier.apply(reader)
        reader.finish()
        if table["random"] and not self._loader.resized:
            randomness.set_states(self._tracked.process_generators, reader.decode(table["random"]))

    def _conclude(self, applier: SavedChanges, reader: TableReader, view: BoundaryObjects) -> None:
        """Have later checkpoints keep all that was restored, and report what could not be.

        A restored value may happen to be the one of this set-up, and so look unchanged. The next set-up may have
        another.
        """
        self.overwritten = [(node, entry["slot"]) for entry, node in applier.entries]
        nodes = {node for node, _ in self.overwritten}
        changed = {(change.node, change.slot) for change in view.baseline.changes(nodes, None)}
        view.baseline.always_saved.update(
            (node, slot) for node, slot in self.overwritten if slot != KEYS and (node, slot) not in changed
        )
        missing = {
            name_of_slot(entry["path"], entry["slot"]): "the script no longer has it"
            for entry in applier.missing
        }
        step = self._loader.checkpoint.manifest.step
        for name, why in (missing | reader.problems).items():
            self._reporter.found(Found.UNRESTORED, f"{name} was not restored at step {step}: {why}.", name)

    # The named objects

    def _restore_named(
        self, loaded: Tensors, objects: Callable[[Any], list[Any]], *, last: bool
    ) -> tuple[State, replicas.Fingerprints | None]:
        """Restore the named objects: all of them the first time, and then those that any rank has changed since.

        `loaded` has the tensors that are read already, and `objects` builds what refers to the main table.
        """
        group = self._loader.group
        named = self._changes.named()
        live = self._tracked.capture(named.values())
        fingerprints = None
        names = set(named)
        if self._named_digests is not None:
            fingerprints = tensors.fingerprint_all(live.tensors)
            now = replicas.digests(live, fingerprints)
            keys = {key for key, _ in now.items() ^ self._named_digests.items()}
            if self._legacy:
                keys |= self._legacy.incomplete
            changed = {key.removeprefix("tree ").partition("/")[0] for key in keys}
            names = set().union(*group.gather_any(changed or None))
        if group.maximum([bool(names)])[0]:
            values = group.together(lambda: self._read_named(names & named.keys(), live, loaded, objects))
            group.together(lambda: self._set_named(values, named))
            live = self._tracked.capture(named.values())
            fingerprints = None if last else self._loader.fingerprints(live)
        self._named_digests = None if last else replicas.digests(live, fingerprints or {})
        return live, fingerprints

    def _read_named(
        self, names: set[str], live: State, loaded: Tensors, objects: Callable[[Any], list[Any]]
    ) -> dict[str, Any]:
        """Read and decode the saved values of these named objects.

        One object may refer to another's tensors. After the first time, the live ones of the others serve.
        """
        if self._named_digests is None:
            wanted = self._loader.names(lambda name: not name.startswith("."))
            of_others = {}
        else:
            wanted = self._loader.names(names.__contains__)
            of_others = live.tensors
        usable = {
            name: tensor
            for name, tensor in loaded.items()
            if name not in live.writable or live.tensors[name].data_ptr() == tensor.data_ptr()
        }
        read = self._loader.read(wanted - usable.keys(), live)
        decode = self._loader.decoder(of_others | usable | read, live)
        decode.objects = objects
        return {name: decode(tree, name) for name, tree in self._trees.items() if name in names}

    def _set_named(self, values: Mapping[str, Any], named: Mapping[str, adapters.Adapter]) -> None:
        """Hand each value to its object: models and optimizers first, and otherwise by name."""
        first = (adapters.Model, adapters.Optimizer)
        if self._legacy:
            self._legacy.incomplete = set()
        for name in sorted(values, key=lambda name: (not isinstance(named[name], first), name)):
            adapter = named[name]
            if self._legacy:
                self._legacy.restore(name, adapter, values[name])
            elif isinstance(adapter, adapters.Optimizer) and not adapter.is_standard:
                adapter.set_groups(values[name])
            else:
                adapter.restore(values[name])
