"""The iterators that the script's `for` statements hold. They tell the loop how they were left."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from resumer.cpython import exits, wrapping
from resumer.cpython.exits import Exit
from resumer.errors import ResumerError
from resumer.training.base.position import Site
from resumer.training.data.base import Source
from resumer.training.loop.loop import Loop

T = TypeVar("T")

_BEGUN = itertools.count()

Start = Callable[[Callable[[], Exit], Callable[[], None], list[int]], Generator[T, None, None]]


class LoopIterator(Generic[T]):
    """What `run.epochs`, `run.batches` and `run.steps` return."""

    def __init__(self, owner: OpenLoops, site: Site, start: Start[T], length: int | None) -> None:
        self._owner = owner
        self._site = site
        self._start = start
        self._length = length
        self.number = 0
        """Its place in the order in which the loops have begun."""
        self._items: Generator[T, None, None] | None = None
        self._left: list[Exit] = []  # Shared with the generator, which must not refer to this object.

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loop has no length")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        return _Cursor(self)

    def __next__(self) -> T:
        return self.advance(self)

    def advance(self, caller: object) -> T:
        """Return the next item. The first call starts the loop, and finds what is wrapped around `caller`."""
        left = self._left
        left.clear()
        if self._items is not None:
            return next(self._items)
        around = wrapping.find(self, caller)
        starts = [wrapping.count_of(counter) for counter in around.counters]
        self.number = next(_BEGUN)
        close_inside = functools.partial(self._owner.close_inside, self._site, self.number)
        self._items = self._start(lambda: left[0] if left else Exit.UNKNOWN, close_inside, starts)
        resuming = self._owner.loop.saved is not None
        self._owner.opened(self)
        item = next(self._items)
        self._adjust_wrappers(around, starts, resuming)
        return item

    def _adjust_wrappers(self, around: wrapping.Wrapping, starts: list[int], resuming: bool) -> None:
        """Move each `enumerate` to where the loop goes on, and report the wrappers that cannot be moved."""
        loop = self._owner.loop
        site = self._site
        skipped = loop.iterations_done
        if site.kind == "epochs":
            resuming = False
        else:
            starts = loop.position.levels[-1].counters or []
        pairs = zip(around.counters, starts, strict=True)
        moved = all(wrapping.set_count(counter, start + skipped) for counter, start in pairs)
        if skipped and (around.lost_counter or not moved):
            loop.reporter.inexact(
                f"{site} goes on in its middle, but the enumerate around it starts anew. Use run.batch, or put "
                "enumerate directly around the loop."
            )
        for name in around.stateful:
            fix = _FIXES.get(name, "Iterate the loop directly, and count with run.batch.")
            if skipped or resuming:
                loop.reporter.unrestored(
                    f"{name} around {site} started anew at step {loop.position.step}. {fix}"
                )
            else:
                loop.reporter.warn(f"{name} around {site} would start anew on a resume. {fix}")

    @property
    def was_left(self) -> bool:
        return bool(self._left)

    def released(self, how: Exit) -> None:
        """Note how a `for` statement has let go. The pass stays open while the script holds it in some other way."""
        self._left[:] = [how]

    def close(self) -> None:
        """End the loop here."""
        if self._items is not None and not self._items.gi_running:  # type: ignore[attr-defined]
            self._items.close()

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Close the loop, and save after a `break`. `exiting` is bound early, since at exit the globals may be gone."""
        if not exiting() and self._items is not None and os.getpid() == self._owner.pid:
            self.close()
            frame = exits.consumer()
            if self._left == [Exit.BREAK] and frame and exits.how_left(frame) is Exit.BREAK:
                self._owner.save_after_break(frame)


_FIXES = {
    "zip": "Make the other iterable `other = run.stream(...)`, and put it after the loop in the zip.",
    "islice": "Leave the loop with `if run.batch + 1 == n: break` instead.",
}


class _Cursor(Generic[T]):
    """What one `for` statement holds, so that its end shows even if a progress bar keeps the loop."""

    def __init__(self, iterator: LoopIterator[T]) -> None:
        self._iterator = iterator
        self._frame: int | None = None

    def __iter__(self) -> _Cursor[T]:
        return self

    def __next__(self) -> T:
        if self._frame is None:
            frame = exits.consumer()
            self._frame = id(frame) if frame and exits.is_at_for(frame) else 0
            del frame
        return self._iterator.advance(self)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._frame and not exiting():
            frame = exits.consumer()
            self._iterator.released(
                exits.how_left(frame) if frame and id(frame) == self._frame else Exit.UNKNOWN
            )


class OpenLoops:
    """Makes the iterators, and closes those that the script has left but still holds."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.pid = os.getpid()
        self._open: list[weakref.ref[LoopIterator[Any]]] = []

    def epochs(self, numbers: range, goes_on: Callable[[], object] = lambda: True) -> LoopIterator[int]:
        site = Site.here("epochs")

        def start(how_left: Callable[[], Exit], close_inside: Callable[[], None], _: list[int]) -> Any:
            return self.loop.epochs(site, numbers, goes_on, how_left, close_inside)

        return LoopIterator(self, site, start, None)

    def one_pass(self, kind: str, source: Source) -> LoopIterator[Any]:
        site = Site.here(kind)
        return LoopIterator(self, site, functools.partial(self.loop.iterate, site, source), source.length)

    def opened(self, iterator: LoopIterator[Any]) -> None:
        self.close_left()
        self._open = [weakref.ref(living) for living in (*reversed(self._living()), iterator)]

    def close_left(self) -> None:
        for iterator in self._living():
            if iterator.was_left:
                iterator.close()

    def close_inside(self, outer: Site, number: int) -> None:
        """Close the loops that began after this one, and that the script has left. An epoch ends any pass."""
        for iterator in self._living():
            is_pass_in_epoch = outer.kind == "epochs" and iterator._site.kind != "epochs"
            if iterator.number > number and (iterator.was_left or is_pass_in_epoch):
                iterator.close()

    def close_all(self) -> None:
        for iterator in self._living():
            iterator.close()

    def save_after_break(self, frame: FrameType) -> None:
        """Make the final save from a finalizer, where an error cannot be raised. It is tried again at exit."""
        try:
            self.loop.note_break(frame)
            self.loop.finish_if_left()
        except (ResumerError, RuntimeError) as error:
            self.loop.reporter.warn(f"the state at the end of the loop could not be saved: {error}")

    def _living(self) -> list[LoopIterator[Any]]:
        """Return the iterators that the script still holds, innermost first."""
        iterators = (reference() for reference in reversed(self._open))
        return [iterator for iterator in iterators if iterator is not None]
