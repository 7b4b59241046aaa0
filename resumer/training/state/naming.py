"""Name the models, optimizers and schedulers that the script has not named, after its variables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from resumer.snapshot import scopes
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import UNORDERED, Node, ObjectGraph, name_of
from resumer.training import extensions
from resumer.training.state import adapters, modules
from resumer.training.state.registry import Registry

Variables = dict[str, tuple[str, str]]
"""By a name: the scope and the variable that it comes from."""

_NAMED = (nn.Module, torch.optim.Optimizer, LRScheduler)


def name_all(tracked: Registry, roots: Mapping[str, object], ignored: Collection[str]) -> Variables:
    """It takes back the names that it gave at an earlier loop."""
    tracked.drop_automatic()
    tracked.add(extensions.own_state.ask(None) or {}, per_rank=False)
    index = ObjectGraph(lambda node: issubclass(node.cls, (nn.Module, torch.Tensor)))
    index.add(roots)
    found = [node for node in index.nodes if issubclass(node.cls, _NAMED) and UNORDERED not in node.path]
    found = [node for node in found if not scopes.covers(ignored, name_of(node.path))]
    variables = {}
    for node in [*_models(tracked, found), *_others(tracked, found)]:
        name = _name_for(node)
        while name in tracked.objects or not name.isidentifier():
            name = f"_{name}"
        if tracked.add_automatic(name, node.get()) and node.parent and node.parent.cls is Scope:
            variables[name] = node.parent.step, node.step[1:]
    return variables


def _models(tracked: Registry, found: list[Node]) -> Iterator[Node]:
    """`model` first, then the largest, and none that shares a module with another."""
    explicit = tracked.targets(adapters.Model).values()
    taken = {id(each) for model in explicit for each in model.modules()}
    optimizers = (node.get() for node in found if issubclass(node.cls, torch.optim.Optimizer))
    trained = {
        id(p) for each in optimizers for group in getattr(each, "param_groups", ()) for p in group["params"]
    }
    candidates = [node for node in found if issubclass(node.cls, nn.Module)]
    for node in sorted(candidates, key=_preference):
        model = node.get()
        own = {id(each) for each in model.modules() if each._parameters or each._buffers}
        is_wanted = not explicit or not trained.isdisjoint(map(id, model.parameters()))
        if any(True for _ in model.parameters()) and is_wanted and taken.isdisjoint(own):
            taken |= own
            yield node


def _preference(node: Node) -> tuple[bool, int]:
    return _name_for(node) != "model", -len(modules.parameters(node.get()))


def _name_for(node: Node) -> str:
    """`lr_scheduler` for `self.lr_scheduler.scheduler`."""
    words = re.findall(r"\w+", name_of(node.path).removeprefix("self."))
    return "_".join(words[:-1] if len(words) > 1 and words[-2].endswith(words[-1]) else words)


def _others(tracked: Registry, found: list[Node]) -> Iterator[Node]:
    """Only those whose `state_dict` is known to hold all that matters."""
    taken = {id(part.target) for part in tracked.parts()}
    for node in found:
        if not issubclass(node.cls, nn.Module):
            adapter: Any = adapters.adapt("", node.get())
            if adapter.is_standard and id(adapter.target) not in taken:
                taken.add(id(adapter.target))
                yield node


def follow(tracked: Registry, running: Mapping[str, Scope], variables: Variables) -> None:
    """A name moves on to the object that its variable has now."""
    values = {
        name: running[name].variables()
        for name in {scope for scope, _ in variables.values()} & running.keys()
    }
    for name, (scope, variable) in variables.items():
        now = values.get(scope, {}).get(variable)
        if now is not tracked.objects[name] and isinstance(now, _NAMED) and name in tracked.automatic:
            tracked.objects[name] = now
