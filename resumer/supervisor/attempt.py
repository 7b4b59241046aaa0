"""The lead's side of one attempt: start a supervisor on each node and watch until all ranks have ended."""

from __future__ import annotations

import contextlib
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from resumer.ipc import messages
from resumer.ipc.messages import Message, RankReport
from resumer.ipc.processes import STOP_SIGNALS, signal_name
from resumer.job.spec import Job
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.schedulers.base import Allocation
from resumer.supervisor import diagnose
from resumer.supervisor.diagnose import Ending
from resumer.supervisor.watchdog import Watchdog

POLL_SECONDS = 0.2
AFTER_FAILURE_SECONDS = 2.0
"""How long the other ranks get to report a fault of their own."""

AFTER_CANCEL_SECONDS = 10.0
SILENT_SECONDS = 60.0
"""A supervisor speaks every second. One that is silent this long has lost its node."""

SILENT_SECONDS_AT_THE_END = 10.0
LAUNCH_SECONDS = 1800.0


@dataclass
class _Node:
    name: str
    hello: Message | None = None
    pulse: Message = field(default_factory=dict)
    heard: float = 0.0
    reports: list[RankReport] | None = None
    problem: str | None = None


class Attempt:
    def __init__(self, job: Job, run: RunDir, folder: AttemptDir, allocation: Allocation, nonce: str) -> None:
        self.job, self.run_dir, self.folder = job, run, folder
        self.nodes = [_Node(f"node {index}") for index in range(allocation.nodes)]
        self.stopping = False
        self.job_is_ending = False
        self._clock = 0.0
        self._launched = False
        self._stop_came_first = False
        self._kill_at: float | None = None
        self._killed = False
        self._verdict: Ending | None = None
        self._hang: str | None = None
        self._watchdog = Watchdog(job.hang_timeout)
        self._log_start = run.lead_log.stat().st_size if run.lead_log.exists() else 0
        self._children = allocation.launch(
            [sys.executable, "-m", "resumer.supervisor.node", str(folder.path), nonce]
        )
        self._readers = [messages.Reader(child.stdout.fileno()) for child in self._children if child.stdout]

    @property
    def reports(self) -> list[RankReport]:
        return [report for node in self.nodes for report in node.reports or []]

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.nodes] if all(node.hello for node in self.nodes) else []

    def any_rank(self, flag: str) -> bool:
        return any(node.pulse.get(flag) for node in self.nodes)

    def stop(self, number: int | None = None) -> None:
        if not self.stopping:
            self.stopping, self._stop_came_first = True, not self.any_rank("failed") and not self._killed
            self._order("stop", signal=number or signal.Signals[f"SIG{self.job.preemption.signal}"])

    def cancel(self, after: float = AFTER_CANCEL_SECONDS) -> None:
        """Stop, and kill the ranks if they are neither gone nor saving by then."""
        self.stop()
        self._kill_within(after)

    def watch(self, wake: int, attend: Callable[[], None]) -> Ending:
        """`attend` is called several times a second, and whenever `wake` is readable."""
        try:
            while self._verdict is None and not all(node.reports is not None for node in self.nodes):
                before = time.monotonic()
                self._listen(wake)
                # Time in which the job was suspended, or the lead was kept waiting, is nobody's silence.
                self._clock += min(time.monotonic() - before, 2 * POLL_SECONDS)
                attend()
                self._judge()
        finally:
            self._dismiss()
        return self._ending()

    def _order(self, kind: str, **details: object) -> None:
        for child in self._children:
            if child.stdin:
                messages.send(child.stdin.fileno(), 0, {"kind": kind, **details})

    def _listen(self, wake: int) -> None:
        open_ = [reader for reader in self._readers if not reader.closed]
        ready = select.select([wake, *(reader.descriptor for reader in open_)], [], [], POLL_SECONDS)[0]
        for reader in open_:
            for index, message in reader.read() if reader.descriptor in ready else []:
                self._hear(self.nodes[index], message)

    def _hear(self, node: _Node, message: Message) -> None:
        node.heard = self._clock
        if message["kind"] == "hello":
            node.hello, node.name = message, message["name"]
        elif message["kind"] == "pulse":
            node.pulse = message
        elif message["kind"] == "signal":
            self.stop(message["signal"])
        elif message["kind"] == "ended":
            node.reports, node.problem = [RankReport(**r) for r in message["ranks"]], message["problem"]

    def _judge(self) -> None:
        if not self._launched and self.names:
            self._launch()
        self._notice_dead_supervisors()
        self._notice_silence()
        # An unchanged script stops as it likes: one rank may die at once while another saves.
        lenient = self._stop_came_first and not self.any_rank("armed")
        never_started = any(not r.armed and not r.told_to_stop and not r.outcome for r in self.reports)
        if (self.any_rank("failed") and not lenient) or (self.stopping and never_started):
            self._kill_within(0 if never_started and self.stopping else AFTER_FAILURE_SECONDS)
        if self._launched and not self._killed:
            beats, moves = (sum(node.pulse.get(key, 0) for node in self.nodes) for key in ("beats", "moves"))
            self._hang = self._watchdog.check(
                self._clock, beats=beats, moves=moves, looping=self.any_rank("looping")
            )
        due = self._kill_at is not None and self._clock >= self._kill_at
        spared = self.any_rank("saving") and not self.any_rank("failed") and not self._hang
        if not self._killed and (self._hang or due) and not (spared and not self._problems()):
            self._killed = True
            self._order("kill", stacks=bool(self._hang))

    def _launch(self) -> None:
        self._launched = True
        if apart := [node.name for node in self.nodes if node.hello and not node.hello["shared"]]:
            error = (
                f"{', '.join(apart)} cannot see the run directory {self.run_dir.path} as {self.nodes[0].name} "
                "does. Every node must share it: set run_dir to a folder on a shared file system."
            )
            self._verdict = Ending("refused", error)
        elif not self.stopping and (first := self.nodes[0].hello):
            self._order("go", host=first["host"], port=first["port"])

    def _kill_within(self, seconds: float) -> None:
        when = self._clock + seconds
        self._kill_at = when if self._kill_at is None else min(self._kill_at, when)

    def _notice_dead_supervisors(self) -> None:
        """One child carries all nodes under Slurm, and one node each on this machine."""
        for index, (child, reader) in enumerate(zip(self._children, self._readers, strict=True)):
            carried = self.nodes if len(self._children) == 1 else [self.nodes[index]]
            missing = [n for n in carried if n.reports is None and (not n.hello or n.hello["shared"])]
            if not reader.closed or not missing or (status := child.poll()) is None:
                continue
            number = -status if status < 0 else status - 128
            if number in STOP_SIGNALS and not all(node.hello for node in missing):
                self.stop(number)  # It came before the supervisor had its handlers.
            how = f"was killed by {signal_name(number)}" if number > 0 else f"ended with status {status}"
            size = (
                self.run_dir.lead_log.stat().st_size - self._log_start
                if self.run_dir.lead_log.exists()
                else 0
            )
            output = files.tail(self.run_dir.lead_log, min(size, 2000)).strip() if size > 0 else ""
            for node in missing:
                who = f"the supervisor on {node.name}" if len(missing) == 1 else "a supervisor"
                what = f"{who} {how}." if node.hello else f"the setup lines or {who} {how}."
                node.reports, node.problem = [], f"{what}\n{output}".strip()
            self._kill_within(0)

    def _notice_silence(self) -> None:
        for node in self.nodes:
            limit = SILENT_SECONDS_AT_THE_END if self.job_is_ending else SILENT_SECONDS
            if node.reports is None and self._clock - node.heard > (limit if node.hello else LAUNCH_SECONDS):
                self._verdict = Ending("lost", f"{node.name} stopped answering.", node=node.name)

    def _problems(self) -> dict[str, str]:
        return {node.name: node.problem for node in self.nodes if node.problem}

    def _dismiss(self) -> None:
        self._order("dismiss")
        for child in self._children:
            with contextlib.suppress(OSError):
                assert child.stdin and child.stdout
                child.stdin.close()
        lost = self._verdict is not None and self._verdict.kind == "lost"
        deadline = time.monotonic() + (1 if lost else 15)
        for child in self._children:
            # TERM makes srun kill its tasks, which KILL would leave behind.
            for end in (child.terminate, child.kill, None):
                try:
                    child.wait(max(0.5, deadline - time.monotonic()))
                    break
                except subprocess.TimeoutExpired:
                    if end:
                        end()
            if child.stdout:
                child.stdout.close()

    def _ending(self) -> Ending:
        if self._verdict:
            return self._verdict
        ending = diagnose.ending(self.reports, self._problems(), stopping=self._stop_came_first)
        if not self._hang or ending.kind in ("finished", "refused"):
            return ending
        with contextlib.suppress(OSError):
            stacks = (
                f"=== rank {r.rank} on {r.node}, step {r.step}\n{r.stack}\n" for r in self.reports if r.stack
            )
            files.replace(self.folder.path / "stacks.txt", "".join(stacks))
        return diagnose.hang(self.reports, self._hang)
