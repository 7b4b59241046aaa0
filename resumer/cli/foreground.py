"""Show a run on this machine while it lasts, and pass the terminal's signals on to it."""

from __future__ import annotations

import contextlib
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator

from resumer.control import submit
from resumer.job.spec import Job
from resumer.reports import text
from resumer.rundir import terminal
from resumer.rundir.enums import Wanted
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.logs import LogReader
from resumer.rundir.records import Request
from resumer.schedulers.local import salloc_for

REFRESH_SECONDS = 0.2
_PAUSING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


def run(job: Job, *, is_replay: bool = False) -> bool:
    """Run the job to its end, and return whether the user interrupted it. A replay then saves nothing."""
    folder = RunDir(job.run_dir)
    logs = LogReader(folder, first=folder.last_attempt_number() + 1)
    with _noting_signals() as received:
        lead = _Lead(job, received, is_replay=is_replay)
        while debugged := _show_output(job.name, lead, logs):
            sys.stdout.write("".join(logs.read()).partition(terminal.OPENS)[0])
            _lend_terminal(debugged, lead)
            logs = LogReader(folder, first=debugged.number + 1)
    return lead.interruptions > 0


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    with contextlib.ExitStack() as undo:
        for number in (*_PAUSING, *_PASSED_ON):
            before = signal.signal(number, lambda number, _: received.append(number))
            undo.callback(signal.signal, number, before)
        yield received


class _Lead:
    """Starts the run's lead as a child, and passes on the signals that turn up in `received`."""

    def __init__(self, job: Job, received: list[int], *, is_replay: bool) -> None:
        self.run = RunDir(job.run_dir)
        self.interruptions = 0
        self._received = received
        self._is_replay = is_replay
        size = shutil.get_terminal_size()
        env = {terminal.ENV_TERMINAL: f"{size.lines} {size.columns}"}
        if is_replay:
            env |= salloc_for(job)
        process = submit.start_here(job, env).lead
        submission = self.run.submission()
        assert process and submission
        self._process = process
        self._series = submission.series

    def has_ended(self, within: float = 0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within)
        return self._process.poll() is not None

    def pass_on_signals(self, show: Callable[[str], object]) -> None:
        while self._received:
            number = self._received.pop(0)
            if number in _PASSED_ON:
                self._process.send_signal(number)
                continue
            self.interruptions += 1
            self.run.ask(Request(self._series, Wanted.PAUSE))
            if self._is_replay or (self.interruptions > 1 and number == signal.SIGINT):
                self._process.send_signal(signal.SIGQUIT)
            elif self.interruptions == 1:
                show("Saving, then pausing. Press Ctrl-C again to stop at once, without a save.\n")


def _show_output(name: str, lead: _Lead, logs: LogReader) -> AttemptDir | None:
    """Show the run until it ends, or until a rank asks for the terminal. Then return that rank's attempt."""
    with _display(name, lead.run) as show:
        while True:
            has_ended = lead.has_ended(within=REFRESH_SECONDS)
            lead.pass_on_signals(show)
            debugged = _being_debugged(lead.run)
            if not debugged:
                show("".join(logs.read()))
            if has_ended:
                return None
            if debugged:
                return debugged


def _lend_terminal(attempt: AttemptDir, lead: _Lead) -> None:
    for _ in terminal.serve(attempt):
        lead.pass_on_signals(sys.stdout.write)
        if lead.has_ended() or _being_debugged(lead.run) != attempt:
            return


def _being_debugged(run: RunDir) -> AttemptDir | None:
    """Return the attempt that is under way, if one of its ranks has asked for the terminal."""
    attempt = run.attempt(run.last_attempt_number())
    record = attempt.record() if terminal.is_claimed(attempt) else None
    return attempt if record and record.ended is None else None


@contextlib.contextmanager
def _display(name: str, folder: RunDir) -> Iterator[Callable[[str], None]]:
    if not sys.stdout.isatty():

        def write(output: str) -> None:
            with contextlib.suppress(OSError):  # Whoever was reading has gone. The run goes on.
                print(output, end="", flush=True)

        yield write
        return
    from rich import progress as bars
    from rich.text import Text

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[values]}", markup=False),
    )
    with bars.Progress(*columns, transient=True) as bar:
        task = bar.add_task(text.printable(name), total=None, values="starting")
        rest = ""

        def show(output: str) -> None:
            nonlocal rest
            *lines, rest = (rest + output).split("\n")
            for line in lines:
                bar.console.print(Text.from_ansi(line.rstrip("\r").rpartition("\r")[2]), soft_wrap=True)
            progress = folder.attempt(folder.last_attempt_number()).progress()
            if progress:
                values = "  ".join(f"{key} {value:.4g}" for key, value in list(progress.values.items())[:2])
                bar.update(
                    task, completed=progress.step, total=progress.total_steps, values=text.printable(values)
                )

        yield show
