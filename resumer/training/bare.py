"""A script under bare `python` or `torchrun` has no lead, so rank 0 keeps the attempt's records itself."""

from __future__ import annotations

import atexit
import os
import sys
import time
import traceback
from dataclasses import replace
from types import TracebackType

from resumer.errors import Refused, ResumerError
from resumer.ipc.status_page import RankStatus, Slot
from resumer.job import secrets
from resumer.rundir import lock, presence, registry, states
from resumer.rundir.layout import RunDir, token
from resumer.rundir.records import Attempt, Submission


def prepare(run: RunDir) -> None:
    with lock.starting(run.path):
        if not run.exists():
            run.create(run.path.name)
        _require_idle(run)


def _require_idle(run: RunDir) -> None:
    submission = run.submission()
    if submission is None or states.settled(submission, run.last_record()):
        return
    if submission.scheduler == "slurm":
        busy = not run.requested(submission.series)
    else:  # On another host it may well have been killed just now. If not, it loses the right to commit.
        here = submission.process is not None and submission.process.host == os.uname().nodename
        busy = here and presence.alive(run, submission.process)
    if busy:
        raise Refused(
            f"{run.path} is active. Stop it with `resumer pause`, or give this script another run_dir."
        )


def explain_errors() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, ResumerError):
            print(f"error: {error}", file=sys.stderr)
        else:
            previous(kind, error, frames)

    sys.excepthook = hook


class BareAttempt:
    def __init__(self, run: RunDir, processes: int, page: RankStatus) -> None:
        self.run, self.page, self.pid = run, page, os.getpid()
        self.stopped = False
        with lock.starting(run.path):
            _require_idle(run)
            now, self.series = time.time(), token()
            run.write_submission(Submission(self.series, token(), "bare", now, presence.of(self.pid), True))
            self.folder = run.new_attempt()
        self.record = Attempt(
            self.folder.number, self.series, now, now, processes, cpus=processes, uses_resumer=True
        )
        self.folder.write_record(self.record)
        registry.add(run)
        presence.keep_showing(run)
        atexit.register(self._close)

    def requested(self) -> str | None:
        return self.run.requested(self.series, self.folder.number)

    def _close(self) -> None:
        if os.getpid() != self.pid or not self.folder.path.exists():
            return
        error, text = getattr(sys, "last_value", None), None
        if self.stopped:
            asked = self.requested()
            reason = {"pause": "paused", "cancel": "cancelled"}.get(asked or "", "preempted")
            action = "cancel" if asked == "cancel" else "pause"
        elif error:
            reason, action = "refused" if isinstance(error, Refused) else "crashed", "fail"
            text = (
                str(error) if isinstance(error, ResumerError) else "".join(traceback.format_exception(error))
            )
            text = secrets.hide(text, os.environ)
        else:
            reason, action = "completed", "complete"
        step = self.page[Slot.STEP]
        self.folder.write_record(
            replace(self.record, ended=time.time(), end_step=step, reason=reason, action=action, error=text)
        )
