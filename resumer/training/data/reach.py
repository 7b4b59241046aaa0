"""What the code of a dataset or a `collate_fn` can read: its objects at any depth, and the globals that it names."""

from __future__ import annotations

import ctypes
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format.encode import GENERATORS
from resumer.cpython import frames, liveness
from resumer.training.state.changes import digests, kinds
from resumer.training.state.changes.baseline import SMALL_BYTES
from resumer.training.state.changes.contents import Scope
from resumer.training.state.changes.index import Index, Node, name_of
from resumer.training.state.changes.kinds import Kind


def index_of(roots: Mapping[str, object]) -> Index:
    index = Index(with_globals=False)
    index.add(roots)
    seen: set[types.FunctionType] = set()
    for node in index.nodes:  # It grows meanwhile.
        for function in _functions(node):
            if function in seen or not frames.is_script_function(function):
                continue
            namespace = function.__globals__
            seen.add(function)
            names = sorted(liveness.names_used(function.__code__, "LOAD_GLOBAL") & namespace.keys())
            name = f"{function.__qualname__} "
            index.add({name: Scope(name, {each: namespace[each] for each in names})})
    return index


def _functions(node: Node) -> Iterator[types.FunctionType]:
    if node.cls is types.FunctionType:
        yield node.get()
    elif node.cls is not Scope and kinds.of_class(node.cls).of_script:
        members = (
            each for base in node.cls.__mro__ for name, each in vars(base).items() if name != "__init__"
        )
        yield from (each for each in members if type(each) is types.FunctionType)


def generators(roots: Mapping[str, object]) -> dict[str, Any]:
    """The generators of random numbers, by their paths."""
    nodes = (
        node for node in index_of(roots).nodes if node.kind is Kind.LINK and issubclass(node.cls, GENERATORS)
    )
    return {"".join(node.path): node.get() for node in nodes}


def settings(roots: Mapping[str, object]) -> dict[str, Any]:
    """The plain values and small arrays, by their names. Memory that processes share is left out."""
    found: dict[str, Any] = {}
    for node in index_of(roots).nodes:
        if issubclass(node.cls, (*kinds.GENERATORS, np.random.Generator, ctypes._SimpleCData)):
            continue
        name, value = name_of(node.path), node.get()
        for key, each in node.attributes.items():
            found[name_of([*node.path, f".{key}"])] = each.cls if type(each) is Node else each
        if node.kind is not Kind.ARRAY:
            found[f"{name}[]"] = node.bulk, [each.cls if type(each) is Node else each for each in node.items]
        elif digests.size_of(value) <= SMALL_BYTES and not _is_shared(value):
            found[f"{name}[]"] = digests.of_array(value)
    return found


def _is_shared(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return bool(array.is_shared())
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is not None and not (
        isinstance(array.base, torch.Tensor) and not array.base.is_shared()
    )
