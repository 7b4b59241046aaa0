"""The script's loops: where the run is in them, and what happens between two iterations.

Loops nest to any depth, and each is one level of the position. An iteration that holds no other loop is a step. A save
happens just before a step's batch is handed out, once it is known that there is one. So a resumed loop always has a
batch left, and a stop in an epoch's last step waits until the code at the epoch's end has run.
"""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from resumer.cpython.exits import Exit
from resumer.errors import InputError, Refused
from resumer.patches.stop_signals import Stop
from resumer.training.base.position import Level, Site
from resumer.training.data.base import END, Counting, Source
from resumer.training.data.batches import fingerprint
from resumer.training.legacy import unrecorded
from resumer.training.loop.outermost import OutermostLoops, Phase

_UNKNOWN = sys.maxsize


@dataclass(eq=False)
class _OpenLoop:
    """One level of the position, with all that no checkpoint needs of it."""

    site: Site
    level: Level
    depth: int
    inner_loops_before: int
    """How many loops the last iteration at this site held."""
    source: Source | None = None
    """None for a loop over epochs."""
    epochs: range = range(0)
    has_inner_loop: bool = False
    has_waypoint: bool = False
    is_cut_short: bool = False
    """This iteration has left a loop inside it early, or was itself left before it counted as a step."""


