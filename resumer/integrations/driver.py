"""Drive resumer's loop from a framework that has a loop of its own."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from typing import Any

from resumer.cpython.exits import Exit
from resumer.errors import InputError
from resumer.training.base.position import LoopPosition, Site
from resumer.training.data.base import END, Context, Source
from resumer.training.records import metrics
from resumer.training.run import Run


class Driver:
    """The framework calls `begin`, then `begin_epoch`, `fetch` and `end_epoch` as it goes, then `finish`."""

    def __init__(self, run: Run, name: str) -> None:
        self.run = run
        self.loop = run._loop
        self._name = name
        self._batches: Generator[Any, None, None] | None = None
        self._source: _Endable | None = None
        self._open = False
        self.reseed = run._state.random.reseed
        self.source_for = run._state.data.source_for
        self.group = run._state.group

    def begin(self, total_steps: int | None) -> bool:
        """Enter the loop over epochs. Return False if an earlier attempt has been through this training."""
        self.run._loops.close_left()
        if self.loop.is_inside:
            raise InputError(
                f"a {self._name} cannot train inside a loop of resumer's. Make the loop around it a plain Python loop. "
                "With `port`, name the loops to hold, as in `port: [train.py:31]`."
            )
        self._open = self.loop.open(Site.here(self._name))
        self.loop.reporter.progress.total_steps = total_steps
        return self._open

    def resumes_at(self) -> tuple[LoopPosition | None, bool]:
        """Return the checkpoint's position if it is yet to be reached, and whether that is in the coming loop."""
        position = self.loop.position
        saved = self.loop.saved
        if saved is None:
            return None, False
        number, _ = position.history.find(Site.here(self._name), position.loop)
        return saved, number == saved.loop

    def begin_epoch(self, epoch: int, source: Source) -> None:
        self.loop.begin_epoch(epoch)
        self._source = _Endable(source)
        self._batches = self.loop.iterate(Site(self._name), self._source, lambda: Exit.ERROR)

    def fetch(self) -> Any:
        """Return the next batch, or END. This is the boundary at which the run saves, stops and is restored."""
        assert self._batches is not None
        return next(self._batches, END)

    def end_epoch(self) -> None:
        """End the pass and its epoch. Frameworks count batches themselves, and do not ask for one after the last."""
        assert self._source is not None
        self._source.ended = True
        self.fetch()
        self.loop.end_epoch()

    def finish(self, *, for_good: bool) -> None:
        if self._open:
            self._open = False
            self.loop.close(for_good=for_good)

    def include(self, objects: Mapping[str, object]) -> None:
        """Save what changes in these objects of the framework's, even if no variable leads to them."""
        self.run._state.changes.more = dict(objects)

    def log(self, values: Mapping[str, Any]) -> None:
        self.run.log(**metrics.numbers_among(values))


class Wrapped(Source):
    """A source that passes its calls on to another."""

    can_hold_loops = False

    def __init__(self, inner: Source) -> None:
        super().__init__(inner.length)
        self.inner = inner
        self.signature = inner.signature
        self.loader = inner.loader

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        self.inner.begin(context, index, saved)
        self.in_use = self.inner.in_use

    def position(self) -> dict[str, Any]:
        return self.inner.position()

    def close(self) -> None:
        self.inner.close()


class _Endable(Wrapped):
    """A source that the driver can end ahead of its data."""

    ended = False

    def fetch(self) -> Any:
        return END if self.ended else self.inner.fetch()


class StateOf:
    """A pair of functions as something to track."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], None]) -> None:
        self.state_dict = get
        self.load_state_dict = put
