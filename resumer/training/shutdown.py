"""What a rank does when its process exits."""

from __future__ import annotations

import os
import sys

from resumer.errors import ResumerError
from resumer.ipc.status_page import Outcome, Slot
from resumer.log import log
from resumer.training.bare import BareAttempt
from resumer.training.loop.iterators import OpenLoops
from resumer.training.loop.loop import Phase
from resumer.training.save.checkpointer import Checkpointer


def at_exit(loops: OpenLoops, checkpointer: Checkpointer, own_records: BareAttempt | None) -> None:
    """Make a final save that is still owed, and write the last records."""
    loop, reporter, workspace = loops.loop, checkpointer.reporter, checkpointer.saves.saver.workspace
    if os.getpid() != loops.pid or not workspace.run.path.exists():
        return
    ended_well = not hasattr(sys, "last_value") and reporter.page[Slot.OUTCOME] <= Outcome.FINISHED
    loops.close_all()
    try:
        if ended_well:
            loop.finish_if_left()
    except (ResumerError, RuntimeError) as error:
        log.error(text := f"the final state could not be saved: {error}")
        reporter.page.fail(Outcome.RAISED, text)
    if loop.phase in (Phase.LEFT, Phase.DROPPED):
        checkpointer.abandon()
    if ended_well and checkpointer.unsaved and loop.phase is not Phase.OUTSIDE and not loop.is_stopped:
        reporter.tell(
            f"step {loop.position.step} is not saved, since the loop neither ended nor was left by `break`."
        )
    reporter.flush(wait=True)
    if reporter.first:
        workspace.leave()
    if own_records:
        own_records.close(stopped=loop.is_stopped, by_submitit=checkpointer.stop.submitits)
