"""What torchrun starts for each rank: run the user's script as `python` would, and report how it ended."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import runpy
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from resumer.cpython.frames import is_ours
from resumer.errors import BadNode, Diverged, InputError, Refused, explained
from resumer.exactness import trace
from resumer.files import history, set_up, trial
from resumer.files.look import LookView
from resumer.files.view import View
from resumer.ipc import processes
from resumer.ipc.status_page import (
    ENV_ATTEMPT,
    ENV_FOLDER,
    ENV_SCRATCH,
    STOPPED_STATUS,
    Outcome,
    RankStatus,
    Slot,
)
from resumer.job import secrets
from resumer.patches import before_script, collectives, debugger, rendezvous, tracker_calls, tracker_runs
from resumer.porting import named
from resumer.porting.port import Port
from resumer.rundir import loops
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Launch
from resumer.supervisor import slurm_variables
from resumer.supervisor.entry import code_copy, project_of, run_script

STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGXFSZ
_NOT_DETERMINISTIC = re.compile(r"(\S+) does not have a deterministic implementation")
_QUIT = "the debugger was quit."
TICK_SECONDS = 0.5
LONGEST_WRITE_SECONDS = 3600.0
"""Up to this, a rank that waits for its disk is not hung, however short the hang_timeout is."""


def main() -> int:
    # torchrun starts each rank in a session of its own, where it would outlive a killed agent.
    parent = os.getppid()
    processes.signal_on_parent_death(signal.SIGKILL)
    # In a container with its own process ids torchrun may be process 1. Elsewhere that has adopted an orphan.
    if os.getppid() != parent or (
        parent == 1 and b"bound_torchrun" not in Path("/proc/1/cmdline").read_bytes()
    ):
        return 1
    attempt = AttemptDir.at(os.environ[ENV_ATTEMPT])
    launch = attempt.launch()
    assert launch is not None, "the supervisor has read it on this node"
    page = RankStatus.of_this_rank()
    log = os.open(page.log_pipe, os.O_WRONLY)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)

    plan = trace.plan_of_this_rank()
    if plan:
        earlier = _begin_replay(plan.replay, launch) if plan.replay else None
        trial.install(attempt.run.path, os.environ[ENV_SCRATCH], os.environ[ENV_FOLDER], earlier=earlier)
    if not attempt.run.older_ways().shares_slurm_variables:
        slurm_variables.set_own()
    rendezvous.install()
    return run(launch, attempt, page)


def _begin_replay(plan: trace.Replay, launch: Launch) -> dict[str, history.Version | None]:
    """Keep the script from its trackers, and return the versions that the replayed run's files had then."""
    os.environ["WANDB_MODE"] = "disabled"
    tracker_calls.install(lambda: True)
    debugger.wait_without_timeout()
    os.chdir(plan.folder)
    return set_up.versions_at(RunDir(Path(plan.run_dir)), plan.mark, launch.workdir)


def run(launch: Launch, attempt: AttemptDir, page: RankStatus) -> int:
    """Be the rank that this page belongs to, and return the exit status."""
    debugger.install(attempt, page)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, os.open(page.stack_file, os.O_WRONLY | os.O_CREAT, 0o600))
    threading.Thread(target=_show_life, args=[page], name="resumer-life", daemon=True).start()
    page[Slot.NAMESPACE] = processes.namespace()
    page[Slot.PID] = os.getpid()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)

    outcome, error = _outcome_of(launch, attempt, page)
    if page[Slot.PID] != os.getpid():  # a child that the script forked
        return int(error is not None)
    if error:
        page[Slot.COLLECTIVES] = max(page[Slot.COLLECTIVES], collectives.entered())
        error = secrets.hide(error, os.environ)
        with contextlib.suppress(OSError):
            if not page[Slot.DEBUGGING] or not trace.plan_of_this_rank():  # A replay has shown it already.
                print(f"error: {error}" if outcome > Outcome.RAISED else error, file=sys.stderr, flush=True)
        page.fail(outcome, error)
    else:
        page[Slot.OUTCOME] = outcome
    return int(error is not None)


