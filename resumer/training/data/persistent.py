"""Give an iterable dataset's persistent workers new seeds for each pass.

Their random state then depends on how many passes they have begun, and not on all that they drew in those.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from torch.utils.data import get_worker_info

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
