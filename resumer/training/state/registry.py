"""What the script asked to have saved."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from resumer.checkpoint.format.encode import State
from resumer.errors import InputError
from resumer.training.state import adapters, modules, randomness, variables
from resumer.training.state.adapters import Adapter


class Registry:
    """The tracked objects of one rank, by name."""

    def __init__(self, device: torch.device) -> None:
        self.common: dict[str, Adapter] = {}
        self.per_rank: dict[str, Adapter] = {}
        self.variables = variables.Variables()
        self.of_process = randomness.OfProcess(device)

    @property
    def process_generators(self) -> randomness.Generators:
        return self.of_process.get()

    def add(self, objects: Mapping[str, object], *, per_rank: bool) -> None:
        made = {}
        for name, target in objects.items():
            if not name.isidentifier():
                raise InputError(f"{name!r} cannot name tracked state. Use letters, digits and underscores.")
            made[name] = adapters.adapt(name, target)
        self.capture(made.values())  # What cannot be stored is refused now, not at the first save.
        for name in made:
            (self.common if per_rank else self.per_rank).pop(name, None)
        (self.per_rank if per_rank else self.common).update(made)

    def add_variables(self, frame: FrameType, names: Sequence[str]) -> None:
        self.variables.add(frame, names)
        self.capture([self.variables])
        self.common[variables.NAME] = self.variables

    def parts(self) -> list[Adapter]:
        """All adapters, those inside tracked containers too."""
        return [part for _, adapter in sorted(self.all.items()) for part in adapter.parts()]

    @property
    def all(self) -> dict[str, Adapter]:
        return {**self.common, **self.per_rank}

    def capture(self, chosen: Iterable[Adapter]) -> State:
        state = State()
        # Models first: a tensor that is also in some dict then goes by the model's name for it.
        with randomness.preserved(self.process_generators):  # Saving never changes the run.
            for adapter in sorted(chosen, key=lambda each: (not isinstance(each, adapters.Model), each.name)):
                try:
                    adapter.classify(state, state.add(adapter.name, adapter.get()))
                except RecursionError:
                    raise InputError(f"{adapter.name} holds itself, so it cannot be stored.") from None
        return state

    def targets(self, kind: type[Adapter]) -> dict[str, Any]:
        return {each.name: each.target for each in self.parts() if isinstance(each, kind)}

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
        for name, optimizer in self.targets(adapters.Optimizer).items():
            for number, parameter in enumerate(
                p for group in optimizer.param_groups for p in group["params"]
            ):
                named.setdefault(id(parameter), (f"{name}.{number}", parameter))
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
        return {"models": [name for name in models if "/" not in name], "optimizers": optimizers}
