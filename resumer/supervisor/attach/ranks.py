"""The ranks that the script has started on one node, as that node's supervisor sees them."""

from __future__ import annotations

import fcntl
import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import msgspec

from resumer.ipc import processes
from resumer.ipc.messages import RankReport
from resumer.ipc.status_page import ENV_ATTACH, Outcome, RankStatus, Slot
from resumer.rundir import files
from resumer.supervisor.attach.meeting import CLOSED, marker_of
from resumer.supervisor.ranks import Ranks

_KEEPER_SECONDS = 5.0


@dataclass(eq=False)
class AttachedRanks(Ranks):
    """A rank makes its own page. So does a process that is none, and that counts once it has something to report."""

    def refresh(self) -> None:
        known = {page.path for page in self.pages}
        for entry in os.scandir(self.folder):
            name = re.fullmatch(r"([0-9]+)(-\w+)?", entry.name)
            if name and entry.path not in known and entry.stat().st_size:
                page = RankStatus(self.folder, entry.name)
                if name[2] and not page[Slot.OUTCOME]:
                    continue
                page[Slot.EXITED] |= bool(name[2])
                self.pages.append(page)
                self.numbers.append(int(name[1]))

    def failed(self) -> bool:
        return self.vanished() or any(page[Slot.OUTCOME] >= Outcome.RAISED for page in self.pages)

    def vanished(self) -> bool:
        return any(
            page[Slot.OUTCOME] == Outcome.LOOKED or (_status(page) and not page[Slot.OUTCOME])
            for page in self.pages
        )

    def over(self) -> bool:
        return bool(self.pages) and all(_status(page) is not None for page in self.pages)

    def output_of(self, local: int) -> str:
        return files.tail(self.attempt.rank_log(self.numbers[local]), 32768)

    def kill_ranks(self, explain: bool) -> None:
        """Also freeze the script's other processes, unless its later lines are due. The lead then kills them."""
        Path(self.folder, CLOSED).touch()
        self._statuses = list(map(_status, self.pages))
        self.kill_groups([page for page in self.pages if not page[Slot.RELEASED]])
        processes.wait_until(lambda: self.over() or not self.pages, _KEEPER_SECONDS, pause=0.01)
        if not all(page[Slot.RELEASED] for page in self.pages):
            for pid in processes.with_variable(ENV_ATTACH, marker_of(self.attempt)):
                processes.send(pid, signal.SIGSTOP)

    def reports(self, failed: bool) -> tuple[list[RankReport], str | None]:
        reports = []
        for local, page in enumerate(self.pages):
            report = self.report(local, self._statuses[local])
            has_ended_well = report.outcome == Outcome.FINISHED or (report.status == 0 and not report.outcome)
            if has_ended_well and report.armed and not page[Slot.RELEASED]:
                report = msgspec.structs.replace(report, outcome=Outcome.STOPPED)
            reports.append(report)
        return sorted(reports, key=lambda report: report.rank), None


def _status(page: RankStatus) -> int | None:
    """Return a rank's exit status, or None while it runs. A keeper that is killed takes its rank along."""
    with open(str(page.path)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            without_word = -signal.SIGKILL
        except BlockingIOError:
            without_word = None
    return page[Slot.EXIT_STATUS] if page[Slot.EXITED] else without_word
