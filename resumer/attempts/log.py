"""The one writer of attempt records: the lead, or rank 0 of a script that has no supervisor."""

from __future__ import annotations

import contextlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from resumer.attempts.decide import Ending, EndingKind, Facts, decide
from resumer.job import secrets
from resumer.log import log
from resumer.patches.debugger import NO_TERMINAL
from resumer.rundir import files, presence
from resumer.rundir.enums import Action, JobStatus, Reason
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Attempt, History, Submission

_FAILURES = (Reason.CRASHED, Reason.HUNG, Reason.REFUSED, Reason.NODE_FAILURE, Reason.DIVERGED)
_OF_THE_SCRIPT = (EndingKind.CRASHED, EndingKind.HUNG, EndingKind.DIVERGED_AGAIN)
_RESERVE = ".reserve"
_RESERVE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Rules:
    """What a job adds to the decision after each attempt."""

    retries: int | None = None
    can_spare: Callable[[Sequence[str]], bool] = lambda nodes: False
    time_advice: str | None = None


class AttemptLog:
    """Begins, updates and closes the attempts of one submission."""

    def __init__(self, run: RunDir, submission: Submission, rules: Rules) -> None:
        self.run = run
        self.submission = submission
        self.rules = rules
        self.last = run.last_record()
        self._is_over = threading.Event()

    @property
    def record(self) -> Attempt:
        assert self.last is not None
        return self.last

    @property
    def last_of_series(self) -> Attempt | None:
        return self.last if self.last and self.last.series == self.submission.series else None

    def begin(self, **facts: Any) -> AttemptDir:
        """Make the next attempt's folder and record. `facts` are fields of the record."""
        last = self.last
        ours = self.last_of_series
        folder = self.run.new_attempt()
        history = ours.history if ours else History()
        saved_step = self._saved_step()
        if last:
            facts = {
                "uses_resumer": last.uses_resumer,
                "earlier_seconds": last.earlier_seconds + (last.ended or last.started) - last.started,
                "earlier_losses": last.earlier_losses + ((last.end_step or 0) > saved_step),
                **facts,
            }
        self.last = Attempt(
            number=folder.number,
            series=self.submission.series,
            queued=ours.ended if ours and ours.ended else self.submission.time,
            started=time.time(),
            history=replace(history, step=max(history.step, saved_step)),
            **facts,
        )
        # First the room for the record of its end. Without that, a full disk would look like a lost node.
        files.replace(folder.path / _RESERVE, " " * _RESERVE_BYTES, sync=False)
        folder.write_record(self.last)
        folder.sign_of_life.touch()
        self._is_over = presence.keep_touching(folder.sign_of_life, presence.TOUCH_SECONDS)
        return folder

    def note(self, **changes: Any) -> None:
        """Update the record. A full disk must not keep the job from its requeue, so this never raises."""
        self.last = record = replace(self.record, **changes)
        folder = self.run.attempt(record.number)
        try:
            folder.write_record(record)
        except OSError as problem:
            if record.ended is not None and not self._write_into_reserve(folder):
                log.warning(f"attempt {record.number} could not be recorded: {problem}")
        if record.ended is not None:
            self._is_over.set()
            with contextlib.suppress(OSError):
                (folder.path / _RESERVE).unlink()

    def close(
        self,
        ending: Ending,
        status: JobStatus,
        *,
        end_step: int | None = None,
        ended: float | None = None,
        still_starting: bool = False,
        held_step: int = 0,
        before_recording: Callable[[Action], None] = lambda action: None,
    ) -> Attempt:
        """Decide what follows, and record both.

        `still_starting`: the script had no chance to save. `held_step` is that of a checkpoint in the nodes' memory.
        """
        record = self.record
        reached = max(self._saved_step(), held_step)
        progress = self.run.attempt(record.number).progress()
        spare = ending.node and self.rules.can_spare([*record.history.excluded, ending.node])
        ours_to_judge = record.uses_resumer or still_starting
        facts = Facts(
            ranks=ending.kind,
            status=status,
            request=self.run.requested(record.series, record.number),
            progressed=reached > record.history.step if ours_to_judge else None,
            suspect=ending.node if spare else None,
            time_advice=self.rules.time_advice,
            is_out_of_time=bool(progress and progress.is_out_of_time),
            unprotected=record.unprotected,
        )
        decision = decide(facts, record.history, self.rules.retries)
        before_recording(decision.action)
        failed = decision.reason in _FAILURES
        error = "\n".join(filter(None, [ending.error if failed else None, decision.why]))
        if failed and decision.action == Action.FAIL and progress and progress.loop_entered:
            error += self._debug_advice(ending, progress.step if end_step is None else end_step)
        self.note(
            ended=ended or time.time(),
            end_step=progress.step if end_step is None and progress else end_step,
            reason=decision.reason,
            action=decision.action,
            error=secrets.hide(error, os.environ) or None,
            failed_node=ending.node if failed else None,
            failed_rank=ending.rank if failed else None,
            scheduler_word=status,
            history=replace(decision.history, step=max(decision.history.step, held_step)),
        )
        return self.record

    def _debug_advice(self, ending: Ending, step: int) -> str:
        is_breakpoint = ending.error == NO_TERMINAL
        is_in_script = is_breakpoint or ending.kind in _OF_THE_SCRIPT
        if not is_in_script or not self.run.job_file.exists() or self.run.path.name.startswith("."):
            return ""
        command = ["resumer", "debug", str(self.run.path)]
        if is_breakpoint:
            command += ["--step", str(step + 1)]
        return f"\nTo go there in a debugger: {shlex.join(command)}"

    def close_abandoned(self) -> Attempt:
        """Record the end of an attempt whose lead was killed: after too long a stop, or along with its node."""
        record = self.record
        progress = self.run.attempt(record.number).progress()
        if record.scheduler_word:
            ending = Ending(EndingKind.STOPPED)
        else:
            node = record.lead_node
            ending = Ending(EndingKind.LOST, f"the lead on {node or 'its node'} was lost.", node=node)
        ended = max(record.started, progress.updated if progress else 0)
        return self.close(ending, record.scheduler_word or JobStatus.UNKNOWN, ended=ended)

    def _saved_step(self) -> int:
        saved = self.run.saved()
        return saved.step if saved else 0

    def _write_into_reserve(self, folder: AttemptDir) -> bool:
        try:
            with (folder.path / _RESERVE).open("r+") as file:
                file.write(files.record_text(self.record))
            (folder.path / _RESERVE).rename(folder.path / "attempt.json")
        except OSError:
            return False
        return True
