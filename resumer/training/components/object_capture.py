"""Write the script's objects into a state: those that have a name, and a table of all that the loop has changed."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.trees import State
from resumer.cpython import suspended
from resumer.snapshot import digests, entries, kinds, unseen
from resumer.snapshot.baseline import BoundaryObjects, name_of_slot, owned_by
from resumer.snapshot.graph import Node, name_of
from resumer.snapshot.kinds import Kind
from resumer.snapshot.writer import TableWriter
from resumer.training.state.changes import Changes

GENERATORS = ".generators"
_WORTH_NAMING_BYTES = 50_000_000


@dataclass
class CapturedObjects:
    state: State
    changed_slots: list[tuple[Node, str]]
    problems: dict[str, str]
    """The rest of a sentence about each thing that the state lacks, by its name."""
    bulkiest: tuple[str, int] | None
    """The name and bytes of a container that makes up most of a large state."""


def capture_objects(changes: Changes, *, at_end: bool, hash_all: bool) -> CapturedObjects:
    """Capture the objects at this boundary. Without `hash_all`, the caller has to check the baseline's `late` ones."""
    state = State()
    baseline = changes.baseline
    baseline.let_go(baseline.graph.nodes)
    with changes.at_boundary(at_end=at_end) as boundary:
        replaced = baseline.hash_all(but=() if hash_all else baseline.late)
        owned = set(map(id, changes.tracked.parameters().values()))
        writer = TableWriter(state, OBJECTS, replace(changes.known(replaced), owned=owned))
        changes.tracked.capture(
            changes.named().values(),
            lambda value, path: {"object": writer.write(path, [value], whole=True)},
            state,
        )
        changed = boundary.changes(owned_by(state))
        written, left_out = entries.write(writer, changed)
        table = entries.table_of(writer, boundary, written)
    if changes.is_logical:
        _add_digests(written, writer.blocks, state)
    state.trees[OBJECTS] = table | {"borrowed": sorted(state.borrowed)}
    state.add(GENERATORS, suspended.places(changes.generators()))
    problems = {
        name_of_slot(entry["path"], entry["slot"]): f"cannot be stored: {why}." for entry, why in left_out
    }
    problems |= _unseen(changes, boundary, writer.lost)
    problems |= changes.watched.changed(boundary.nodes)
    if not at_end and _misses_optimizers(changes, writer):
        problems["the optimizer"] = (
            "steps, but none of the script's variables leads to it, so it is not saved."
        )
    slots = [(change.node, change.slot) for change in changed]
    return CapturedObjects(state, slots, problems, _bulkiest(writer, state))


def _misses_optimizers(changes: Changes, writer: TableWriter) -> bool:
    """Return whether optimizers step, and the checkpoint has none of them. A library may keep them to itself."""
    if not changes.stepped or changes.tracked.has_optimizer():
        return False
    return not any(changes.baseline.graph.node_of(one) or writer.has(one) for one in changes.stepped)


def _unseen(
    changes: Changes, boundary: BoundaryObjects, lost: Iterable[tuple[str, Any, bool]]
) -> dict[str, str]:
    """Return a sentence for each object whose state no checkpoint can hold, by its name."""
    of_loader_parts = changes.ids_of_loader_parts() | set(map(id, changes.waiting()))
    by_id = {}
    for node in (*boundary.nodes, *changes.places.nodes):
        is_file = node.kind is Kind.LINK and kinds.is_file(node.cls)
        if node.parent and (is_file or node.kind in (Kind.UNSEEN, Kind.NATIVE)):
            value = node.get()
            why = None if value is None or id(value) in of_loader_parts else unseen.why(value)
            if why:
                by_id[id(value)] = name_of(node.path).rpartition(" .")[2], f"is {why}"
        for value in node.closed:
            why = unseen.why(value)
            if why:
                by_id[id(value)] = name_of(node.path), f"holds {why}"
    for name, value, has_place in lost:
        why = None if id(value) in of_loader_parts else unseen.why(value, is_lost=not has_place)
        if why:
            by_id.setdefault(id(value), (name, f"holds {why}"))
    return dict(by_id.values())


def _bulkiest(writer: TableWriter, state: State) -> tuple[str, int] | None:
    """Return the name and bytes of a container that makes up most of a large checkpoint, if there is one."""
    for name, size in writer.sizes.most_common(1):
        if size > _WORTH_NAMING_BYTES and 2 * size > sum(map(digests.size_of, state.tensors.values())):
            return name, size
    return None


def _add_digests(written: list[entries.Entry], blocks: list[dict[str, Any]], state: State) -> None:
    """Give each entry a digest, so that a resize can name what differs between the processes."""
    for entry in written:
        label = f"{OBJECTS}/{name_of_slot(entry['path'], entry['slot'])}"
        own = {name: tensor for name, tensor in state.tensors.items() if name.partition("#")[0] == label}
        first, end = entry.get("blocks", (0, 0))
        text = json.dumps([entry, blocks[first:end], list(tensors.fingerprint_all(own).values())])
        entry["digest"] = digests.of_bytes(text.encode())
