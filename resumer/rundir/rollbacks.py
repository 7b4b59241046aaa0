"""rollbacks.json: each time that a run diverged and went back, and what the replay showed. Rank 0 writes it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from resumer.rundir import files
from resumer.rundir.enums import Text
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Count

FILE = "rollbacks.json"
NOTICED_WITHIN = 12
"""Outside a replay, weights that are not finite are noticed up to so many steps late."""
MOST_REPLAYS = 5
"""Of faults that each come at another step, with no replay that gets past them."""


class Fault(Text):
    NOT_FINITE = "not_finite"
    SPIKE = "spike"
    REPLICAS = "replicas"


class Result(Text):
    """What came of a rollback."""

    REPLAYING = "replaying"
    PASSED = "passed"
    """The fault did not come again."""
    REPEATED = "repeated"
    SKIPPED = "skipped"
    """It had come again, and this rollback drops the updates of the offending steps."""
    STOPPED = "stopped"
    """It had come again, and the run has failed."""


@dataclass(frozen=True)
class Rollback:
    fault: Fault
    step: Count
    """The first step that showed it. Unless `is_located`, it began a few steps before."""
    is_located: bool
    noticed_at: Count
    name: str
    """Of the tensor, or of the logged value."""
    back_to: Count
    attempt: Count
    rank: Count | None = None
    """The rank that the evidence points at."""
    result: Result = Result.REPLAYING

    @property
    def what(self) -> str:
        when = f"{'at' if self.is_located else 'by'} step {self.step}"
        where = "" if self.rank is None else f" on rank {self.rank}"
        if self.fault == Fault.SPIKE:
            return f"{self.name} spiked {when}, and did not recover"
        if self.fault == Fault.REPLICAS:
            return f"{self.name} differed{where} from its replicas {when}"
        return f"{self.name} was not finite{where} {when}"


@dataclass(frozen=True)
class Rollbacks:
    rollbacks: list[Rollback] = field(default_factory=list)
    skipped: list[Count] = field(default_factory=list)
    """The steps whose updates are dropped, in every attempt and fork."""
    replicas_differ: bool = False
    """They do so in a replay too, so the script means them to."""

    @property
    def replaying(self) -> Rollback | None:
        return (
            self.rollbacks[-1] if self.rollbacks and self.rollbacks[-1].result == Result.REPLAYING else None
        )

    def with_result(self, result: Result) -> Rollbacks:
        """Return the record with this result for the replay that is under way."""
        if not self.replaying:
            return self
        return replace(self, rollbacks=[*self.rollbacks[:-1], replace(self.replaying, result=result)])


def read(run: RunDir) -> Rollbacks:
    return files.read_record(run.path / FILE, Rollbacks) or Rollbacks()


def write(run: RunDir, record: Rollbacks) -> None:
    files.write_record(run.path / FILE, record)


def after(record: Rollbacks, new: Rollback, offending: range, skips_allowed: int) -> Rollbacks:
    """Return the record once this fault is found. `offending` are the steps that made the last update."""
    suspect = record.replaying
    if suspect is None or not (_is_same(suspect, new) or _replays_in_a_row(record) >= MOST_REPLAYS):
        record = record.with_result(
            Result.REPEATED if suspect and new.noticed_at <= suspect.noticed_at else Result.PASSED
        )
        return replace(record, rollbacks=[*record.rollbacks, new])
    record = record.with_result(Result.REPEATED)
    if new.fault == Fault.REPLICAS:
        return replace(record, replicas_differ=True)
    steps = set(offending)
    just_before = [step for step in record.skipped if new.step - step <= NOTICED_WITHIN]
    if just_before and min(just_before) <= new.step:  # The damage was done earlier.
        steps.add(min(just_before) - 1)
    skipped = sorted({*record.skipped, *(step for step in steps if step > new.back_to)})
    skips = sum(rollback.result == Result.SKIPPED for rollback in record.rollbacks)
    if skips >= skips_allowed or skipped == record.skipped:
        return replace(record, rollbacks=[*record.rollbacks, replace(new, result=Result.STOPPED)])
    return replace(
        record, rollbacks=[*record.rollbacks, replace(new, result=Result.SKIPPED)], skipped=skipped
    )


def _is_same(suspect: Rollback, new: Rollback) -> bool:
    if suspect.fault != new.fault or new.step > suspect.step:
        return False
    if new.fault == Fault.REPLICAS:
        return new.rank == suspect.rank
    return new.step == suspect.step or (not suspect.is_located and suspect.step - new.step <= NOTICED_WITHIN)


def _replays_in_a_row(record: Rollbacks) -> int:
    results = [rollback.result for rollback in record.rollbacks[-MOST_REPLAYS:]]
    return sum(result in (Result.REPEATED, Result.REPLAYING) for result in results)