def _outcome_of(launch: Launch, attempt: AttemptDir, page: RankStatus) -> tuple[Outcome, str | None]:
    try:
        _prepare_process(launch, attempt)
        port = _port(launch, attempt.run, page)
        run_script(launch, attempt.run)
        if port:
            port.script_ended()
    except SystemExit as leaving:
        if leaving.code == STOPPED_STATUS and page[Slot.ARMED]:
            return Outcome.STOPPED, None
        if leaving.code not in (0, None):
            return Outcome.RAISED, f"the script called sys.exit({leaving.code!r}). Its log may say why."
    except debugger.NoTerminal:
        return Outcome.REFUSED, debugger.NO_TERMINAL
    except BaseException as error:
        if page[Slot.DEBUGGING] and type(error).__name__ == "BdbQuit":
            return Outcome.REFUSED, _QUIT
        known = explained(error)
        if isinstance(known, (Refused, InputError)):
            return Outcome.REFUSED, str(known)
        if isinstance(error, Diverged):
            return Outcome(page[Slot.OUTCOME]), str(error)
        if isinstance(error, BadNode):
            return Outcome.BAD_NODE, str(error)
        if page[Slot.MAY_RELAX] and (lacking := _NOT_DETERMINISTIC.search(str(error))):
            return (
                Outcome.NOT_DETERMINISTIC,
                f"{lacking[1]} has no deterministic kernel. The run goes on without one.",
            )
        frames = script_traceback(error)
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        plan = trace.plan_of_this_rank()
        if plan and plan.replay and not plan.replay.traced_from and page[Slot.PID] == os.getpid():
            debugger.post_mortem(text, frames)
        return Outcome.RAISED, text
    return Outcome.FINISHED, None


def script_traceback(error: BaseException) -> TracebackType | None:
    """Return an error's traceback from the script's first frame on."""
    entry = error.__traceback__
    while entry and (is_ours(entry.tb_frame.f_code.co_filename) or entry.tb_frame.f_globals is vars(runpy)):
        entry = entry.tb_next
    return entry or error.__traceback__


def _prepare_process(launch: Launch, attempt: AttemptDir) -> None:
    """Set up what the script may read in its first line."""
    run = attempt.run
    if not run.older_ways().lacks_kernel_variables:
        before_script.add_kernel_variables()
    rank = processes.own_place().rank
    in_force = {name: value for name, value in launch.trackers.items() if os.environ.get(name) == value}
    tracker_runs.install(in_force, run.path, attempt.number)
    before_script.seed_generators(launch.seed, rank)
    before_script.watch_ports()
    view = LookView if launch.loops is not None and not launch.has_trained else View
    view(
        run, attempt.number, rank, launch.settings.ignore, code_copy(launch, run), launch.starts_over
    ).install()


def _port(launch: Launch, run: RunDir, page: RankStatus) -> Port | None:
    """Begin to hold the recorded loops, or to look for them."""
    record = launch.loops
    if record is None:
        return None
    project = project_of(launch, run)
    if record.named != launch.port:
        found = named.find(launch.port, project) if launch.port else loops.Loops()
        record = replace(found, program=record.program)
        if processes.own_place().rank == 0:
            loops.write(run.path, record)
    return Port(record, project, page)


def _show_life(page: RankStatus) -> None:
    """Keep the page's signs of life. A main thread that turns up in new places is working, even if no step ends."""
    main_thread = threading.main_thread().ident or 0
    last = None
    writing = 0.0
    beats = -1
    while True:
        if beats == page[Slot.BEATS]:
            page[Slot.COLLECTIVES] = max(page[Slot.COLLECTIVES], collectives.entered())
        beats = page[Slot.BEATS]
        frame = sys._current_frames().get(main_thread)
        spot = frame and (id(frame.f_code), frame.f_lasti)
        del frame
        page[Slot.MOVES] += spot != last
        page[Slot.TICKS] += 1
        writing = writing + TICK_SECONDS if page[Slot.WRITING] else 0
        if 0 < writing < LONGEST_WRITE_SECONDS:
            page.beat()
        if page[Slot.DEBUGGING]:
            page.beat()
            page[Slot.MOVES] += 1
        last = spot
        time.sleep(TICK_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
