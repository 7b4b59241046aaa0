"""`enumerate(run.batches(loader))` counts on from where a resumed pass left off.

Scripts decide by that number when to step, log and validate. Were it to start again from zero in the
middle of an epoch, the run would change in silence.
"""

from __future__ import annotations

import gc
import inspect
import linecache
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Turns(Generic[T]):
    """What `run.batches` and `run.steps` return."""

    def __init__(
        self,
        turns: Generator[T, None, None],
        length: int | None,
        skipped: Callable[[], int],
        warn: Callable[[str], None],
    ) -> None:
        self._turns, self._length, self._skipped, self._warn = turns, length, skipped, warn
        self._begun = self._winding = False
        self._line = _calling_line()

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no length")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Turns[T]:
        return self

    def __next__(self) -> T:
        if self._winding:
            return None  # type: ignore[return-value]
        item = next(self._turns)
        if not self._begun:
            self._begun = True
            if count := self._skipped():
                self._wind_on(count)
        return item

    def _wind_on(self, count: int) -> None:
        """An `enumerate` reads its count only after its iterator has answered, so it can be moved from here."""
        counters: list[Any] = [each for each in gc.get_referrers(self) if type(each) is enumerate]
        self._winding = True
        for counter in counters:
            if counter.__reduce__()[1][1] <= 1:  # Otherwise the script has set the start by itself.
                for _ in range(count):
                    next(counter)
        self._winding = False
        if not counters and "enumerate(" in self._line:
            self._warn(
                "this epoch goes on in its middle, but the script's enumerate starts from zero. Use run.batch, "
                "or put enumerate directly around run.batches."
            )


def _calling_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("resumer."):
        frame = frame.f_back
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
