"""The passes and streams that are open, and the parts of their pipelines."""

from __future__ import annotations

import weakref
from typing import Any

from resumer.training.data import base, stages
from resumer.training.data.base import Source
from resumer.training.data.stream import Stream


class DataInUse:
    """`Data` keeps it up to date. The walk over the script's objects asks it which of them belong to a pass."""

    def __init__(self) -> None:
        self.passes: dict[int, Source] = {}
        """By the depth of their loops."""
        self._streams: list[weakref.ref[Stream[Any]]] = []

    def add_stream(self, stream: Stream[Any]) -> None:
        self._streams = [*map(weakref.ref, self.streams()), weakref.ref(stream)]

    def streams(self) -> list[Stream[Any]]:
        """Return the streams that the script still holds, in the order in which it made them."""
        streams = (reference() for reference in self._streams)
        return [stream for stream in streams if stream is not None]

    def sources(self) -> list[Source]:
        return [*self.passes.values(), *filter(None, (stream.source for stream in self.streams()))]

    def stages(self) -> list[tuple[Any, bool]]:
        """Return the parts of the pipelines, and for each whether it saves its own position."""
        parts = []
        for source in self.sources():
            loader = source.loader
            if loader is None:
                continue
            inside = [getattr(loader, "dataset", None), *base.samplers_of(loader)]
            inside += stages.find(loader).values()
            parts.append((loader, source.saves_itself))
            parts += [(part, False) for part in inside if part is not None]
        return parts
