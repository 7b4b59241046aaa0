"""Resume torchdata's StatefulDataLoader over an iterable dataset from its `state_dict`, with `reseed=True`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from resumer.training import extensions
from resumer.training.data import base
from resumer.training.data.base import Context, Source
from resumer.training.data.iterated import Replayed, Stateful, state_is_exact
from resumer.training.extensions import is_a
from resumer.training.state import randomness


class _StatefulLoader(Stateful):
    """Iterates a copy of the script's loader, whose state also has the workers' generators."""

    def loader_to_iterate(self, context: Context) -> Any:
        loader = self.loader
        kept = context.workers.loaders
        if loader not in kept:
            dataset = _WithRandomState(self.dataset) if loader.num_workers else self.dataset
            names = ("batch_size", "drop_last", "snapshot_every_n_steps")
            kept[loader] = base.rebuilt(
                loader, type(loader), dataset=dataset, **{name: getattr(loader, name) for name in names}
            )
        kept[loader].collate_fn = loader.collate_fn
        kept[loader].generator.manual_seed(randomness.derive(self.pass_start.seed, context.rank))
        return kept[loader]


class _WithRandomState(IterableDataset[Any]):
    """Adds a worker's global generators to the state that torchdata collects from it."""

    def __init__(self, inner: Any) -> None:
        vars(self)["inner"] = inner

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.inner)  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        return {"inner": self.inner.state_dict(), "random": randomness.states(randomness.GLOBAL)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.inner.load_state_dict(state["inner"])
        randomness.set_states(randomness.GLOBAL, state["random"])


@extensions.source.register
def _source(loader: Any) -> Source | None:
    if not is_a(loader, "StatefulDataLoader") or is_a(loader, "DataLoaderAdapter"):
        return None
    if not isinstance(loader.dataset, IterableDataset):
        return None
    is_exact = base.iterates_plainly(loader) and state_is_exact(loader.dataset)
    return _StatefulLoader(loader) if is_exact else Replayed(loader)
