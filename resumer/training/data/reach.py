"""What the code of a dataset or a `collate_fn` can read: its objects at any depth, and the globals that it names."""

from __future__ import annotations

import ctypes
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from resumer.checkpoint.format.encode import GENERATORS
from resumer.cpython import frames, liveness
from resumer.snapshot import digests, kinds
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import Node, ObjectGraph, name_of
from resumer.snapshot.kinds import Kind
from resumer.training.data import base
from resumer.training.data.pass_start import is_torchs


def index_of(
    roots: Mapping[str, object], is_skipped: Callable[[Node], bool] = lambda _: False
) -> ObjectGraph:
    index = ObjectGraph(is_skipped, with_globals=False)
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


def _with_classes(index: ObjectGraph) -> ObjectGraph:
    """Add the attributes of the script's classes, which their objects read as their own."""
    bases = {base for cls in {node.cls for node in index.nodes} for base in cls.__mro__}
    index.add(
        {
            f".{cls.__qualname__}": cls
            for cls in sorted(bases, key=kinds.class_name)
            if kinds.is_of_script(cls)
        }
    )
    return index


def inputs_of(loader: Any) -> list[Any]:
    """Return what a loader may read when a pass begins, apart from models and optimizers."""
    samplers = base.samplers_of(loader)
    is_indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    reads_samples_late = is_indexed and not loader.num_workers and all(map(is_torchs, samplers))

    def is_skipped(node: Node) -> bool:
        if issubclass(node.cls, (torch.nn.Module, torch.optim.Optimizer)):
            return True
        return reads_samples_late and node.get() is loader.dataset

    index = _with_classes(index_of({"loader": samplers if reads_samples_late else loader}, is_skipped))
    return [node.get() for node in index.nodes if node.kind is not Kind.NOT_SAVED]


def generators(roots: Mapping[str, object]) -> dict[str, Any]:
    """The generators of random numbers, by their paths."""
    nodes = (
        node for node in index_of(roots).nodes if node.kind is Kind.LINK and issubclass(node.cls, GENERATORS)
    )
    return {"".join(node.path): node.get() for node in nodes}


def settings(roots: Mapping[str, object]) -> dict[str, Any]:
    """Return the plain values, and digests of the others, by their names. Memory that processes share is left out."""
    found: dict[str, Any] = {}
    for node in _with_classes(index_of(roots)).nodes:
        if issubclass(node.cls, (*kinds.GENERATORS, np.random.Generator, ctypes._SimpleCData)):
            continue
        name, value = name_of(node.path), node.get()
        for key, each in node.attributes.items():
            found[name_of([*node.path, f".{key}"])] = each.cls if type(each) is Node else each
        if node.bulk is not None:
            found[f"{name}[]"] = [digests.of_items(value)]
        elif node.kind is not Kind.ARRAY:
            found[f"{name}[]"] = [each.cls if type(each) is Node else each for each in node.items]
        elif not digests.is_constant(value) and not _is_shared(value):
            found[f"{name}[]"] = [digests.of_array(value)]
    return found


def _is_shared(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return bool(array.is_shared())
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is not None and not (
        isinstance(array.base, torch.Tensor) and not array.base.is_shared()
    )
