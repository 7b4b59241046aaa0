"""The script's loops: where the run is in them, and the boundary between two turns.

A save happens just before a batch is handed out, once it is known that there is one. So a resumed epoch
always has a batch left, and a stop in an epoch's last turn waits until the code at the epoch's end has run.
"""

from __future__ import annotations

import atexit
import itertools
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from resumer.checkpoint.format.encode import State
from resumer.errors import InputError, Refused
from resumer.ipc.status_page import Outcome, Slot
from resumer.training.checkpointer import select
from resumer.training.coordination.barrier import Barrier
from resumer.training.coordination.vote import SaveRequest
from resumer.training.data.base import END, Context, Source
from resumer.training.data.choose import fingerprint
from resumer.training.observer import Observer
from resumer.training.session import DATA, LOOP, Session
from resumer.training.state import untracked

ARRIVE_SECONDS = 120.0
NEXT_BATCH = ".next_batch"


@dataclass
class Place:
    loop: int = -1
    """Which of the script's outermost loops, in the order that it enters them."""
    epoch: int | None = None
    part: int = 0
    """Which pass of the epoch."""
    turn: int | None = None
    """Of the pass. None between two passes."""
    passes: int = 0
    finished: bool = False
    """The loop is over for good. One that has merely reached its count can be given a higher one."""


