"""What the lead makes of its nodes' messages during one attempt.

The monitor has no clock, process or file. Reports and the time go in, and orders come out.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from resumer.attempts.decide import Ending, EndingKind
from resumer.ipc import messages
from resumer.ipc.messages import Hello, Order, Pulse, RankReport
from resumer.ipc.processes import STOP_SIGNALS, signal_name
from resumer.job.values import show_duration
from resumer.supervisor import diagnose

AFTER_FAILURE_SECONDS = 2.0
"""How long the other ranks get to report a fault of their own."""

IN_GAP_SECONDS = 1.0
"""How long a stop waits for a gap to end by itself."""

AFTER_CANCEL_SECONDS = 10.0
SILENT_SECONDS = 60.0
"""A supervisor speaks every second. One that is silent this long has lost its node."""

SILENT_SECONDS_AT_THE_END = 10.0
DOUBTFUL_SECONDS = 10.0
"""After this much silence of one node, the others write out what they hold. Slurm may soon end the job."""

LAUNCH_SECONDS = 1800.0

STILL_SECONDS = 20 * 60.0
"""By default: no rank's Python has moved for this long. A compile, a validation or a save all move."""

STEPLESS_SECONDS = 12 * 3600.0
"""By default: Python moves, but no step has ended for this long."""

LEAST_STILL_SECONDS = 60.0
"""Outside the loop a short `hang_timeout` is raised to this, since start-up has no steps."""

_TIMED_OUT = "a collective timed out"


@dataclass
class _NodeState:
    name: str
    hello: Hello | None = None
    pulse: Pulse = field(default_factory=Pulse)
    heard: float = 0.0
    reports: list[RankReport] | None = None
    problem: str | None = None
    never_started: bool = False
    gone: bool = False
    held_step: int = 0
    written_out: int = 0


