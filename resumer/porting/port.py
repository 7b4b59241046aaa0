"""What `port` does in a rank: hold the recorded loops, and end the attempt when the program shows new ones.

The lead records what the attempt reports, and starts the next. While no loop is recorded, the attempt is a *look*:
it runs up to the second step. A later phase of training, with loops of its own, is found in the same way.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, Protocol

from resumer.cpython import frames
from resumer.files import look
from resumer.ipc.status_page import Outcome, RankStatus, Slot
from resumer.log import log
from resumer.patches import rendezvous
from resumer.porting import children, choose, loaders, stacks
from resumer.porting.held import HeldLoops
from resumer.porting.source import Project, Statement
from resumer.porting.stacks import Stack
from resumer.porting.watch import Watch, wrap_trainers
from resumer.rundir import files
from resumer.rundir.loops import Loop, Loops

ENV_ONLY_LOOK = "RESUMER_ONLY_LOOK"
"""Set by `resumer port`: the run ends once its loops are known."""
AGREE_SECONDS = 45.0
"""How long some ranks may train in a look while others do not."""

_NAME_THEM = "If other loops are the training's, name them as in `port: [train.py:31, engine.py:12]`."
current: Port | None = None


class Training(Protocol):
    """What the port needs to know of the run."""

    def is_inside(self) -> bool:
        """Return whether a loop of resumer's is running."""

    def expects_step(self) -> bool:
        """Return whether a step would be part of an iteration that resumer holds, or the run has stopped."""

    def flush(self) -> None:
        """Write all records."""


