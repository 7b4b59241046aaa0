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
from resumer.rundir.findings import Found
from resumer.training.data import reach
from resumer.training.data.base import Context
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


def check_unchanged(loader: Any, context: Context, *, but_counters: bool) -> None:
    """At the start of a pass. Workers keep the dataset that they began with, but those of a resume get today's."""
    now = reach.settings({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
    then = context.workers.settings.setdefault(loader, now)
    for name in sorted(now.keys() & then.keys()):
        if repr(now[name]) != repr(then[name]) and not (but_counters and type(now[name]) is int):
            context.reporter.found(
                Found.UNSEEN,
                f"{name.removesuffix('[]')} has changed since the persistent workers were started. They never saw "
                "that, but those of a resume would. Set persistent_workers=False.",
                name.removesuffix("[]"),
            )
            return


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
