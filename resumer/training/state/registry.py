"""Keep the objects that have a name in a checkpoint. Their tensors are read and written without a walk.

The models, optimizers and schedulers that the script has not named are named after its variables.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from resumer.checkpoint.format.trees import Fallback, State
from resumer.errors import InputError
from resumer.snapshot import scopes
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import UNORDERED, Node, ObjectGraph, name_of
from resumer.training.state import adapters, modules, randomness, variables
from resumer.training.state.adapters import Adapter
from resumer.training.state.optimizers import parameters_in

_SERIAL = itertools.count()
_NAMED = (nn.Module, torch.optim.Optimizer, LRScheduler)
"""The classes whose objects get a name even if the script gives them none."""


class _Origin(NamedTuple):
    """Where a name comes from that the script did not give."""

    depth: int
    """That of the loop at whose start it was given, or -1 for the set-up."""
    variable: tuple[str, str] | None
    """The scope and the variable that held the object, if one did."""


def _unique(value: object, path: str) -> Any:
    """Stand in for an object whose content is not known, in a state that is only compared with others."""
    return {"object": next(_SERIAL)}


def _refuse_tensors(value: object, path: str) -> None:
    """Raise for a tensor that cannot be stored. Any other such value is left to the table of objects."""
    if isinstance(value, torch.Tensor):
        State().add(path, value)


class Registry:
    """The tracked objects of one rank."""

    def __init__(self, device: torch.device) -> None:
        self.objects: dict[str, Any] = {}
        self.scope = Scope("tracked ", self.objects)
        """The names as variables, so that giving one to another object is a change like any other."""
        self.automatic: dict[str, _Origin] = {}
        """The names that the script did not give."""
        self._unnamed: dict[type, dict[str, Node]] = {}
        """The script's other parameters and optimizers, by their class and then by their paths."""
        self.variables = variables.Variables()
        self.of_process = randomness.OfProcess(device)
        self._per_rank: set[str] = set()

    @property
    def process_generators(self) -> randomness.Generators:
        return self.of_process.get()

    def add(self, objects: Mapping[str, object], *, per_rank: bool) -> None:
        """Track these objects under the names that the script gives them."""
        for name in objects:
            if not name.isidentifier():
                raise InputError(f"{name!r} cannot name tracked state. Use letters, digits and underscores.")
        self.capture(list(itertools.starmap(adapters.adapt, objects.items())), _refuse_tensors)
        self.objects.update(objects)
        self.automatic = {name: origin for name, origin in self.automatic.items() if name not in objects}
        if per_rank:
            self._per_rank.update(objects)
        else:
            self._per_rank.difference_update(objects)

    def name_others(self, roots: Mapping[str, object], ignored: Collection[str], depth: int) -> bool:
        """Track the models, optimizers and schedulers that have no name yet, and return whether there were any.

        One whose `state_dict` cannot be stored gets no name. It is saved as any other object is.
        """
        graph = ObjectGraph(lambda node: issubclass(node.cls, (nn.Module, torch.Tensor)))
        graph.add(roots)
        nodes = [node for node in graph.nodes if issubclass(node.cls, _NAMED) and UNORDERED not in node.path]
        nodes = [node for node in nodes if not scopes.covers(ignored, name_of(node.path))]
        count = len(self.objects)
        for node in [*_models_to_name(self, nodes), *_others_to_name(self, nodes)]:
            name = _name_for(node)
            while name in self.objects or not name.isidentifier():
                name = f"_{name}"
            adapter = adapters.adapt(name, node.get())
            try:
                self.capture([adapter], _refuse_tensors)
            except Exception:  # It may be the script's own code.
                continue
            self.objects[name] = node.get()
            variable = (node.parent.step, node.step[1:]) if node.parent and node.parent.cls is Scope else None
            self.automatic[name] = _Origin(depth, variable)
        return len(self.objects) > count

    def follow_variables(self, running: Mapping[str, Scope]) -> None:
        """Move each automatic name on to the object that its variable has now."""
        held = {name: origin.variable for name, origin in self.automatic.items() if origin.variable}
        values = {scope: running[scope].variables() for scope in running.keys() & dict(held.values())}
        for name, (scope, variable) in held.items():
            now = values.get(scope, {}).get(variable)
            if isinstance(now, _NAMED):
                self.objects[name] = now

    def drop_automatic(self, depth: int) -> None:
        """Take back the names that were given at the starts of the loops from this depth on."""
        for name, origin in list(self.automatic.items()):
            if origin.depth >= depth:
                del self.automatic[name]
                del self.objects[name]

    def add_variables(self, frame: FrameType, names: Sequence[str]) -> None:
        self.variables.add(frame, names)
        self.capture([self.variables], _refuse_tensors)

    @property
    def all(self) -> dict[str, Adapter]:
        return self._adapters(())

    def _adapters(self, but: Any) -> dict[str, Adapter]:
        wanted = {name: target for name, target in self.objects.items() if not isinstance(target, but)}
        by_name = {name: adapters.adapt(name, target) for name, target in wanted.items()}
        return by_name | ({variables.VARIABLES: self.variables} if self.variables.callers else {})

    @property
    def common(self) -> dict[str, Adapter]:
        return {name: adapter for name, adapter in self.all.items() if name not in self._per_rank}

    @property
    def per_rank(self) -> dict[str, Adapter]:
        return {name: adapters.adapt(name, self.objects[name]) for name in sorted(self._per_rank)}

    def parts(self, but: Any = ()) -> list[Adapter]:
        """Return all adapters, those inside tracked containers too. Names of the classes in `but` are left out."""
        by_name = sorted(self._adapters(but).items())
        return list(itertools.chain.from_iterable(adapter.parts() for _, adapter in by_name))

    def capture(
        self, chosen: Iterable[Adapter], fallback: Fallback = _unique, state: State | None = None
    ) -> State:
        """Add the states of the chosen objects to `state`, or to a new one, and return it."""
        state = state or State()
        # Models first: a tensor that is also in some dict then goes by the model's name for it.
        with randomness.preserved(self.process_generators):  # Saving never changes the run.
            for adapter in sorted(chosen, key=lambda part: (not isinstance(part, adapters.Model), part.name)):
                try:
                    adapter.classify(state, state.add(adapter.name, adapter.get(), fallback))
                except Exception as error:  # The walk can do without a `state_dict` that fails.
                    if adapter.is_standard or (isinstance(error, InputError) and fallback is _refuse_tensors):
                        raise
                    state.trees[adapter.name] = fallback(adapter.target, adapter.name)
        return state

    def targets(self, kind: type[Adapter]) -> dict[str, Any]:
        """Return the objects that have this kind of adapter, by their names."""
        return {part.name: part.target for part in self.parts() if isinstance(part, kind)}

    def submodules(self) -> dict[str, nn.Module]:
        """Return the modules of all tracked models, under names that do not depend on wrappers."""
        submodules = {}
        for name, model in self.targets(adapters.Model).items():
            submodules.update({f"{name}.{key}".rstrip("."): module for key, module in modules.bare(model)})
        return submodules

    def note_unnamed(self, nodes: Sequence[Node]) -> None:
        """Take note of the parameters and optimizers among the script's objects, in place of any noted before."""
        self._unnamed = {}
        named = set(map(id, self.parameters().values())) if nodes else set()
        for cls in (nn.Parameter, torch.optim.Optimizer):
            of_class = (node for node in nodes if issubclass(node.cls, cls))
            self._unnamed[cls] = {
                name_of(node.path): node for node in of_class if id(node.get()) not in named
            }

    def _living_unnamed(self, cls: type) -> dict[str, Any]:
        nodes = self._unnamed.get(cls, {})
        return {name: node.get() for name, node in nodes.items() if node.get() is not None}

    def has_optimizer(self) -> bool:
        return bool(self.targets(adapters.Optimizer) or self._living_unnamed(torch.optim.Optimizer))

    def generators(self) -> dict[str, Any]:
        """Return the tracked random generators, those inside tracked containers too."""
        parts = self.parts(but=nn.Module)
        generators = {part.name: part.target for part in parts if isinstance(part, adapters.Generator)}
        for part in parts:
            if isinstance(part, adapters.Container):
                generators.update(randomness.find(part.target, part.name))
        return generators

    def parameters(self) -> dict[str, nn.Parameter]:
        """Return each of the script's parameters once, under a name that is the same in every attempt."""
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for name, model in self.targets(adapters.Model).items():
            for key, parameter in modules.parameters(model).items():
                named.setdefault(id(parameter), (f"{name}.{key}", parameter))
        for part in self.parts():
            if isinstance(part, adapters.Optimizer):
                for number, parameter in enumerate(part.parameters()):
                    named.setdefault(id(parameter), (f"{part.name}.{number}", parameter))
        for name, parameter in self._living_unnamed(nn.Parameter).items():
            if id(parameter) not in named and parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                named[id(parameter)] = name, parameter
        return dict(named.values())

    def layout(self) -> dict[str, Any]:
        """Return what an export needs to know, and cannot tell from the state alone."""
        models = self.targets(adapters.Model)
        keys = {}
        for model in models.values():
            keys.update({id(parameter): key for key, parameter in modules.parameters(model).items()})
        optimizers = {}
        for name, optimizer in self.targets(adapters.Optimizer).items():
            optimizers[name] = [
                keys.get(id(parameter)) for parameter in parameters_in(optimizer.param_groups)
            ]
        return {
            "models": [name for name in models if "/" not in name],
            "optimizers": optimizers,
            "is_flat": any(part.is_flat for part in self.parts()),
        }


# Choosing what to name


def _models_to_name(tracked: Registry, nodes: list[Node]) -> Iterator[Node]:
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


def _others_to_name(tracked: Registry, nodes: list[Node]) -> Iterator[Node]:
    """Yield the optimizers and schedulers to name: those whose `state_dict` is known to hold all that matters."""
    taken = {id(part.target) for part in tracked.parts()}
    for node in nodes:
        if not issubclass(node.cls, nn.Module):
            adapter = adapters.adapt("", node.get())
            if adapter.is_standard and id(adapter.target) not in taken:
                taken.add(id(adapter.target))
                yield node