class Port:
    """One rank's port. Make it before the script's first line. `objection` may say why this process cannot train."""

    def __init__(
        self,
        record: Loops,
        project: Project,
        page: RankStatus,
        objection: Callable[[], str | None] = lambda: None,
    ) -> None:
        global current
        current = self
        self.training: Training | None = None
        self._page = page
        self._objection = objection
        self._process = os.getpid()
        self._held = HeldLoops(record, project, self._look_again)
        self._ranks = rendezvous.Tally()
        self._is_look = not record.nests
        self._trainers_at_work = 0
        self._passed_over: set[Statement] = set()
        """The plain loops around an earlier loop or trainer. Holding them now would change the run's position."""
        self._settled: set[Stack] = set()
        """The places whose steps bring no new loop."""
        self._found_at: dict[Stack, float] = {}
        self._first_step: Stack | None = None
        self._looking = contextlib.ExitStack()
        self._held.install()
        if record.nests and self._ranks.rank == 0:
            log.info(f"holding the loops at {', '.join(map(str, record.all))}")
        loaders.install(lambda: self._is_on_main_thread() and not self._trainers_at_work)
        self._watch = Watch(self._is_stray, self._stepped)
        if not record.named:
            wrap_trainers(self._around_trainer)
        if self._is_look and not record.program:  # In a user's own script every process is watched anyway.
            self._looking.callback(children.follow())
        if self._is_look:
            self._looking.callback(self._watch.end)
            self._watch.begin()

    # Loops and trainers that begin

    def holds(self) -> bool:
        """Return whether resumer is to hold the edited loop that the program is entering."""
        if not self._is_on_main_thread() or self._trainers_at_work:
            return False
        stack = stacks.here()
        if not self._held.wants(stack):
            return False
        if not (self.training and self.training.is_inside()):
            self._training_begins(stack)
            self._adopt_builders(stack)
        return True

    def _adopt_builders(self, stack: Stack) -> None:
        """Count an installed package as script if it has made an optimizer, and now calls the loop."""
        running = {place.code for place in stack}
        for making in self._watch.seen.made_optimizer:
            common = [place.code for place in making if place.code in running]
            package = frames.package_of(common[-1].co_filename) if common else None
            if package:
                frames.script_packages.add(package)

    def _training_begins(self, stack: Stack) -> None:
        """End the look, and note the plain loops around this place."""
        self._is_look = False
        self._looking.close()
        recorded = self._held.record.all
        around = stacks.loops_in(stack)
        self._passed_over.update(loop for loop in around if self._held.describe(loop) not in recorded)

    def _around_trainer(self, trainer: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        """Attach the adapter to a trainer that begins to train, and return the function to call for its `method`."""
        if self._trainers_at_work or self._is_hand_ported():
            return method
        if not self._is_on_main_thread():
            self._refuse_elsewhere(stacks.here())
            return method
        if ENV_ONLY_LOOK in os.environ:
            self._restart(Loops(trainer=f"{type(trainer).__module__}.{type(trainer).__qualname__}"))
        self._training_begins(stacks.here())
        followed: Callable[..., Any] = importlib.import_module("resumer.ported").followed(trainer, method)
        return self._in_trainer()(followed)

    @contextlib.contextmanager
    def _in_trainer(self) -> Iterator[None]:
        self._trainers_at_work += 1
        try:
            yield
        finally:
            self._trainers_at_work -= 1

    def _is_on_main_thread(self) -> bool:
        return os.getpid() == self._process and threading.current_thread() is threading.main_thread()

    def _is_hand_ported(self) -> bool:
        """Return whether the script has started the run by itself. It then needs nothing from here."""
        if self._page[Slot.ARMED] and self.training is None:
            self._looking.close()
            return True
        return False

    # Steps outside the loops that are held

    def _is_stray(self) -> bool:
        """Return whether a step at this moment would be outside all loops that are held."""
        if self._trainers_at_work or (self.training and self.training.expects_step()):
            return False
        return not self._held.record.named and not self._is_hand_ported()

    def _stepped(self, stack: Stack, is_second: bool) -> None:
        """Begin to watch at the first stray step of a place, and choose its loops at the second."""
        if not self._is_on_main_thread():
            if is_second:
                self._refuse_elsewhere(stack)
        elif is_second and stack not in self._settled:
            self._conclude(stack)
        elif stack not in self._settled:
            self._first_step = stack
            self._watch.begin()
            look.note_step()

    def script_ended(self) -> None:
        """Take the loops around the only step of a program that has made no second."""
        if self._is_look and self._first_step and not self._page[Slot.ARMED]:
            self._conclude(self._first_step)

    def _conclude(self, stack: Stack) -> None:
        """End the attempt if the step is in loops that are new, once all ranks have come to it."""
        roles = choose.choose(stack, self._watch.seen, self._passed_over)
        nest = [replace(self._held.describe(statement), role=role) for statement, role in roles.items()]
        record = self._held.record
        if nest in record.nests:
            self._refuse(
                f"port has edited the loop at {nest[-1]}, but the script trains there without that edit. Its file "
                f"may be loaded in a way of its own, as by `exec`. Apply what `resumer port` prints to that file."
            )
        if not nest and self._is_look:
            self._refuse(
                f"the script steps at {_where(stack)}, but in the body of no `for` or `while` statement that port "
                f"can edit.\nWrite the training as such a loop. {_NAME_THEM}"
            )
        if not nest or self._held.begins_a_nest(nest):
            self._settled.add(stack)
            self._watch.end()
        elif self._all_have_found(stack, nest):
            self._restart(replace(record, nests=[*record.nests, nest]))

    def _all_have_found(self, stack: Stack, nest: list[Loop]) -> bool:
        """Return whether all ranks have stepped in the nest. A loop of only some ranks cannot be held."""
        if stack not in self._found_at:
            self._found_at[stack] = time.monotonic()
            look.note_step()
            if self.training:
                self.training.flush()
                self._watch.end()
        if self._ranks.count(str(nest[0])):
            return True
        if self._is_look and time.monotonic() - self._found_at[stack] > AGREE_SECONDS:
            self._refuse(
                f"rank {self._ranks.rank} trains in the loop at {nest[-1]}, but not all other ranks do. resumer "
                f"needs every rank in the same loops.\n{_NAME_THEM}"
            )
        return False

    # Ending the attempt

    def _look_again(self, lost: Loop) -> NoReturn:
        if self._held.record.named:
            self._refuse(f"{lost.file} no longer has the loop `{lost.head}`. Give `port` its new line.")
        self._restart(Loops())

    def _refuse_elsewhere(self, stack: Stack) -> None:
        """Refuse a program that has trained only in a thread or in a child."""
        if not self._is_look:
            return
        if os.getpid() != self._process:
            self._refuse(children.refusal(stack))
        self._refuse(
            f"the script trains in a thread, at {_where(stack)}. Only the main thread gets signals, so port cannot "
            f"hold that loop.\nCall the function that trains directly. {_NAME_THEM}"
        )

    def report(self) -> NoReturn:
        """End the look with what is known so far."""
        look.note_step()
        self._restart(self._held.record)

    def _restart(self, record: Loops) -> NoReturn:
        """End the attempt, and have the lead start the next with these loops."""
        objection = self._objection()
        if objection:
            self._refuse(objection)
        self._end(Outcome.LOOKED, files.record_text(record))

    def _refuse(self, why: str) -> NoReturn:
        print(f"error: {why}", file=sys.stderr)
        self._end(Outcome.REFUSED, why)

    def _end(self, outcome: Outcome, text: str) -> NoReturn:
        """Wait to be killed. None of the script's handlers runs, and no other rank sees a connection break."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        self._page.fail(outcome, text)
        while True:
            time.sleep(1)


def _where(stack: Stack) -> str:
    return f"{stack[-1].code.co_filename}:{stack[-1].line}" if stack else "a place without source"
