"""A loader that Accelerate has prepared: its plain loader, and the book-keeping that it adds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from resumer.training.data.indexed import Indexed
from resumer.training.data.source import END, Context


class Prepared(Indexed):
    def __init__(self, shard: Any) -> None:
        super().__init__(shard.base_dataloader)
        self.shard = shard
        self._open = False

    def begin(self, context: Context, turn: int, saved: Mapping[str, Any] | None) -> None:
        from accelerate.utils import synchronize_rng_states

        if self.shard.rng_types is not None and not saved:
            synchronize_rng_states(self.shard.rng_types, self.shard.synchronized_generator)
        self.shard.begin()
        self._open, self._turn = True, turn
        super().begin(context, turn, saved)

    def fetch(self) -> Any:
        from accelerate.utils import send_to_device

        if (batch := super().fetch()) is END:
            return END
        self._turn += 1
        self.shard.end_of_dataloader = self._turn == self.length  # `accumulate` steps on the last batch.
        return batch if self.shard.device is None else send_to_device(batch, self.shard.device)

    def close(self) -> None:
        super().close()
        if self._open:
            self._open = False
            self.shard.end()
