"""Find out which tracked state is the same on all ranks. Only that is stored once.

Comparing means that every rank reads all of its state. A background save spares training that wait: what
was alike at the save before is presumed to be so still, and is compared beside the next forward pass. Each
rank vouches for its own share as it was at the step. If another holds something else, nothing is committed.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence

import torch

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.encode import State
from resumer.checkpoint.format.rankfile import BLOCK, blocks_of, checksum
from resumer.checkpoint.writer import Part
from resumer.training.coordination.group import Group

LEAST_BYTES = 64 * 1024
"""A smaller object is written by each rank that has it."""

Fingerprints = Mapping[str, list[int]]


def digests(state: State, fingerprints: Fingerprints) -> dict[str, int]:
    """One number for each tree, and one for each tensor."""
    trees = {f"tree {name}": checksum(json.dumps(tree).encode()) for name, tree in state.trees.items()}
    # The hash of a tuple of whole numbers is the same in every process.
    return trees | {
        name: hash((_dtype_number(tensor.dtype), tensor.shape, *fingerprints.get(name, ())))
        for name, tensor in state.tensors.items()
    }


@functools.cache
def _dtype_number(dtype: torch.dtype) -> int:
    return checksum(str(dtype).encode())


def separate(state: State, fingerprints: Fingerprints, group: Group) -> tuple[State, State]:
    """The replicated part of the state, and the part that differs on some rank."""
    same = None
    if group.size > 1:
        mine = digests(state, fingerprints)
        if not group.same(checksum(repr([*mine.values(), "\0".join(mine)]).encode())):
            first = group.broadcast(mine)
            differs = group.maximum([mine.get(name) != digest for name, digest in first.items()])
            same = [name for name, different in zip(first, differs, strict=True) if not different]
    if same is None:
        return state, State()
    shared, own = (State(optimizer_owned=state.optimizer_owned, frozen=state.frozen) for _ in range(2))
    # In rank 0's order, so that every rank computes the same split.
    shared.trees = {name[5:]: state.trees[name[5:]] for name in same if name.startswith("tree ")}
    shared.tensors = {name: state.tensors[name] for name in same if name in state.tensors}
    own.trees = {name: tree for name, tree in state.trees.items() if name not in shared.trees}
    own.tensors = {name: tensor for name, tensor in state.tensors.items() if name not in shared.tensors}
    return shared, own


def writers_of(own: State, fingerprints: Fingerprints, group: Group) -> dict[str, int]:
    """Collective. Ranks that have the same shards of an object, as under hybrid sharding, take turns to write them.

    Returns the tensors that another rank writes, each with that rank.
    """
    by_object: dict[str, list[str]] = {}
    for name in sorted(
        own.tensors.keys() & fingerprints.keys(), key=lambda each: (-own.tensors[each].nbytes, each)
    ):
        by_object.setdefault(name.partition("/")[0], []).append(name)
    large = {
        key: names
        for key, names in by_object.items()
        if sum(own.tensors[each].nbytes for each in names) >= LEAST_BYTES
    }
    known = digests(State(tensors=own.tensors), fingerprints)
    mine = {
        key: checksum(repr([(name, known[name]) for name in names]).encode()) for key, names in large.items()
    }
    everyones = group.gather_any((group.rank, mine) if mine else None)
    found: dict[str, int] = {}
    for key, names in large.items():
        alike = [rank for rank, theirs in everyones if theirs.get(key) == mine[key]]
        found.update(zip(names, itertools.cycle(alike)))
    return {name: rank for name, rank in found.items() if rank != group.rank}


def assumable(shared: State, frozen: Iterable[str]) -> set[str]:
    """A device fingerprints its tensors in no time. Frozen ones need theirs, to be linked to."""
    optimizer_owned = shared.optimizer_owned.difference(frozen)
    return {name for name, tensor in shared.tensors.items() if name in optimizer_owned and tensor.is_cpu}


def late_digest(parts: Sequence[Part], assumed_replicated: set[str]) -> int:
    """Of the presumed tensors: this process's blocks as they were at the step, and the others as they are now."""
    vouched = {
        (piece.entry, piece.start // BLOCK + number): value
        for part in parts
        for file in part.files
        for piece in file.pieces
        for number, value in enumerate(piece.sums or ())
    }
    sums = [
        vouched.get((name, number)) or checksum(block)
        for name, tensor in parts[0].shared.tensors.items()
        if name in assumed_replicated
        for number, block in enumerate(blocks_of(tensors.memory(tensor)))
    ]
    return checksum(repr(sums).encode())
