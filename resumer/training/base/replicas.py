"""Find out which state is the same on all ranks. Only that is stored once."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Mapping, Sequence

import torch

from resumer.checkpoint.format.rankfile import checksum
from resumer.checkpoint.format.trees import State
from resumer.training.coordination.group import Group

LEAST_BYTES = 64 * 1024
"""A smaller object is written by each rank that has it."""

Fingerprints = Mapping[str, list[int]]


def digests(state: State, fingerprints: Fingerprints) -> dict[str, int]:
    """Return one number for each tree, under "tree NAME", and one for each tensor, under its name."""
    of_trees = {f"tree {name}": checksum(json.dumps(tree).encode()) for name, tree in state.trees.items()}
    # The hash of a tuple of whole numbers is the same in every process.
    return of_trees | {
        name: hash((_dtype_number(tensor.dtype), tensor.shape, *fingerprints.get(name, ())))
        for name, tensor in state.tensors.items()
    }


@functools.cache
def _dtype_number(dtype: torch.dtype) -> int:
    return checksum(str(dtype).encode())


def separate(state: State, fingerprints: Fingerprints, group: Group) -> tuple[State, State]:
    """Return the replicated part of the state, and the part that differs on some rank. Collective."""
    if group.size == 1:
        return state, State()
    own_digests = digests(state, fingerprints)
    if group.same(checksum(repr([*own_digests.values(), "\0".join(own_digests)]).encode())):
        return state, State()
    first_digests = group.broadcast(own_digests)
    differs = group.maximum([own_digests.get(name) != digest for name, digest in first_digests.items()])
    # In rank 0's order, so that every rank computes the same split.
    same = [name for name, different in zip(first_digests, differs, strict=True) if not different]
    same_trees = [name.removeprefix("tree ") for name in same if name.startswith("tree ")]
    shared = State(optimizer_owned=state.optimizer_owned, frozen=state.frozen)
    shared.trees = {name: state.trees[name] for name in same_trees}
    shared.tensors = {name: state.tensors[name] for name in same if name in state.tensors}
    own = State(optimizer_owned=state.optimizer_owned, frozen=state.frozen)
    own.trees = {name: tree for name, tree in state.trees.items() if name not in shared.trees}
    own.tensors = {name: tensor for name, tensor in state.tensors.items() if name not in shared.tensors}
    return shared, own


def writers_of(own: State, fingerprints: Fingerprints, group: Group) -> dict[str, int]:
    """Return the tensors of `own` that another rank writes, each with that rank. Collective.

    Ranks that have the same shards of an object, as under hybrid sharding, take turns to write them.
    """
    by_object: dict[str, list[str]] = {}
    for name in sorted(
        own.tensors.keys() & fingerprints.keys(), key=lambda name: (-own.tensors[name].nbytes, name)
    ):
        by_object.setdefault(name.partition("/")[0], []).append(name)
    tensor_digests = digests(State(tensors=own.tensors), fingerprints)
    objects = {}
    for owner, names in by_object.items():
        if sum(own.tensors[name].nbytes for name in names) >= LEAST_BYTES:
            digest = checksum(repr([(name, tensor_digests[name]) for name in names]).encode())
            objects[owner] = digest, len(names)
    writers: dict[str, int] = {}
    for owner, alike in (group.ask_first(objects or None, _ranks_alike) or {}).items():
        writers.update(zip(by_object[owner], itertools.cycle(alike)))
    return {name: rank for name, rank in writers.items() if rank != group.rank}


def _ranks_alike(of_ranks: Sequence[Mapping[str, tuple[int, int]] | None]) -> list[dict[str, list[int]]]:
    """Take each object's digest and count of tensors, by rank. Return up to so many ranks that have the same."""
    ranks: dict[tuple[str, int], list[int]] = {}
    for rank, objects in enumerate(of_ranks):
        for owner, (digest, _) in (objects or {}).items():
            ranks.setdefault((owner, digest), []).append(rank)
    return [
        {owner: ranks[owner, digest][:count] for owner, (digest, count) in (objects or {}).items()}
        for objects in of_ranks
    ]
