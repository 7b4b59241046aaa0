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
    received: list[int] = []
    before = {
        n: signal.signal(n, lambda number, _: received.append(number)) for n in (*_PAUSING, *_PASSED_ON)
    }
    size = shutil.get_terminal_size()
    env = {terminal.ENV_TERMINAL: f"{size.lines} {size.columns}"} | (salloc_for(job) if is_replay else {})
    interrupted, lead, submission = 0, submit.start_here(job, env).lead, folder.submission()
    assert lead and submission

    def pass_on_signals(show: Callable[[str], object]) -> None:
        nonlocal interrupted
        while received:
            number = received.pop(0)
            if number in _PASSED_ON:
                lead.send_signal(number)
                continue
            interrupted += 1
            folder.ask(Request(submission.series, Wanted.PAUSE))
            if is_replay or (interrupted > 1 and number == signal.SIGINT):
                lead.send_signal(signal.SIGQUIT)
            elif interrupted == 1:
                show("Saving, then pausing. Press Ctrl-C again to stop at once, without a save.\n")

    is_over = False
    while not is_over:
        with _display(job.name, folder) as show:
            while not is_over and not (debugged := _being_debugged(folder)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    lead.wait(REFRESH_SECONDS)
                is_over = lead.poll() is not None
                pass_on_signals(show)
                if not _being_debugged(folder):
                    show("".join(logs.read()))
        if debugged and not is_over:
            sys.stdout.write("".join(logs.read()).partition(terminal.OPENS)[0])
            for _ in terminal.serve(debugged):
                pass_on_signals(sys.stdout.write)
                if lead.poll() is not None or _being_debugged(folder) != debugged:
                    break
            logs = LogReader(folder, first=debugged.number + 1)
    for number, handler in before.items():
        signal.signal(number, handler)
    return bool(interrupted)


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
        *(bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()),
        *(bars.TimeRemainingColumn(), bars.TextColumn("{task.fields[values]}", markup=False)),
    )
    with bars.Progress(*columns, transient=True) as bar:
        task, rest = bar.add_task(text.printable(name), total=None, values="starting"), ""

        def show(output: str) -> None:
            nonlocal rest
            *lines, rest = (rest + output).split("\n")
            for line in lines:
                bar.console.print(Text.from_ansi(line.rstrip("\r").rpartition("\r")[2]), soft_wrap=True)
            numbers = folder.attempt_numbers()
            if progress := folder.attempt(numbers[-1]).progress() if numbers else None:
                values = "  ".join(f"{key} {value:.4g}" for key, value in list(progress.values.items())[:2])
                bar.update(
                    task, completed=progress.step, total=progress.total_steps, values=text.printable(values)
                )

        yield show
