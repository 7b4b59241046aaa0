"""`run.stream`: an endless iterator over a loader's passes, whose position is in every checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from resumer.cpython.wrapping import Resumable
from resumer.errors import InputError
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
        data = self.source and {"signature": self.source.signature, **self.source.position()}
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
