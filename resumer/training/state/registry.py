"""The objects that have a name in a checkpoint. Their tensors are read and written without a walk."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from resumer.checkpoint.format.encode import Fallback, State
from resumer.errors import InputError
from resumer.snapshot.contents import Scope
from resumer.training.state import adapters, modules, randomness, variables
from resumer.training.state.adapters import Adapter

_SERIAL = itertools.count()


def _unique(value: object, path: str) -> Any:
    """In a state that is only compared with others: an object whose content is not known."""
    return {"object": next(_SERIAL)}


def _refuse_tensors(value: object, path: str) -> None:
    if isinstance(value, torch.Tensor):
        State().add(path, value)


class Registry:
    """Of one rank."""

    def __init__(self, device: torch.device) -> None:
        self.objects: dict[str, Any] = {}
        self.scope = Scope("tracked ", self.objects)
        """A name that is given to another object is a change like any other."""
        self.automatic: set[str] = set()
        """The names that the script did not give."""
        self.unnamed: Callable[[Any], dict[str, Any]] = lambda cls: {}
        """Given Parameter or Optimizer: all of the script's, by their paths."""
        self.variables = variables.Variables()
        self.of_process = randomness.OfProcess(device)
        self._per_rank: set[str] = set()

    @property
    def process_generators(self) -> randomness.Generators:
        return self.of_process.get()

    def add(self, objects: Mapping[str, object], *, per_rank: bool) -> None:
        for name in objects:
            if not name.isidentifier():
                raise InputError(f"{name!r} cannot name tracked state. Use letters, digits and underscores.")
        self.capture(list(itertools.starmap(adapters.adapt, objects.items())), _refuse_tensors)
        self.objects.update(objects)
        self.automatic -= objects.keys()
        self._per_rank = self._per_rank | objects.keys() if per_rank else self._per_rank - objects.keys()

    def add_automatic(self, name: str, target: object) -> bool:
        """One whose `state_dict` cannot be stored gets no name. It is saved as any other object is."""
        adapter = adapters.adapt(name, target)
        try:
            self.capture([adapter], _refuse_tensors)
        except Exception:  # It may be the script's own code.
            return False
        self.objects[name] = target
        self.automatic.add(name)
        return True

    def drop_automatic(self) -> None:
        while self.automatic:
            del self.objects[self.automatic.pop()]

    def add_variables(self, frame: FrameType, names: Sequence[str]) -> None:
        self.variables.add(frame, names)
        self.capture([self.variables], _refuse_tensors)

    @property
    def all(self) -> dict[str, Adapter]:
        found = {name: adapters.adapt(name, target) for name, target in self.objects.items()}
        return found | ({variables.NAME: self.variables} if self.variables.in_use else {})

    @property
    def common(self) -> dict[str, Adapter]:
        return {name: each for name, each in self.all.items() if name not in self._per_rank}

    @property
    def per_rank(self) -> dict[str, Adapter]:
        return {name: adapters.adapt(name, self.objects[name]) for name in sorted(self._per_rank)}

    def parts(self) -> list[Adapter]:
        """All adapters, those inside tracked containers too."""
        return [part for _, adapter in sorted(self.all.items()) for part in adapter.parts()]

    def capture(
        self, chosen: Iterable[Adapter], fallback: Fallback = _unique, state: State | None = None
    ) -> State:
        state = state or State()
        # Models first: a tensor that is also in some dict then goes by the model's name for it.
        with randomness.preserved(self.process_generators):  # Saving never changes the run.
            for adapter in sorted(chosen, key=lambda each: (not isinstance(each, adapters.Model), each.name)):
                try:
                    adapter.classify(state, state.add(adapter.name, adapter.get(), fallback))
                except Exception as error:  # The walk can do without a `state_dict` that fails.
                    if adapter.is_standard or (isinstance(error, InputError) and fallback is _refuse_tensors):
                        raise
                    state.trees[adapter.name] = fallback(adapter.target, adapter.name)
        return state

    def targets(self, kind: type[Adapter]) -> dict[str, Any]:
        return {each.name: each.target for each in self.parts() if isinstance(each, kind)}

    def submodules(self) -> dict[str, nn.Module]:
        """Of all named models, under names that do not depend on wrappers."""
        models = self.targets(adapters.Model).items()
        return {
            f"{name}.{key}".rstrip("."): each for name, model in models for key, each in modules.bare(model)
        }

    def has_optimizer(self) -> bool:
        return bool(self.targets(adapters.Optimizer) or self.unnamed(torch.optim.Optimizer))

    def generators(self) -> dict[str, Any]:
        found = self.targets(adapters.Generator)
        for name, container in self.targets(adapters.Container).items():
            found.update(randomness.find(container, name))
        return found

    def parameters(self) -> dict[str, nn.Parameter]:
        """Each once, under a name that is the same in every attempt."""
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for name, model in self.targets(adapters.Model).items():
            for key, parameter in modules.parameters(model).items():
                named.setdefault(id(parameter), (f"{name}.{key}", parameter))
        for part in self.parts():
            for number, parameter in enumerate(
                part.parameters() if isinstance(part, adapters.Optimizer) else ()
            ):
                named.setdefault(id(parameter), (f"{part.name}.{number}", parameter))
        for name, parameter in self.unnamed(nn.Parameter).items():
            if id(parameter) not in named and parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                named[id(parameter)] = name, parameter
        return dict(named.values())

    def layout(self) -> dict[str, Any]:
        """What an export needs to know, and cannot tell from the state alone."""
        models = self.targets(adapters.Model)
        keys = {id(p): key for model in models.values() for key, p in modules.parameters(model).items()}
        optimizers = {
            name: [
                keys.get(id(parameter)) for group in optimizer.param_groups for parameter in group["params"]
            ]
            for name, optimizer in self.targets(adapters.Optimizer).items()
        }
        names = [name for name in models if "/" not in name]
        return {
            "models": names,
            "optimizers": optimizers,
            "is_flat": any(each.is_flat for each in self.parts()),
        }
