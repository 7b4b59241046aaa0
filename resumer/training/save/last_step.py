"""After the commit of a stop, train on up to the next optimizer step, for the resume to compare with.

That step must leave no trace, since the resume makes it again. It ends inside the optimizer's `step`, and its writes
to files are discarded. It is given up before an effect that cannot be discarded, such as a child program. A rank that
gives up takes the others with it: they may be waiting for it.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from resumer.files import view
from resumer.ipc.status_page import STOPPED_STATUS, Outcome, Slot
from resumer.patches import other_effects
from resumer.patches.stop_signals import Stop
from resumer.rundir.records import Settings
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter

LONGEST_SECONDS = 120.0
"""The most that a stop may take with it, however long the scheduler would wait."""

SHARE_OF_GRACE = 0.75
_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 1.0
"""How long a rank has to come out by itself once the step is given up."""
_MEETING_SECONDS = 10.0
_GIVEN_UP = "last step/given up"
_ENDED = "last step/ended"


def seconds_allowed(grace: float | None) -> float:
    return LONGEST_SECONDS if grace is None else min(LONGEST_SECONDS, SHARE_OF_GRACE * grace)


def fits(elapsed: float, iteration_seconds: float, grace: float | None) -> bool:
    """Return whether there is time for one more iteration. The stop may have come as early as the last one began."""
    return elapsed + 2 * iteration_seconds < seconds_allowed(grace)


class LastStep:
    """Runs the step for the proof, and ends the process after it. Every rank calls it on the training thread."""

    def __init__(self, settings: Settings, reporter: Reporter, group: Group) -> None:
        self._settings = settings
        self._reporter = reporter
        self._group = group
        self._boundary_at: float | None = None
        self._iteration_seconds = 0.0
        self._stop_seen_at: float | None = None
        self._saved_step: int | None = None
        self._unwatch: Callable[[], object] = lambda: None
        self._ending = threading.Lock()
        self.must_end = False
        """The script is to be stopped at its next call."""

    @property
    def under_way(self) -> bool:
        return self._saved_step is not None

    def at_boundary(self, *, stopping: bool) -> None:
        now = time.monotonic()
        if self._stop_seen_at is None:
            self._iteration_seconds = now - (self._boundary_at or now)
            self._boundary_at = now
            self._stop_seen_at = now if stopping else None

    def begin(self, step: int) -> bool:
        """Begin the step after the commit of a stop, if there is time. Return whether training goes on. Collective."""
        if not self._settings.prove:
            return False
        elapsed = time.monotonic() - (self._stop_seen_at or time.monotonic())
        grace = self._settings.grace
        if self._group.maximum([not fits(elapsed, self._iteration_seconds, grace)])[0]:
            self._reporter.tell("there is too little time left to train one step more for the proof")
            return False
        self._saved_step = step
        self._reporter.flush(wait=True)
        self._reporter.live = False
        deadline = time.monotonic() + seconds_allowed(grace) - elapsed - self._iteration_seconds
        threading.Thread(target=self._watch, args=(deadline,), name="resumer-last-step", daemon=True).start()
        if view.current:
            view.current.prove()
        self._unwatch = other_effects.install(self.give_up, self.give_up_if_told)
        return True

    def give_up_if_told(self) -> None:
        if self.must_end:
            self.give_up()

    def end(self) -> NoReturn:
        """End the process, now that this rank's step is made."""
        self._leave(given_up=False)

    def give_up(self) -> NoReturn:
        self._leave(given_up=True)

    def _leave(self, *, given_up: bool) -> NoReturn:
        self._unwatch()
        self.must_end = True
        if self._ending.acquire(blocking=False):
            self._conclude(given_up=given_up)
        raise Stop

    def _conclude(self, *, given_up: bool) -> None:
        step = self._saved_step or 0
        store = self._group.store
        self._reporter.stepped(step)
        if given_up:
            self._reporter.tell(
                "the step for the proof was given up, since it would have left a trace or taken too long"
            )
        self._reporter.tell(f"stopped at step {step}", "stopped", step=step)
        self._reporter.flush(wait=True)
        with contextlib.suppress(RuntimeError):  # The store has gone, and with it whoever could wait.
            if given_up:
                store.set(_GIVEN_UP, "")
            store.add(_ENDED, 1)
            deadline = time.monotonic() + _MEETING_SECONDS
            # A rank that is still in a collective would take this one's exit for a crash.
            while store.add(_ENDED, 0) < self._group.size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 10)

    def _watch(self, deadline: float) -> None:
        """End the process from a thread of its own, if the training thread waits for a rank that has given up."""
        with contextlib.suppress(RuntimeError):
            while not (self.must_end or time.monotonic() > deadline or self._group.store.check([_GIVEN_UP])):
                time.sleep(_POLL_SECONDS)
        self.must_end = True
        time.sleep(_PATIENCE_SECONDS)
        if self._ending.acquire(blocking=False):
            for value in gc.get_objects():
                if type(value) in (io.TextIOWrapper, io.BufferedWriter):
                    with contextlib.suppress(OSError, ValueError):
                        value.flush()
            self._reporter.page[Slot.OUTCOME] = Outcome.STOPPED
            self._conclude(given_up=True)
            os._exit(STOPPED_STATUS)
