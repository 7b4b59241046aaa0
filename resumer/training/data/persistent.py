"""Give a replayed loader's persistent workers new seeds for each pass.

Their random state then depends on how many passes they have begun, and not on all that they drew in those.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from resumer.patches import worker_seeds
from resumer.training.state import randomness


@dataclass(frozen=True)
class Reseeding:
    """A `worker_init_fn` around the script's own."""

    theirs: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if self.theirs:
            self.theirs(worker)
        info = get_worker_info()
        generators = {**randomness.GLOBAL, **randomness.find(info and info.dataset, "dataset")}
        with randomness.preserved(generators):
            first = {name: randomness.draw(generator) for name, generator in generators.items()}
        passes = itertools.count()

        def reseed() -> None:
            if number := next(passes):
                for name, generator in generators.items():
                    randomness.seed_one(generator, randomness.derive(first[name], number))

        worker_seeds.install_in_worker(reseed)


def among(stages: Iterable[Any]) -> list[Any]:
    """The loaders that have persistent workers."""
    return [
        each for each in stages if issubclass(type(each), DataLoader) and vars(each).get("persistent_workers")
    ]


def have_started(loaders: Iterable[Any]) -> bool:
    return any(vars(each).get("_iterator") is not None for each in loaders)


@contextlib.contextmanager
def reseeding(loaders: Sequence[Any]) -> Iterator[None]:
    """For the workers that the script's own loaders start inside the block."""
    for each in loaders:
        each.worker_init_fn = Reseeding(each.worker_init_fn)
    try:
        yield
    finally:
        for each in loaders:
            each.worker_init_fn = each.worker_init_fn.theirs