class Loop:
    def __init__(self, session: Session) -> None:
        self.session, self.reporter = session, session.reporter
        self.place = Place()
        self.observer = Observer()
        self.in_turn = False
        self.skipped = 0
        """How many batches of the current pass an earlier attempt took."""
        self._open = self._passing = self._owes_vote = self._left_early = self._exiting = False
        self._epochs: int | None = None
        self._arrivals, self._serial = Barrier(session.group, "arrived"), 0
        self.saved: Place | None = None
        """Where the checkpoint was made, until the script has got there again."""
        if restorer := session.restorer:
            self.saved = Place(**restorer.small(LOOP)) if LOOP in restorer.index.trees else None
        atexit.register(self._at_exit)

    # The outermost loop

    def open(self) -> bool:
        """False for a loop that an earlier attempt has been through."""
        if self._open:
            raise InputError(
                "this loop is inside another of resumer's. Only run.epochs can hold other loops."
            )
        session, place, saved = self.session, self.place, self.saved
        place.loop, place.epoch, place.part, place.turn, place.finished = place.loop + 1, None, 0, None, False
        if saved and place.loop < saved.loop:
            return False
        if self.reporter.progress.loop_entered is None:
            self._enter_first_loop()
        if saved and saved.turn is None:
            self.place, self.saved = saved, None
        self._open = not self.place.finished
        session.page[Slot.LOOPING] = int(self._open)
        return self._open

    def _enter_first_loop(self) -> None:
        session, saved = self.session, self.saved
        for name, kind in untracked.stateful(session.tracked).items():
            self.reporter.warn(
                f"{name} ({kind}) is not tracked, so a resume would reset it. Add run.track({name}={name})."
            )
        if not session.tracked.all:
            self.reporter.warn(
                "nothing is tracked, so a resume would lose the model. Call run.track before the loop."
            )
        if session.restorer:
            # Only an epoch has code that runs between here and the saved turn, and may read the state.
            if not saved or saved.turn is None or saved.epoch is not None:
                session.restore(last=not saved or saved.turn is None)
        else:
            session.saver.note_frozen(session.tracked.capture(session.tracked.common.values()))
            session.give_own_stream()
        self.observer.loop_entered()
        self.reporter.progress.loop_entered = time.time()
        session.cadence.saving(session.step, time.monotonic())
        self.reporter.flush(session.step)

    def close(self) -> None:
        """The loop has run to its end: save."""
        session = self.session
        self._align()
        self._require_resumed()
        if session.unsaved or session.asked:
            session.save_for_sure(session.capture(asdict(self.place), None))
        session.settle()
        session.asked = SaveRequest.NONE
        session.agreement.pending &= SaveRequest.STOP
        self._open = self._left_early = False
        session.page[Slot.LOOPING] = 0
        self.reporter.flush(session.step, wait=True)

    def _leave(self) -> None:
        """By `break` or by an exception, which look the same from here. So nothing collective may happen."""
        self._open, self._left_early, self.place.finished, self.place.turn = False, True, True, None
        if not self.session.stop.raised:
            self.session.page[Slot.LOOPING] = 0

    def save_now(self) -> None:
        """`run.save()` after the loop. There is no next boundary, so the ranks have to meet here."""
        self._serial += 1
        self._arrivals.arrive(self._serial)
        self._arrivals.wait(
            self._serial, ARRIVE_SECONDS, "call run.save(), which after the loop all ranks must,"
        )
        self.session.unsaved = True
        self.close()

    @property
    def is_over(self) -> bool:
        return not self._open and self.place.loop >= 0 and not self.session.restorer

    def epochs(self, count: int | None) -> Iterator[int]:
        if not self.open():
            return
        saved, self._epochs = self.saved, count
        first = (saved or self.place).epoch or 0
        try:
            if saved and count is not None and first >= count:
                raise Refused(f"the run is in epoch {first} already, but the script asks for {count} epochs.")
            for epoch in itertools.count(first) if count is None else range(first, count):
                self.begin_epoch(epoch)
                yield epoch
                if not self.end_epoch():
                    self._between_plain_epochs(last=epoch + 1 == count)
        except BaseException:
            if not self._exiting:
                self._leave()
            raise
        self.close()

    def begin_epoch(self, epoch: int) -> None:
        self.place.epoch, self.place.part, self.place.turn = epoch, 0, None

    def end_epoch(self) -> int:
        """Returns how many passes it had."""
        self._require_resumed()
        self.session.unsaved = True
        self.place.epoch, parts, self.place.part = (self.place.epoch or 0) + 1, self.place.part, 0
        return parts

    def _between_plain_epochs(self, last: bool) -> None:
        """With no inner loop of ours, an epoch is one turn."""
        self._finish_turn()
        if not last:
            self._boundary(Source(None))

    # One pass

    def turns(self, source: Source) -> Generator[Any, None, None]:
        outermost = not self._open or self.place.epoch is None or self._passing
        if outermost and not self.open():
            return
        place, saved = self.place, self.saved
        if saved and place.part < saved.part:
            place.part += 1
            return
        self._passing = True
        try:
            batch = self._begin(source, outermost)
            while batch is not END:
                self.in_turn = self.session.unsaved = True
                self.session.gradients.stepped = False
                self.observer.turn_begins(batch)
                yield batch
                del batch
                if self.session.logical:
                    self.session.logical.require_played()
                self._finish_turn()
                batch = self._boundary(source)
        except BaseException:
            if self._exiting:  # The script kept the iterator, and the interpreter is being taken down.
                raise
            if self.in_turn:
                self._owes_vote = True
                # A turn that is left by `break` counts if it got as far as an optimizer's step.
                if self.session.gradients.stepped:
                    self._finish_turn()
                self.in_turn = False
            if outermost:
                self._leave()
            raise
        finally:
            self._passing = False
            place.part += 1
            source.close()
        self.observer.pass_ends()
        if outermost:
            place.part = 0
            if type(source) is not Source:
                place.turn, place.finished = None, True
            self.close()
        else:
            place.turn = None

    def _begin(self, source: Source, outermost: bool) -> Any:
        session, place, saved, restorer = self.session, self.place, self.saved, self.session.restorer
        self._align()
        place.turn = self.skipped = (saved.turn or 0) if saved else 0
        place.passes = saved.passes if saved else place.passes + 1
        data = restorer.small(DATA) if saved and restorer else None
        if data:
            session.group.together(lambda: self._require_same_data(data["signature"], source.signature))
        context = Context(
            rank=session.group.rank,
            world_size=session.group.size,
            epoch=place.passes - 1 if place.epoch is None else place.epoch,
            number=place.passes,
            tracked_generators=session.tracked.generators(),
            reporter=self.reporter,
            beat=session.page.beat,
        )
        source.begin(context, place.turn, data)
        State().add("the loader's state", source.position())  # What cannot be stored is refused now.
        if source.length is not None and (outermost or self._epochs is not None):
            epochs_left = 0 if outermost else (self._epochs or 0) - context.epoch - 1
            self.reporter.progress.total_steps = session.step + source.length * (1 + epochs_left) - place.turn
        if not saved or not restorer:
            batch = self._boundary(source)
            session.unsaved = True
            return batch
        self.saved = None
        session.restore(last=True)
        comparable = (
            data
            and data["signature"] == source.signature
            and restorer.checkpoint.manifest.processes == session.group.size
        )
        expected = restorer.small(NEXT_BATCH) if comparable and NEXT_BATCH in restorer.index.trees else None
        return self._boundary(source, check=[expected])

    def _boundary(self, source: Source, check: list[int | None] | None = None) -> Any:
        """Fetch the next batch. If the ranks agree to, save as things stood before the fetch, and stop."""
        session = self.session
        wish, ready = session.wishes()
        bad_moment = ready and session.bad_moment(wish)
        snapshot = None
        if ready and (not bad_moment or (wish | session.agreement.pending) & SaveRequest.NOW):
            snapshot = session.capture(
                asdict(self.place), {"signature": source.signature, **source.position()}
            )
        batch = END if self.observer.cuts(self.place.epoch, self.place.turn) else source.fetch()
        if check:
            self._check_batch(batch, check[0])
        agreed = session.agreement.vote(
            wish, ready=snapshot is not None, bad_moment=bad_moment, ended=batch is END
        )
        if agreed and snapshot:
            next(iter(snapshot.own.values())).add(NEXT_BATCH, fingerprint(batch))
            session.act(agreed, snapshot)
        return batch

    def _finish_turn(self) -> None:
        session = self.session
        self.in_turn = False
        session.step = session.page[Slot.STEP] = session.step + 1
        session.page.beat()
        if self.place.turn is not None:
            self.place.turn += 1
        self.observer.turn_ends()

    def _align(self) -> None:
        """Between two passes: close the last vote, and agree on the step if the ranks' data was uneven."""
        session, agreement = self.session, self.session.agreement
        if self._owes_vote:
            agreement.vote(SaveRequest.NONE, ready=False, ended=True)
        agreement.collect()
        if agreement.uneven:
            session.step = session.page[Slot.STEP] = session.group.maximum([session.step])[0]
            self.reporter.warn(
                "the ranks' data ends at different steps. Saves and stops wait while some have none left."
            )
        self._owes_vote = agreement.uneven = False

    # Checks on a resume

    def _require_resumed(self) -> None:
        if self.saved:
            raise Refused(
                f"the checkpoint was saved inside pass {self.saved.part + 1} of epoch {self.saved.epoch}, but the "
                "script has not come to that pass. Put its loops back as they were, or pass --fresh."
            )

    def _require_same_data(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        for what in sorted(then.keys() & now.keys()):
            if then[what] != now[what]:
                if what not in self.session.settings.allow_changes:
                    raise select.refuse_change(what, then[what], now[what], self.session.run)
                self.reporter.inexact(
                    f"its {select.changed(what, then[what], now[what])} at step {self.session.step}."
                )

    def _check_batch(self, batch: Any, expected: int | None) -> None:
        group = self.session.group
        differs = expected is not None and (batch is END or fingerprint(batch) != expected)
        if ranks := group.gather_any(group.rank if differs else None):
            self.reporter.inexact(
                f"after step {self.session.step}, rank {ranks[0]} got another batch than it had before the stop. "
                "Its data depends on something that is not restored. `resumer verify` shows more."
            )

    def _at_exit(self) -> None:
        session, self._exiting = self.session, True
        failed = hasattr(sys, "last_value") or session.page[Slot.OUTCOME] > Outcome.FINISHED
        if self._left_early and session.unsaved and not failed and not session.stop.raised:
            self.reporter.tell(
                f"the loop was left early, and step {session.step} is not saved. Call run.save() after it."
            )
