"""The data that a rank has open: the passes of its loops, and the endless iterators of `run.stream`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from resumer.cpython.wrapping import Resumable
from resumer.errors import InputError
from resumer.training.data import base
from resumer.training.data.base import END, Context, Source, Workers

T = TypeVar("T")


class Stream(Resumable, Generic[T]):
    """The iterator that `run.stream` returns. It begins a new pass whenever one ends."""

    def __init__(
        self,
        loader: Iterable[T],
        source_for: Callable[[Any], Source],
        context: Callable[[int, int, Workers], Context],
    ) -> None:
        source_for(loader)  # It refuses what cannot be iterated.
        self.loader = loader
        self._source_for = source_for
        self._context = context
        self._workers = Workers(keep_streaming=True)
        self.source: Source | None = None
        self._passes = self._index = 0

    def __iter__(self) -> Stream[T]:
        return self

    def __next__(self) -> T:
        while True:
            batch: T = (self.source or self._begin(None)).fetch()
            if batch is not END:
                self._index += 1
                return batch
            if not self._index:
                raise InputError(
                    f"run.stream got no item from its {type(self.loader).__name__} in pass {self._passes + 1}. "
                    "Give it something that can be iterated again and again, such as a DataLoader."
                )
            self._close()
            self._passes += 1
            self._index = 0

    def position(self) -> dict[str, Any]:
        data = self.source and base.saved_position(self.source)
        return {"passes": self._passes, "index": self._index, "data": data}

    def restore(
        self, saved: Mapping[str, Any], check: Callable[[Mapping[str, Any], Mapping[str, Any]], None]
    ) -> None:
        """Go back to a saved position. `check` is first given the saved signature and the present one."""
        self._close()
        self._workers = Workers(keep_streaming=True)
        self._passes = saved["passes"]
        self._index = saved["index"]
        if saved["data"]:
            check(saved["data"]["signature"], self._source_for(self.loader).signature)
            self._begin(saved["data"])

    def _begin(self, saved: Mapping[str, Any] | None) -> Source:
        self.source = self._source_for(self.loader)
        context = self._context(self._passes, self._passes + 1, self._workers)
        self.source.begin(context, self._index, saved)
        return self.source

    def _close(self) -> None:
        if self.source:
            self.source.close()
        self.source = None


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

    def loader_parts(self) -> list[tuple[Any, bool]]:
        """Return all that the loaders are made of, and for each whether it saves its own position."""
        parts = []
        for source in self.sources():
            loader = source.loader
            if loader is None:
                continue
            inside = [getattr(loader, "dataset", None), *base.samplers_of(loader)]
            inside += base.parts_of(loader).values()
            parts.append((loader, source.saves_itself))
            parts += [(part, False) for part in inside if part is not None]
        return parts
