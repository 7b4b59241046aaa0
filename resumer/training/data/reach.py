"""What the code of a dataset or a `collate_fn` can read: its objects at any depth, and the globals that it names."""

from __future__ import annotations

import ctypes
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from resumer.checkpoint.format.trees import GENERATORS
from resumer.cpython import frames, liveness
from resumer.rundir.findings import Found
from resumer.snapshot import digests, kinds
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import Node, ObjectGraph, name_of
from resumer.snapshot.kinds import Kind
from resumer.training.data import base

NEVER_SEEN = (
    "has changed since the persistent workers were started. They never saw that, but those of a resume would. "
    "Set persistent_workers=False."
)


def inputs_of(loader: Any) -> list[Any]:
    """Return what a loader may read when a pass begins, apart from models and optimizers."""
    samplers = base.samplers_of(loader)
    is_indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    reads_samples_late = is_indexed and not loader.num_workers and all(map(base.is_torchs, samplers))

    def is_skipped(node: Node) -> bool:
        if issubclass(node.cls, (torch.nn.Module, torch.optim.Optimizer)):
            return True
        return reads_samples_late and node.get() is loader.dataset

    graph = _with_classes(graph_of({"loader": samplers if reads_samples_late else loader}, is_skipped))
    return [node.get() for node in graph.nodes if node.kind is not Kind.NOT_SAVED]


def generators(roots: Mapping[str, object]) -> dict[str, Any]:
    """Return the generators of random numbers that the roots can reach, by their paths."""
    links = (node for node in graph_of(roots).nodes if node.kind is Kind.LINK)
    return {"".join(node.path): node.get() for node in links if issubclass(node.cls, GENERATORS)}


def settings(roots: Mapping[str, object], *, but_unsaved: bool = False) -> dict[str, Any]:
    """Return the plain values, and digests of the others, by their names. Memory that processes share is left out.

    With `but_unsaved`, what belongs to a process counts as None. Datasets open their archives at the first sample.
    """
    values: dict[str, Any] = {}
    for node in _with_classes(graph_of(roots)).nodes:
        if issubclass(node.cls, (*kinds.GENERATORS, np.random.Generator, ctypes._SimpleCData)):
            continue
        items_name = f"{name_of(node.path)}[]"
        target = node.get()
        if but_unsaved and _is_of_process(node):
            continue
        for key, child in node.attributes.items():
            if but_unsaved and type(child) is Node and _is_of_process(child):
                continue
            values[name_of([*node.path, f".{key}"])] = child.cls if type(child) is Node else child
        if node.bulk is not None:
            values[items_name] = [digests.of_items(target)]
        elif node.kind is not Kind.ARRAY:
            values[items_name] = [child.cls if type(child) is Node else child for child in node.items]
        elif not digests.is_constant(target) and not _is_shared(target):
            values[items_name] = [digests.of_array(target)]
    return values


def _is_of_process(node: Node) -> bool:
    return node.kind is Kind.NOT_SAVED or kinds.is_file(node.cls)


def graph_of(
    roots: Mapping[str, object], is_skipped: Callable[[Node], bool] = lambda _: False
) -> ObjectGraph:
    """Walk the roots, and the globals that the script's functions and methods among them name."""
    graph = ObjectGraph(is_skipped, with_globals=False)
    graph.add(roots)
    seen: set[types.FunctionType] = set()
    for node in graph.nodes:  # It grows meanwhile.
        for function in _functions(node):
            if function in seen or not frames.is_script_function(function):
                continue
            seen.add(function)
            namespace = function.__globals__
            names = sorted(liveness.names_used(function.__code__, "LOAD_GLOBAL") & namespace.keys())
            label = f"{function.__qualname__} "
            graph.add({label: Scope(label, {name: namespace[name] for name in names})})
    return graph


def _functions(node: Node) -> Iterator[types.FunctionType]:
    """Yield the node's function or, for an object of one of the script's classes, its methods but `__init__`."""
    if node.cls is types.FunctionType:
        yield node.get()
    elif node.cls is not Scope and kinds.of_class(node.cls).of_script:
        for cls in node.cls.__mro__:
            for name, member in vars(cls).items():
                if name != "__init__" and type(member) is types.FunctionType:
                    yield member


def _with_classes(graph: ObjectGraph) -> ObjectGraph:
    """Add the attributes of the script's classes, which their objects read as their own."""
    classes: set[type] = set()
    for cls in {node.cls for node in graph.nodes}:
        classes.update(cls.__mro__)
    in_order = sorted(classes, key=kinds.class_name)
    graph.add({f".{cls.__qualname__}": cls for cls in in_order if kinds.is_of_script(cls)})
    return graph


def _is_shared(array: Any) -> bool:
    """Return whether other processes may see the array's memory. Any buffer from outside NumPy and torch may be."""
    if isinstance(array, torch.Tensor):
        return bool(array.is_shared())
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array.base, torch.Tensor):
        return bool(array.base.is_shared())
    return array.base is not None


# Persistent workers keep the dataset that they began with


def seen_by_workers(loader: Any) -> dict[str, Any]:
    """Return all that workers would see of the dataset and the `collate_fn`, if they were started now."""
    return settings({"dataset": loader.dataset, "collate_fn": loader.collate_fn})


def first_change(then: Mapping[str, Any], now: Mapping[str, Any], *, but_counters: bool) -> str | None:
    """Return the name of a setting that differs. With `but_counters`, whole numbers may."""
    for name in sorted(now.keys() & then.keys()):
        if repr(now[name]) != repr(then[name]) and not (but_counters and type(now[name]) is int):
            return name.removesuffix("[]")
    return None


def check_workers_see_same(loader: Any, context: base.Context, *, but_counters: bool) -> None:
    """Report it if the dataset or the `collate_fn` has changed since the workers were started.

    Call this at the start of a pass. Workers keep the dataset that they began with, but those of a resume get today's.
    """
    now = seen_by_workers(loader)
    name = first_change(context.workers.settings.setdefault(loader, now), now, but_counters=but_counters)
    if name:
        context.reporter.found(Found.UNSEEN, f"{name} {NEVER_SEEN}", name)
