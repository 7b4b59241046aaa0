"""Random generators: seed them, save them, and lend them to the data side without moving them."""

from __future__ import annotations

import contextlib
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from resumer.checkpoint.format.trees import GENERATORS, generator_state, set_generator_state
from resumer.device import cuda
from resumer.device.base import HOST
from resumer.snapshot import kinds

Generators = Mapping[str, Any]

GLOBAL: Generators = kinds.GLOBAL_GENERATORS

_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 64


def derive(*parts: object) -> int:
    """Return a seed that depends only on these parts. Stored runs depend on the text that is hashed."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed_one(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32 if isinstance(generator, np.random.RandomState) else seed)


def seed_each(generators: Generators, seed: int) -> None:
    """Seed each generator apart. Python, NumPy and torch share an algorithm, so one seed would give equal numbers."""
    for name, generator in generators.items():
        seed_one(generator, derive(seed, name))


def seed_process(seed: int) -> None:
    """Seed the global generators, as a script would with `torch.manual_seed` and its like."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class OfProcess:
    """The global generators, and those of the GPUs that the script uses. The rank's own GPU's is named "cuda"."""

    def __init__(self, device: torch.device) -> None:
        self._own = device.index if device.type == "cuda" else None
        self._gpus = {self._own} - {None}
        self.more: dict[str, Any] = {}

    def get(self) -> Generators:
        self._gpus |= cuda.in_use()
        gpus = sorted(index for index in self._gpus if index is not None)
        of_gpus = {"cuda" if index == self._own else f"cuda:{index}": cuda.generator(index) for index in gpus}
        return {**GLOBAL, **of_gpus, **self.more}

    def set(self, saved: Mapping[str, Any]) -> list[str]:
        """Restore the generators, and return the names of those in use that `saved` lacks."""
        if len(saved) > len(GLOBAL):  # The script may come to a saved GPU only later.
            self._gpus |= {index for index in range(cuda.count()) if f"cuda:{index}" in saved}
        generators = self.get()
        set_states(generators, saved)
        return [name for name in generators if name not in saved]


def states(generators: Generators) -> dict[str, Any]:
    return {name: generator_state(generator) for name, generator in generators.items()}


def same(one: Any, other: Any) -> bool:
    """Return whether two states of a generator are equal."""
    if isinstance(one, dict):
        return all(same(one[key], other[key]) for key in one)
    return bool((one == other).all() if isinstance(one, (np.ndarray, torch.Tensor)) else one == other)


def differing(these: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of these states that are not the same among the others."""
    return {name: state for name, state in these.items() if not same(state, others[name])}


def set_states(generators: Generators, saved: Mapping[str, Any]) -> None:
    for name, generator in generators.items():
        if name in saved:
            set_generator_state(generator, saved[name])


@contextlib.contextmanager
def preserved(generators: Generators) -> Iterator[None]:
    """Put the generators back afterwards to where they were."""
    before = states(generators)
    try:
        yield
    finally:  # Setting a GPU's generator has an effect even if the state is the same: see `has_hidden_dropout`.
        on_gpu = (
            name for name, generator in generators.items() if getattr(generator, "device", HOST) != HOST
        )
        unmoved = {name for name in on_gpu if same(before[name], generator_state(generators[name]))}
        set_states(generators, {name: state for name, state in before.items() if name not in unmoved})


def draw(generator: Any) -> int:
    """Draw one large number from any kind of generator."""
    if isinstance(generator, torch.Generator):
        return int(torch.randint(2**62, (), generator=generator, device=generator.device))
    return int(generator.random() * 2**53)


def find(root: object, path: str, depth: int = _SEARCH_DEPTH) -> dict[str, Any]:
    """Return the generators that an object keeps in its attributes, such as a sampler's or a transform's."""
    if isinstance(root, GENERATORS):
        is_global = any(root is generator for generator in GLOBAL.values())
        return {} if is_global or isinstance(root, random.SystemRandom) else {path: root}
    if not depth or isinstance(root, (type, types.ModuleType, types.FunctionType, torch.Tensor)):
        return {}
    children: Any = root if type(root) in (dict, list, tuple) else getattr(root, "__dict__", {})
    if len(children) > _SEARCH_WIDTH:
        return {}
    pairs = children.items() if isinstance(children, dict) else enumerate(children)
    generators = {}
    for name, child in pairs:
        generators.update(find(child, f"{path}.{name}", depth - 1))
    return generators


class PrivateStream:
    """A private state for some generators. Inside `with`, they have it. Outside, they have not moved."""

    def __init__(self, generators: Generators, seeds: Mapping[str, int]) -> None:
        self.generators = generators
        with preserved(generators):
            for name, generator in generators.items():
                seed_one(generator, seeds.get(name, derive(name)))
            self.inner = states(generators)

    def __enter__(self) -> None:
        self._outer = states(self.generators)
        set_states(self.generators, self.inner)

    def __exit__(self, *_: object) -> None:
        self.inner = states(self.generators)
        set_states(self.generators, self._outer)
