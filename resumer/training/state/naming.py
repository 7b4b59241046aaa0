"""Name the models, optimizers and schedulers that the script has not named, after its variables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from resumer.snapshot import scopes
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import UNORDERED, Node, ObjectGraph, name_of
from resumer.training import extensions
from resumer.training.state import adapters, modules
from resumer.training.state.optimizers import parameters_in
from resumer.training.state.registry import Registry

Variables = dict[str, tuple[str, str]]
"""The scope and the variable that each name comes from."""

_NAMED = (nn.Module, torch.optim.Optimizer, LRScheduler)


def name_all(tracked: Registry, roots: Mapping[str, object], ignored: Collection[str]) -> Variables:
    """Track the unnamed models, optimizers and schedulers. The names given at an earlier loop are taken back."""
    tracked.drop_automatic(list(tracked.automatic))
    tracked.add(extensions.own_state.ask(None) or {}, per_rank=False)
    return name_others(tracked, roots, ignored)


def name_others(tracked: Registry, roots: Mapping[str, object], ignored: Collection[str]) -> Variables:
    """Track the models, optimizers and schedulers that have no name yet."""
    index = ObjectGraph(lambda node: issubclass(node.cls, (nn.Module, torch.Tensor)))
    index.add(roots)
    nodes = [node for node in index.nodes if issubclass(node.cls, _NAMED) and UNORDERED not in node.path]
    nodes = [node for node in nodes if not scopes.covers(ignored, name_of(node.path))]
    variables = {}
    for node in [*_models(tracked, nodes), *_others(tracked, nodes)]:
        name = _name_for(node)
        while name in tracked.objects or not name.isidentifier():
            name = f"_{name}"
        if tracked.add_automatic(name, node.get()) and node.parent and node.parent.cls is Scope:
            variables[name] = node.parent.step, node.step[1:]
    return variables


def _models(tracked: Registry, nodes: list[Node]) -> Iterator[Node]:
    """Yield the models to name: `model` first, then the largest, and none that shares a module with another."""
    explicit = tracked.targets(adapters.Model).values()
    taken: set[int] = set()
    for model in explicit:
        taken.update(map(id, model.modules()))
    trained: set[int] = set()
    for node in nodes:
        if issubclass(node.cls, torch.optim.Optimizer):
            trained.update(map(id, parameters_in(getattr(node.get(), "param_groups", ()))))
    candidates = [node for node in nodes if issubclass(node.cls, nn.Module)]
    for node in sorted(candidates, key=_preference):
        model = node.get()
        own = {id(module) for module in model.modules() if module._parameters or module._buffers}
        is_wanted = not explicit or not trained.isdisjoint(map(id, model.parameters()))
        if any(True for _ in model.parameters()) and is_wanted and taken.isdisjoint(own):
            taken |= own
            yield node


def _preference(node: Node) -> tuple[bool, int]:
    return _name_for(node) != "model", -len(modules.parameters(node.get()))


def _name_for(node: Node) -> str:
    """Return a name after the object's path, such as `lr_scheduler` for `self.lr_scheduler.scheduler`."""
    words = re.findall(r"\w+", name_of(node.path).removeprefix("self."))
    return "_".join(words[:-1] if len(words) > 1 and words[-2].endswith(words[-1]) else words)


def _others(tracked: Registry, nodes: list[Node]) -> Iterator[Node]:
    """Yield the optimizers and schedulers to name: those whose `state_dict` is known to hold all that matters."""
    taken = {id(part.target) for part in tracked.parts()}
    for node in nodes:
        if not issubclass(node.cls, nn.Module):
            adapter = adapters.adapt("", node.get())
            if adapter.is_standard and id(adapter.target) not in taken:
                taken.add(id(adapter.target))
                yield node


def follow(tracked: Registry, running: Mapping[str, Scope], variables: Variables) -> None:
    """Move each automatic name on to the object that its variable has now."""
    scope_names = {scope for scope, _ in variables.values()}
    values = {name: running[name].variables() for name in scope_names & running.keys()}
    for name, (scope, variable) in variables.items():
        now = values.get(scope, {}).get(variable)
        if now is not tracked.objects[name] and isinstance(now, _NAMED) and name in tracked.automatic:
            tracked.objects[name] = now
