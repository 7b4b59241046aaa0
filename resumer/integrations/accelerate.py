"""Accelerate: its prepared loaders and optimizers, and the state of the accelerator itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from resumer.training import extensions
from resumer.training.data.base import END, Context, Source
from resumer.training.data.indexed import Indexed, is_indexed
from resumer.training.data.iterated import Replayed
from resumer.training.extensions import is_a
from resumer.training.state.adapters import Adapter


class Prepared(Indexed):
    """A prepared loader: its plain loader, and the book-keeping that Accelerate adds."""

    def __init__(self, shard: Any) -> None:
        super().__init__(shard.base_dataloader)
        self.shard = shard
        self._open = False

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        from accelerate.utils import synchronize_rng_states

        if self.shard.rng_types is not None and not saved:
            synchronize_rng_states(self.shard.rng_types, self.shard.synchronized_generator)
        self.shard.begin()
        self._open = True
        self._index = index
        super().begin(context, index, saved)

    def fetch(self) -> Any:
        from accelerate.utils import send_to_device

        batch = super().fetch()
        if batch is END:
            return END
        self._index += 1
        self.shard.end_of_dataloader = self._index == self.length  # `accumulate` steps on the last batch.
        return batch if self.shard.device is None else send_to_device(batch, self.shard.device)

    def close(self) -> None:
        super().close()
        if self._open:
            self._open = False
            self.shard.end()


class AcceleratorState(Adapter):
    """The scaler, and the count of accumulated batches."""

    def get(self) -> Any:
        scaler = self.target.scaler
        return {"step": self.target.step, "scaler": scaler.state_dict() if scaler else None}

    def set(self, value: Any) -> None:
        self.target.step = value["step"]
        if self.target.scaler and value["scaler"]:
            self.target.scaler.load_state_dict(value["scaler"])


@extensions.adapter.register
def _adapter(target: Any, name: str) -> Adapter | None:
    return AcceleratorState(name, target) if is_a(target, "Accelerator") else None


@extensions.inner_optimizer.register
def _inner_optimizer(target: Any) -> Any:
    return target.optimizer if is_a(target, "AcceleratedOptimizer") else None


@extensions.source.register
def _source(loader: Any) -> Source | None:
    if is_a(loader, "DataLoaderShard") and is_indexed(loader.base_dataloader):
        return Prepared(loader)
    return Replayed(loader) if is_a(loader, "DataLoaderAdapter") else None
