"""Find out which tracked state is the same on all ranks. Only that is stored once."""

from __future__ import annotations

import json
from collections.abc import Mapping

import xxhash

from resumer.checkpoint.encode import State
from resumer.training.world import World

Marks = Mapping[str, list[int]]


def digests(state: State, marks: Marks) -> dict[str, int]:
    """One number for each tree, and one for each tensor."""
    digest = xxhash.xxh3_64_intdigest
    trees = {f"tree {name}": digest(json.dumps(tree).encode()) for name, tree in state.trees.items()}
    forms = {name: f"{tensor.dtype}{tensor.shape}{marks[name]}" for name, tensor in state.tensors.items()}
    return trees | {name: digest(form.encode()) for name, form in forms.items()}


def separate(state: State, marks: Marks, world: World) -> tuple[State, State]:
    """The replicated part of the state, and the part that differs on some rank."""
    same = None
    if world.size > 1:
        mine = digests(state, marks)
        if not world.same(xxhash.xxh3_64_intdigest(repr(mine).encode())):
            first = world.broadcast(mine)
            differs = world.maximum([mine.get(name) != digest for name, digest in first.items()])
            same = [name for name, different in zip(first, differs, strict=True) if not different]
    if same is None:
        return state, State()
    shared, own = (State(steady=state.steady, frozen=state.frozen) for _ in range(2))
    # In rank 0's order, so that every rank computes the same split.
    shared.trees = {name[5:]: state.trees[name[5:]] for name in same if name.startswith("tree ")}
    shared.tensors = {name: state.tensors[name] for name in same if name in state.tensors}
    own.trees = {name: tree for name, tree in state.trees.items() if name not in shared.trees}
    own.tensors = {name: tensor for name, tensor in state.tensors.items() if name not in shared.tensors}
    return shared, own
