"""Give the script's objects the state that a checkpoint has of them.

The script's code at the start of the saved epoch runs for a second time, and so does the sampler's at the start of
the saved pass. Each has to read what it read before, and what it does has to be undone. So `put` is called up to
three times, and reads only what is not as it left it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.encode import State
from resumer.cpython import garbage
from resumer.errors import Refused
from resumer.rundir.findings import Found
from resumer.snapshot import digests, entries
from resumer.snapshot.baseline import ELEMENTS, KEYS, name_of_slot
from resumer.snapshot.entries import ChangeApplier, Entry, Key, key_of
from resumer.snapshot.graph import Node
from resumer.snapshot.reader import NOT_STORED, TableReader
from resumer.snapshot.view import View
from resumer.training.base import replicas
from resumer.training.base.saved import SavedState
from resumer.training.components import older
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, randomness
from resumer.training.state.changes import EPOCH, PASS, Changes

Tensors = dict[str, torch.Tensor]


class Objects:
    """For one checkpoint on one rank. Made when the loop has been entered."""

    def __init__(self, saved: SavedState, changes: Changes, reporter: Reporter) -> None:
        self._saved = saved
        self._loader = loader = saved.loader
        self._reporter = reporter
        self._changes = changes
        self._tracked = changes.tracked
        self._at_end = saved.at_end
        self._trees = trees = loader.index.trees
        self._require_movable()
        self._older = None
        if OBJECTS not in trees:
            self._older = older.Older(
                self._tracked, loader.small(older.LINEAGE) if older.LINEAGE in trees else None
            )
        self._steady: set[Key] = set()
        if saved.is_set_up_anew and EPOCH in trees:
            self._steady = entries.steady(*map(self._entries, (OBJECTS, EPOCH, PASS)))
        self._alive = [node.get() for node in self._changes.baseline.index.nodes]
        """One entry may drop an object that another refers to."""
        self._named_digests: dict[str, int] | None = None
        self._array_digests: dict[Node, int] = {}
        self.overwritten: list[tuple[Node, str]] = []

    def _require_movable(self) -> None:
        for part in self._tracked.parts():
            if part.is_split_by_rank and self._loader.resized:
                raise Refused(
                    f"{part.name} is split by rank, and cannot be resized. Go back to the old world size."
                )
            if part.is_flat and self._saved.is_import:
                raise Refused(
                    f"{part.name} is kept in flat buffers, which an import cannot fill. Pass --fresh, and load the "
                    "weights in the script, ahead of sharding them."
                )

    def _entries(self, table: str) -> list[Entry]:
        return self._trees[table]["entries"] if table in self._trees else []

    @garbage.paused()
    def put(self, moment: str | None) -> tuple[State, replicas.Fingerprints | None]:
        """Collective. The state as it was at the start of the EPOCH or PASS, or else at the save.

        Named tensors and large objects exist only as they were at the save. Returns the live state of the named
        objects, and its fingerprints if they are known.
        """
        if self._older:
            self._older.prepare(in_pass=moment != EPOCH and not self._at_end, last=moment is None)
            return self._put_named({}, lambda _: [NOT_STORED], last=moment is None)
        snapshot = self._trees.get(moment) if moment else None
        places = self._changes.placed()
        with self._changes.view(at_end=self._at_end) as view:
            put = ChangeApplier(view, self._wanted(view, snapshot))
            found = self._loader.group.together(lambda: self._read(put))
            reader = self._reader(OBJECTS, found, view, places)
            put.undo_others()
            put.apply(reader)
            result = self._put_named(found, reader.values, last=moment is None)
            put.apply_attributes_again()
            reader.finish()
            if moment is None:
                self._conclude(put, reader, view)
                return result
            large = (
                node
                for entry, node in put.entries
                if entry["slot"] == ELEMENTS and node in view.baseline.large
            )
            self._array_digests |= {node: digests.of_array(node.get()) for node in large}
            if snapshot:
                with self._loader.reading():
                    self._put_snapshot(moment, view, places)
        return result

    def _wanted(self, view: View, snapshot: Any) -> list[Entry]:
        """Elements cannot be changed back, so those that a snapshot decides on are left to it."""
        left_out = set(map(key_of, snapshot["left out"])) if snapshot else set()

        as_set_up = self._trees.get(PASS, {}).get("as set up", []) if snapshot else []

        def is_wanted(entry: Entry) -> bool:
            if entry["path"] in as_set_up:
                return False
            if snapshot and entry["slot"] == ELEMENTS and (node := view.find(entry["path"])):
                return node.digest is None or node in view.baseline.large or key_of(entry) in left_out
            return key_of(entry) not in self._steady

        return list(filter(is_wanted, self._entries(OBJECTS)))

    def _read(self, put: ChangeApplier) -> Tensors:
        targets = put.targets()
        known = self._array_digests
        unchanged = {
            name: tensor
            for name, (node, tensor) in targets.items()
            if node in known and known[node] == digests.of_array(node.get())
        }
        names = self._loader.names(OBJECTS.__eq__) | set(self._trees[OBJECTS]["borrowed"])
        into = State(tensors={name: tensor for name, (_, tensor) in targets.items()}, writable=set(targets))
        return self._loader.read(names - unchanged.keys(), into) | unchanged

    def _reader(
        self, table: str, found: Mapping[str, torch.Tensor], view: View, places: Mapping[tuple[str, ...], Any]
    ) -> TableReader:
        decode = self._loader.decoder(found, self._tracked.capture(self._changes.named().values()))
        return TableReader(
            self._trees[table], lambda tree: decode(tree, table), view.index, places, self._changes.markers
        )

    def _put_snapshot(self, moment: str, view: View, places: Mapping[tuple[str, ...], Any]) -> None:
        tree = self._trees[moment]
        reader = self._reader(moment, self._loader.on_demand(), view, places)
        kept = set(map(key_of, tree["left out"])) | self._steady
        put = ChangeApplier(view, (each for each in tree["entries"] if key_of(each) not in self._steady))
        put.undo_others(lambda node, key: key in kept or node in view.baseline.large)
        put.apply(reader)
        reader.finish()
        if tree["random"] and not self._loader.resized:
            randomness.set_states(self._tracked.process_generators, reader.decode(tree["random"]))

    def _conclude(self, put: ChangeApplier, reader: TableReader, view: View) -> None:
        """A restored value may happen to be the one of this set-up. The next set-up may have another."""
        self.overwritten = [(node, entry["slot"]) for entry, node in put.entries]
        seen = {
            (each.node, each.slot)
            for each in view.baseline.changes({node for node, _ in self.overwritten}, None)
        }
        view.baseline.always_saved.update(
            each for each in self.overwritten if each[1] != KEYS and each not in seen
        )
        missing = {
            name_of_slot(each["path"], each["slot"]): "the script no longer has it" for each in put.missing
        }
        step = self._loader.checkpoint.manifest.step
        for name, why in (missing | reader.problems).items():
            self._reporter.found(Found.UNRESTORED, f"{name} was not restored at step {step}: {why}.", name)

    # The named objects

    def _put_named(
        self, found: Tensors, objects: Callable[[Any], list[Any]], *, last: bool
    ) -> tuple[State, replicas.Fingerprints | None]:
        """`found` has the tensors that are read already."""
        group, chosen = self._loader.group, self._changes.named()
        live = self._tracked.capture(chosen.values())
        fingerprints, names = None, set(chosen)
        if self._named_digests is not None:
            now = replicas.digests(live, fingerprints := tensors.fingerprint_all(live.tensors))
            keys = {key for key, _ in now.items() ^ self._named_digests.items()}
            keys |= self._older.incomplete if self._older else set()
            changed = {key.removeprefix("tree ").partition("/")[0] for key in keys}
            names = set().union(*group.gather_any(changed or None))
        if group.maximum([bool(names)])[0]:
            values = group.together(lambda: self._load(names & chosen.keys(), live, found, objects))
            group.together(lambda: self._set(values, chosen))
            live = self._tracked.capture(chosen.values())
            fingerprints = None if last else self._loader.fingerprints(live)
        self._named_digests = None if last else replicas.digests(live, fingerprints or {})
        return live, fingerprints

    def _load(
        self, names: set[str], live: State, found: Tensors, objects: Callable[[Any], list[Any]]
    ) -> dict[str, Any]:
        """One object may refer to another's tensors. After the first time, the live ones of the others serve."""
        again = self._named_digests is not None
        wanted = self._loader.names(names.__contains__ if again else lambda name: not name.startswith("."))
        have = {
            name: tensor
            for name, tensor in found.items()
            if name not in live.writable or live.tensors[name].data_ptr() == tensor.data_ptr()
        }
        read = self._loader.read(wanted - have.keys(), live)
        decode = self._loader.decoder((live.tensors if again else {}) | have | read, live)
        decode.objects = objects
        return {name: decode(tree, name) for name, tree in self._trees.items() if name in names}

    def _set(self, values: Mapping[str, Any], chosen: Mapping[str, adapters.Adapter]) -> None:
        first = (adapters.Model, adapters.Optimizer)
        if self._older:
            self._older.incomplete = set()
        for name in sorted(values, key=lambda each: (not isinstance(chosen[each], first), each)):
            adapter, value = chosen[name], values[name]
            if self._older and self._saved.is_import and isinstance(adapter, adapters.Optimizer):
                value = adapters.by_number(name, value, self._tracked.layout()["optimizers"][name])
            if self._older:
                self._older.restore(adapter, value)
            elif isinstance(adapter, adapters.Optimizer) and not adapter.is_standard:
                adapter.set_groups(value)
            else:
                adapter.restore(value)
