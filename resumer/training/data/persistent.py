"""Give a replayed loader's persistent workers new seeds for each pass.

Their random state then depends on how many passes they have begun, and not on all that they drew in those.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from resumer.patches import worker_seeds
from resumer.rundir.findings import Found
from resumer.training.data import reach
from resumer.training.data.base import Context
from resumer.training.state import randomness

NEVER_SEEN = (
    "has changed since the persistent workers were started. They never saw that, but those of a resume would. "
    "Set persistent_workers=False."
)


@dataclass(frozen=True)
class Reseeding:
    """A `worker_init_fn` around the script's own. It has the worker seeded anew for each pass after the first."""

    script_init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if self.script_init:
            self.script_init(worker)
        info = get_worker_info()
        generators = {**randomness.GLOBAL, **randomness.find(info and info.dataset, "dataset")}
        with randomness.preserved(generators):
            first_draws = {name: randomness.draw(generator) for name, generator in generators.items()}
        passes = itertools.count()

        def reseed() -> None:
            number = next(passes)
            if number > 0:
                for name, generator in generators.items():
                    randomness.seed_one(generator, randomness.derive(first_draws[name], number))

        worker_seeds.install_in_worker(reseed)


def settings_of(loader: Any) -> dict[str, Any]:
    """Return all that workers would see of the dataset and the `collate_fn`, if they were started now."""
    return reach.settings({"dataset": loader.dataset, "collate_fn": loader.collate_fn})


def first_change(then: Mapping[str, Any], now: Mapping[str, Any], *, but_counters: bool) -> str | None:
    """Return the name of a setting that differs. With `but_counters`, whole numbers may."""
    for name in sorted(now.keys() & then.keys()):
        if repr(now[name]) != repr(then[name]) and not (but_counters and type(now[name]) is int):
            return name.removesuffix("[]")
    return None


def check_unchanged(loader: Any, context: Context, *, but_counters: bool) -> None:
    """Report it if the dataset or the `collate_fn` has changed since the workers were started.

    Call this at the start of a pass. Workers keep the dataset that they began with, but those of a resume get today's.
    """
    now = settings_of(loader)
    name = first_change(context.workers.settings.setdefault(loader, now), now, but_counters=but_counters)
    if name:
        context.reporter.found(Found.UNSEEN, f"{name} {NEVER_SEEN}", name)


def among(stages: Iterable[Any]) -> list[DataLoader[Any]]:
    """Return those stages of a pipeline that are loaders with persistent workers."""
    loaders = (stage for stage in stages if issubclass(type(stage), DataLoader))
    return [loader for loader in loaders if vars(loader).get("persistent_workers")]


def have_started(loaders: Iterable[DataLoader[Any]]) -> bool:
    """Return whether any of the loaders has started its workers."""
    return any(vars(loader).get("_iterator") is not None for loader in loaders)


@contextlib.contextmanager
def reseeding(loaders: Sequence[Any]) -> Iterator[None]:
    """Apply `Reseeding` to the workers that the script's own loaders start inside the block."""
    for loader in loaders:
        loader.worker_init_fn = Reseeding(loader.worker_init_fn)
    try:
        yield
    finally:
        for loader in loaders:
            loader.worker_init_fn = loader.worker_init_fn.script_init