class Loop(OutermostLoops):
    """One rank's position in the script's loops. Only the training thread calls it."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._open: list[_OpenLoop] = []
        self._inner_loops_at: dict[str, int] = {}

    @property
    def iterations_done(self) -> int:
        """Return how many iterations of the innermost loop have ended."""
        current = self._open[-1]
        index = current.level.index
        return index if current.source else bisect.bisect_left(current.epochs, index)

    # Entering and leaving a loop

    def open(self, site: Site, source: Source | None = None) -> bool:
        """Enter a loop over epochs, or a pass over the source. Return False if an earlier attempt has ended it."""
        self._require_running()
        level = Level("epochs" if source is None else "items" if site.kind == "items" else "pass")
        if self.is_inside:
            goes_on = self._open_inner(site, level)
        else:
            self._open = []
            goes_on = self._open_outermost(site, level)
        if not goes_on:
            return False
        depth = len(self._open)
        before = self._inner_loops_at.get(str(site), _UNKNOWN)
        self._open.append(_OpenLoop(site, level, depth, before, source))
        if self.saved:
            _take_over(level, self.saved.levels[depth], site)
        if source is None:
            with self._restoring():
                self._enter(self._open[-1])
                if self._holds_saved_loop(depth):
                    self.restorer.go_back_to_iteration(depth)
                else:
                    self._complete_restore()
        return True

    def _open_inner(self, site: Site, level: Level) -> bool:
        """Add a level for a loop inside another. Return False if an earlier attempt has ended that loop."""
        outer = self._open[-1]
        if outer.source and not outer.source.can_hold_loops:
            raise InputError(
                f"{site} is inside {outer.site}, which cannot hold other loops: its loader keeps its own position, "
                "or serves a framework or logical ranks. Make the inner one a plain Python loop."
            )
        outer.has_inner_loop = True
        self.phase = Phase.EPOCH
        self.position.levels.append(level)
        number = outer.level.inner_loops
        if not self.saved or number >= self.saved.levels[outer.depth].inner_loops:
            return True
        with self._restoring():
            self.restorer.skip_inner_loop(self.position, number)
        self.position.levels.pop()
        outer.level.inner_loops += 1
        return False

    def _enter(self, current: _OpenLoop) -> None:
        if self.restorer.enter(self.position, current.source):
            for observer in self.observers:
                observer.objects_named()

    def _range_of(self, current: _OpenLoop, numbers: range) -> range:
        """Return what a loop counts. One inside another keeps the range that was computed before the stop."""
        stored = self.saved.levels[current.depth].numbers if self.saved else None
        if stored and current.depth and not self.restorer.setup_may_differ:
            numbers = range(*stored)
        current.level.numbers = [numbers.start, numbers.stop, numbers.step]
        return numbers

    def _holds_saved_loop(self, depth: int) -> bool:
        return self.saved is not None and len(self.saved.levels) > depth + 1

    def close(self, *, for_good: bool = False) -> None:
        """End the innermost loop, which has run to its end. An outermost one gets its final save."""
        self._require_resumed()
        if len(self._open) > 1:
            self._close_inner(is_whole=True)
        else:
            self._close_outermost(for_good=for_good)

    def _close_inner(self, *, is_whole: bool) -> None:
        """Go back to the iteration around the innermost loop. `is_whole` is False if an exception has left that."""
        ended = self._open.pop()
        self.position.levels.pop()
        outer = self._open[-1]
        number = outer.level.inner_loops
        outer.level.inner_loops += 1
        if not is_whole:
            self._half_done = True
        elif outer.level.inner_loops < outer.inner_loops_before:
            self.restorer.note_end(ended.depth, number)

    def _leave(self, current: _OpenLoop, how: Exit) -> None:
        """Note that a loop is left before its end. Nothing here may wait: other ranks may be anywhere."""
        if self.phase is Phase.STOPPED or current not in self._open:
            return
        del self._open[current.depth + 1 :]
        del self.position.levels[current.depth + 1 :]
        has_counted = self._leave_step(current)
        if current.depth == 0 or self.checkpointer.script_saw_stop:
            self._half_done |= how is Exit.ERROR
            is_whole = has_counted or (current.has_inner_loop and not current.is_cut_short)
            self._leave_outermost(how, current.source, has_counted=has_counted, is_whole=is_whole)
        else:
            self._close_inner(is_whole=how is not Exit.ERROR and not self.saved)
            self._open[-1].is_cut_short = True

    def _leave_step(self, current: _OpenLoop) -> bool:
        """Count the step that the script leaves, if it got as far as an optimizer's step. Return whether it did."""
        if self.phase is not Phase.ITERATION:
            return False
        self.phase = Phase.EPOCH
        if not self.checkpointer.leave_iteration():
            return False
        current.level.index += 1
        self._count_step()
        return True

    # Loops over epochs

    def epochs(
        self,
        site: Site,
        numbers: range,
        goes_on: Callable[[], object],
        how_left: Callable[[], Exit],
        close_inside: Callable[[], None],
    ) -> Generator[int, None, None]:
        """Yield the epochs that are still to do. `close_inside` ends the loops that the script has left but holds."""
        if not self.open(site):
            return
        current = self._open[-1]
        first = current.level.index
        numbers = self._range_of(current, numbers)
        if self.saved and first < numbers.start:  # The script has loaded a later checkpoint of its own.
            numbers = range(first, numbers.stop, numbers.step)
        current.epochs = numbers
        try:
            if self.saved and first not in numbers:
                raise Refused(
                    f"the run is in epoch {first} already, but the script's epochs end before {numbers.stop}."
                )
            for epoch in numbers[bisect.bisect_left(numbers, first) :]:
                if not (self.saved or goes_on()):
                    break
                self.begin_epoch(epoch)
                yield epoch
                close_inside()
                if self._end_iteration(current):
                    self._count_step()
                    if epoch != numbers[-1]:
                        self._boundary(Source(None))
        except BaseException as error:
            close_inside()
            self._leave(current, how_left() if isinstance(error, GeneratorExit) else Exit.ERROR)
            raise
        self.close()

    def begin_epoch(self, epoch: int) -> None:
        current = self._open[-1]
        current.level.index = epoch
        self.restorer.begin_iteration(current.depth, may_hold_loops=current.inner_loops_before > 0)

    def end_epoch(self) -> None:
        self._end_iteration(self._open[0])

    # Passes

    def iterate(
        self,
        site: Site,
        source: Source,
        how_left: Callable[[], Exit],
        close_inside: Callable[[], None] = lambda: None,
        counters: Sequence[int] = (),
    ) -> Generator[Any, None, None]:
        """Yield the batches of one pass over the source. `counters` has the start of each `enumerate` around it."""
        if not self.open(site, source):
            return
        current = self._open[-1]
        try:
            source = self._begin_pass(current, source, counters)
            batch = self._first_batch(current, source)
            while batch is not END:
                self._begin_batch(current, source, batch)
                yield batch
                del batch
                if current.has_inner_loop:
                    close_inside()
                if self._end_iteration(current):
                    self._count_step()
                    batch = self._boundary(source)
                else:
                    batch = source.fetch()
        except BaseException as error:
            close_inside()
            self._leave(current, how_left() if isinstance(error, GeneratorExit) else Exit.ERROR)
            raise
        finally:
            source.close()
        for observer in self.observers:
            observer.pass_ended()
        self.close(for_good=type(source) not in (Source, Counting))  # A count can be raised.

    def _begin_pass(self, current: _OpenLoop, source: Source, counters: Sequence[int]) -> Source:
        """Bring the pass to where it begins or goes on. Return its source, which a restore may make anew."""
        position = self.position
        level = current.level
        if isinstance(source, Counting):
            source.numbers = self._range_of(current, source.numbers)
        if not self.saved:
            position.passes += 1
            level.number = position.passes
        if level.counters is None or len(level.counters) != len(counters):
            level.counters = unrecorded.counters(list(counters), level.index if self.saved else 0)
        self.checkpointer.align(position)
        with self._restoring():
            self._enter(current)
            holds_saved = self._holds_saved_loop(current.depth)
            current.source = self.restorer.begin_pass(position, source, holds_saved=holds_saved)
        return current.source

    def _first_batch(self, current: _OpenLoop, source: Source) -> Any:
        """Fetch a pass's first batch. If the checkpoint was made in this very pass, first complete the restore."""
        is_resumed = self.saved is not None
        if self._holds_saved_loop(current.depth):
            current.inner_loops_before = _UNKNOWN
            batch = source.fetch()
            expected = self.saved and self.saved.levels[current.depth].item
            if expected and expected != fingerprint(batch):
                self.reporter.inexact(f"{current.site} gives another item than it gave before the stop.")
            with self._restoring():
                self.restorer.go_back_to_iteration(current.depth)
            return batch
        with self._restoring():
            self._complete_restore()
        if current.level.kind == "items" and not is_resumed:
            return source.fetch()
        self._estimate_total(current, source)
        batch = self._boundary(source)
        if not is_resumed:
            self.checkpointer.state_changed()
        return batch

    def _estimate_total(self, current: _OpenLoop, source: Source) -> None:
        """Tell the reporter at which step the run will end, if no more than one loop over epochs is around."""
        outermost = self._open[0]
        if source.length is None or current.depth > bool(outermost.epochs):
            return
        epochs_left = len(outermost.epochs) - bisect.bisect_right(outermost.epochs, outermost.level.index)
        total = self.position.step + source.length * (1 + epochs_left) - current.level.index
        self.reporter.progress.total_steps = total if total < 2**48 else None

    def _begin_batch(self, current: _OpenLoop, source: Source, batch: Any) -> None:
        """Begin an iteration of a pass. It is taken for a step until another loop begins inside it."""
        is_made_to_hold = current.level.kind == "items"
        may_hold = is_made_to_hold or (current.inner_loops_before > 0 and source.can_hold_loops)
        if may_hold or current.has_waypoint:
            current.has_waypoint = may_hold
            self.restorer.begin_iteration(current.depth, may_hold_loops=may_hold)
        if is_made_to_hold and isinstance(source.loader, Iterator):
            current.level.item = fingerprint(batch)
        if is_made_to_hold or self.saved:
            return
        self.phase = Phase.ITERATION
        self._half_done = False
        self.checkpointer.begin_iteration()
        for observer in self.observers:
            observer.iteration_begins(self.position, batch)

    # Between two iterations

    def _end_iteration(self, current: _OpenLoop) -> bool:
        """Move on to the loop's next iteration, and return whether this one was a step."""
        self._require_running()
        self._require_resumed()
        if current is not self._open[-1]:
            raise InputError(
                f"{current.site} goes on while {self._open[-1].site} inside it has not ended. "
                "To take from two loaders in turn, make one of them `run.stream(loader)`."
            )
        level = current.level
        if level.inner_loops != current.inner_loops_before:
            current.inner_loops_before = self._inner_loops_at[str(current.site)] = level.inner_loops
        is_step = not current.has_inner_loop
        current.has_inner_loop = current.is_cut_short = False
        level.inner_loops = 0
        level.index += 1
        self.checkpointer.state_changed()
        return is_step

    def _count_step(self) -> None:
        self.phase = Phase.EPOCH
        self._half_done = False
        self.position.step += 1
        self.reporter.stepped(self.position.step)
        for observer in self.observers:
            observer.iteration_ended(self.position)

    def _boundary(self, source: Source) -> Any:
        """Fetch the next batch. If the ranks agree to, save as things stood before the fetch, and stop."""
        position = self.position
        self.checkpointer.before_fetch(position, source)
        is_cut = any(observer.cuts(position) for observer in self.observers)
        batch = END if is_cut else source.fetch()
        if self.checkpointer.after_fetch(position, batch):
            return batch
        self.phase = Phase.STOPPED
        raise Stop

    def optimizer_stepped(self, optimizer: object) -> None:
        """Tell the observers of an optimizer's step. If it was the step for the proof, this raises `SystemExit`."""
        for observer in self.observers:
            observer.any_optimizer_stepped(optimizer)
            if self.phase is not Phase.ITERATION:
                observer.stray_step(optimizer)
            if self.is_inside and not self.saved:
                observer.optimizer_stepped(self.position)

    def _require_running(self) -> None:
        if self.phase is Phase.STOPPED:  # The script has caught the SystemExit, or left the loop by itself.
            raise Stop

    def _require_resumed(self) -> None:
        if self.saved:
            raise Refused(
                f"the checkpoint was saved inside {self.saved}, but the script has not come to that loop.\n"
                "If you have changed its loops, put them back. The code ahead of that loop must also not skip it "
                "because of the weights, or of a file that it has written itself. Otherwise pass --fresh."
            )


def _take_over(level: Level, saved: Level, site: Site) -> None:
    """Put a loop that has just begun at its saved iteration."""
    if saved.kind != level.kind:
        raise Refused(
            f"the checkpoint was saved in another kind of loop than {site}. Put the script's loops back as they "
            "were, name the earlier ones as in `port: [FILE:LINE, FILE:LINE]`, or pass --fresh."
        )
    level.index = saved.index
    level.number = saved.number
    level.counters = saved.counters