class Monitor:
    """The state of one attempt as the lead sees it. `orders` holds what is yet to be sent to the nodes."""

    def __init__(
        self, nodes: int, run_dir: str, stop_signal: int, hang_timeout: float | None, memory: bool = False
    ) -> None:
        """With `memory`, the nodes hold checkpoints."""
        self._memory = memory
        self._write_outs = 0
        self.nodes = [_NodeState(f"node {index}") for index in range(nodes)]
        self.orders: list[Order] = []
        self.uploaded: list[messages.Uploaded] = []
        self.stopping = False
        self.job_is_ending = False
        self.is_going = False
        """The nodes have been told to start their ranks."""
        self.is_cancelled = False
        self.hang: str | None = None
        self._run_dir = run_dir
        self._stop_signal = stop_signal
        self._watchdog = Watchdog(hang_timeout)
        self._clock = 0.0
        self._launched = self._killed = self._stop_came_first = False
        self._kill_at: float | None = None
        self._verdict: Ending | None = None
        self._gap_seen: tuple[int, float] = (0, 0.0)
        self.left_at_step: int | None = None
        """The checkpoint with which the attempt was ended in a gap."""

    @property
    def over(self) -> bool:
        return self._verdict is not None or all(node.reports is not None for node in self.nodes)

    @property
    def lost_a_node(self) -> bool:
        return self._verdict is not None and self._verdict.kind == EndingKind.LOST

    @property
    def nodes_can_stay(self) -> bool:
        """Whether every supervisor is there, and could take another attempt."""
        return self._verdict is None and all(node.hello and not node.gone for node in self.nodes)

    @property
    def held_step(self) -> int:
        return max(node.held_step for node in self.nodes)

    @property
    def written_out(self) -> bool:
        """Whether all nodes that still speak have answered every `write_out`."""
        speaking = (
            n for n in self.nodes if n.hello and not n.gone and self._clock - n.heard < DOUBTFUL_SECONDS
        )
        return all(node.written_out >= self._write_outs for node in speaking)

    def write_out(self) -> None:
        if self._memory:
            self._write_outs += 1
            self.orders.append(messages.WriteOut())

    @property
    def reports(self) -> list[RankReport]:
        return [report for node in self.nodes for report in node.reports or []]

    @property
    def names(self) -> list[str]:
        """The nodes' names, once all have reported in."""
        return [node.name for node in self.nodes] if all(node.hello for node in self.nodes) else []

    @property
    def warning(self) -> str | None:
        return next((node.hello.warning for node in self.nodes if node.hello), None)

    @property
    def pulse(self) -> Pulse:
        """The pulse of all nodes together."""
        pulses = [node.pulse for node in self.nodes]
        return Pulse(
            failed=any(pulse.failed for pulse in pulses),
            armed=any(pulse.armed for pulse in pulses),
            looping=any(pulse.looping for pulse in pulses),
            saving=any(pulse.saving for pulse in pulses),
            beats=sum(pulse.beats for pulse in pulses),
            moves=sum(pulse.moves for pulse in pulses),
            timed_out=any(pulse.timed_out for pulse in pulses),
            vanished=any(pulse.vanished for pulse in pulses),
            saved_before_gap=max(pulse.saved_before_gap for pulse in pulses),
            idle=all(pulse.idle for pulse in pulses),
        )

    def stop(self, number: int | None = None) -> None:
        """Ask the ranks to save and exit. Idempotent."""
        if not self.stopping:
            self.stopping = True
            self._stop_came_first = not self.pulse.failed and not self._killed
            self.orders.append(messages.Stop(number or self._stop_signal))

    def cancel(self, after: float = AFTER_CANCEL_SECONDS) -> None:
        """Stop, and kill the ranks if they are neither gone nor saving by then."""
        self.stop()
        self.is_cancelled = True
        self._kill_within(after)

    def kill(self) -> None:
        """Kill the ranks as soon as they are not saving."""
        self._kill_within(0)

    def kill_if_saved_before_gap(self, saved_step: int) -> None:
        """Kill the ranks of a stopping attempt if they stay in a gap whose checkpoint is committed."""
        pulse = self.pulse
        step, since = self._gap_seen
        if step != pulse.saved_before_gap:
            self._gap_seen = pulse.saved_before_gap, self._clock
        elif saved_step == step and self._clock - since >= IN_GAP_SECONDS and not self._killed:
            self._killed = True
            self.left_at_step = step
            self.orders.append(messages.Kill(stacks=False))

    def hear(self, index: int, report: messages.Message, output: str = "") -> None:
        """Take in a node's message. `output` is what a supervisor that has exited printed last."""
        node = self.nodes[index]
        node.heard = self._clock
        match report:
            case Hello():
                node.hello = report
                node.name = report.name
            case Pulse():
                node.pulse = report
            case messages.Uploaded():
                self.uploaded.append(report)
            case messages.Signal(number):
                self.stop(number)
            case messages.Exited(status, name):
                node.name = name
                self.supervisors_exited([index], status, output)
            case messages.Ended(ranks, problem, held_step):
                node.reports = ranks
                node.problem = problem
                node.held_step = held_step
            case messages.WrittenOut():
                node.written_out += 1

    def supervisors_exited(
        self, indexes: Sequence[int], status: int, output: str, names: Sequence[str] = ()
    ) -> None:
        """Note that the process which carried these nodes has ended. `output` is the last that it printed."""
        known = {node.name for node in self.nodes}
        unnamed = [node for node in self.nodes if node.name not in names]
        for node, name in zip(unnamed, (name for name in names if name not in known), strict=False):
            node.name = node.name if node.hello else name
        carried = [self.nodes[index] for index in indexes]
        for node in carried:
            node.gone = True
        missing = [node for node in carried if node.reports is None and (not node.hello or node.hello.shared)]
        number = -status if status < 0 else status - 128
        # If some node never spoke while others did, a TERM was srun's answer to that node's failure.
        srun_had_begun = len(indexes) > 1 and any(node.hello for node in carried)
        by_srun = number == signal.SIGTERM and srun_had_begun
        stopped = number in STOP_SIGNALS and not by_srun
        if stopped and not all(node.hello for node in missing):
            self.stop(number)  # It came before the supervisor had its handlers.
        # srun has given up on such a node, and no other step can start before Slurm has heard of it.
        for node in missing:
            silent = self._clock - node.heard > DOUBTFUL_SECONDS
            if srun_had_begun and silent and (node.hello or number == signal.SIGKILL):
                self._lose(node)
        how = f"was killed by {signal_name(number)}" if number > 0 else f"ended with status {status}"
        for node in missing:
            who = f"the supervisor on {node.name}" if len(missing) == 1 else "a supervisor"
            what = f"{who} {how}." if node.hello else f"the setup lines or {who} {how}."
            node.reports = []
            node.problem = f"{what}\n{output}".strip()
            node.never_started = not node.hello and not stopped and number != signal.SIGKILL
            self._kill_within(0)

    def tick(self, seconds: float) -> None:
        """Let time pass, and act on all that has been heard."""
        self._clock += seconds
        if not self._launched and self.names:
            self._launch()
        self._notice_silence()
        pulse = self.pulse
        # An unchanged script stops as it likes: one rank may die at once while another saves.
        lenient = self._stop_came_first and not pulse.armed
        never_started = any(not r.armed and not r.told_to_stop and not r.outcome for r in self.reports)
        if (pulse.failed and not lenient) or (self.stopping and never_started):
            at_once = pulse.vanished or (never_started and self.stopping)
            self._kill_within(0 if at_once else AFTER_FAILURE_SECONDS)
        if self.reports and all(node.reports is not None or node.pulse.idle for node in self.nodes):
            self.kill()  # Only nodes with no ranks are left.
        if self._launched and not self._killed and not pulse.idle:
            hang = self._watchdog.check(
                self._clock, beats=pulse.beats, moves=pulse.moves, looping=pulse.looping
            )
            self.hang = hang or (_TIMED_OUT if pulse.timed_out else None)
        due = self._kill_at is not None and self._clock >= self._kill_at
        spared = pulse.saving and not pulse.failed and not self.hang and not self._problems()
        if not self._killed and (self.hang or due) and not spared:
            self._killed = True
            self.orders.append(messages.Kill(stacks=bool(self.hang)))

    def ending(self) -> Ending:
        """Call once the attempt is `over`."""
        if self._verdict:
            return self._verdict
        if self.left_at_step and self._stop_came_first:
            return Ending(EndingKind.STOPPED)
        bad = next((node for node in self.nodes if node.never_started), None)
        if bad and any(node.hello for node in self.nodes):
            return Ending(EndingKind.BAD_NODE, f"{bad.name} could not start: {bad.problem}", node=bad.name)
        ending = diagnose.ending(self.reports, self._problems(), stopping=self._stop_came_first)
        timed_out = ending.kind == EndingKind.CRASHED and any(report.timed_out for report in self.reports)
        is_certain = ending.kind in (EndingKind.FINISHED, EndingKind.REFUSED, EndingKind.LOOKED)
        if not (self.hang or timed_out) or is_certain:
            return ending
        return diagnose.hang(self.reports, self.hang or _TIMED_OUT)

    def _launch(self) -> None:
        self._launched = True
        hellos = [node.hello for node in self.nodes if node.hello]
        apart = [hello.name for hello in hellos if not hello.shared]
        unfit = [hello for hello in hellos if hello.unfit]
        if apart:
            error = (
                f"{', '.join(apart)} cannot see the run directory {self._run_dir} as the batch script "
                "does. Every node must share it: set run_dir to a folder on a shared file system."
            )
            self._verdict = Ending(EndingKind.REFUSED, error)
        elif unfit:
            error = f"on {unfit[0].name}, {unfit[0].unfit}"
            if len(unfit) == len(hellos):
                self._verdict = Ending(EndingKind.REFUSED, error)
            else:
                self._verdict = Ending(EndingKind.BAD_NODE, error, node=unfit[0].name)
        elif not self.stopping:
            self.is_going = True
            self.orders.append(messages.Go(hellos[0].host, hellos[0].port))

    def _kill_within(self, seconds: float) -> None:
        when = self._clock + seconds
        self._kill_at = when if self._kill_at is None else min(self._kill_at, when)

    def _notice_silence(self) -> None:
        limit = SILENT_SECONDS_AT_THE_END if self.job_is_ending else SILENT_SECONDS
        for node in self.nodes:
            if node.hello and self._clock - node.heard > DOUBTFUL_SECONDS and not self._write_outs:
                self.write_out()
            if node.reports is None and self._clock - node.heard > (limit if node.hello else LAUNCH_SECONDS):
                self._lose(node)

    def _lose(self, node: _NodeState) -> None:
        self._verdict = Ending(EndingKind.LOST, f"{node.name} stopped answering.", node=node.name)

    def _problems(self) -> dict[str, str]:
        return {node.name: node.problem for node in self.nodes if node.problem}


@dataclass
class Watchdog:
    """Tell a hang from slow work. The clock is passed in."""

    timeout: float | None
    _beats: int = -1
    _moves: int = -1
    _looping: bool = False
    _beat_at: float = 0.0
    _move_at: float = 0.0

    def check(self, now: float, *, beats: int, moves: int, looping: bool) -> str | None:
        """Return why the attempt counts as hung, if it does. The counts are sums over all ranks."""
        if (beats, looping) != (self._beats, self._looping):
            self._beats = beats
            self._looping = looping
            self._beat_at = now
            self._move_at = now
        if moves != self._moves:
            self._moves = moves
            self._move_at = now
        stepless = (self.timeout or STEPLESS_SECONDS) if looping else math.inf
        still = max(self.timeout, LEAST_STILL_SECONDS) if self.timeout else STILL_SECONDS
        if now - self._beat_at > stepless:
            return f"no step ended for {show_duration(stepless)}"
        if now - self._move_at > still:
            return f"no rank moved for {show_duration(still)}"
        return None
