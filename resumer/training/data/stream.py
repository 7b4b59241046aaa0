"""`run.stream`: an endless iterator over a loader's passes, whose position is in every checkpoint."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from resumer.cpython.wrapping import Resumable
from resumer.errors import InputError
from resumer.training.data.base import END, Context, Source, Workers

T = TypeVar("T")


class Stream(Resumable, Generic[T]):
    """What `run.stream` returns."""

    def __init__(self, loader: Iterable[T], streams: Streams) -> None:
        self.loader, self._streams = loader, streams
        self._workers = Workers(keep_streaming=True)
        self.source: Source | None = None
        self._passes = self._index = 0

    def __iter__(self) -> Stream[T]:
        return self

    def __next__(self) -> T:
        while (batch := (self.source or self._begin(None)).fetch()) is END:
            if not self._index:
                raise InputError(
                    f"run.stream got no item from its {type(self.loader).__name__} in pass {self._passes + 1}. "
                    "Give it something that can be iterated again and again, such as a DataLoader."
                )
            self._close()
            self._passes, self._index = self._passes + 1, 0
        self._index += 1
        return batch  # type: ignore[no-any-return]

    def position(self) -> dict[str, Any]:
        data = self.source and {"signature": self.source.signature, **self.source.position()}
        return {"passes": self._passes, "index": self._index, "data": data}

    def restore(
        self, saved: Mapping[str, Any], check: Callable[[Mapping[str, Any], Mapping[str, Any]], None]
    ) -> None:
        """`check` is given the saved signature and the present one."""
        self._close()
        self._workers, self._passes, self._index = (
            Workers(keep_streaming=True),
            saved["passes"],
            saved["index"],
        )
        if saved["data"]:
            check(saved["data"]["signature"], self._streams.source_for(self.loader).signature)
            self._begin(saved["data"])

    def _begin(self, saved: Mapping[str, Any] | None) -> Source:
        self.source = self._streams.source_for(self.loader)
        self.source.begin(
            self._streams.context(self._passes, self._passes + 1, self._workers), self._index, saved
        )
        return self.source

    def _close(self) -> None:
        if self.source:
            self.source.close()
        self.source = None


class Streams:
    """The streams that the script holds, in the order in which it made them."""

    def __init__(
        self, source_for: Callable[[Any], Source], context: Callable[[int, int, Workers], Context]
    ) -> None:
        self.source_for, self.context = source_for, context
        self._made: list[weakref.ref[Stream[Any]]] = []

    def add(self, loader: Iterable[T]) -> Stream[T]:
        self.source_for(loader)  # It refuses what cannot be iterated.
        stream = Stream(loader, self)
        self._made = [*map(weakref.ref, self.living()), weakref.ref(stream)]
        return stream

    def living(self) -> list[Stream[Any]]:
        return [stream for reference in self._made if (stream := reference()) is not None]
