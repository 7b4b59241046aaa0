"""Act on runs that exist: `resumer pause`, `cancel` and `preempt` stop one, and `fork` and `pull` copy one."""

from __future__ import annotations

import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from resumer.control import mirror, requests
from resumer.control.find import find_run, find_runs
from resumer.control.fork import fork
from resumer.control.status import Status
from resumer.reports.text import say
from resumer.rundir.enums import RunState


def fork_command(arguments: Namespace) -> None:
    """Make a new run from a checkpoint of another."""
    parent = find_run(arguments.run)
    origin = fork(
        parent, Path(arguments.new_dir), arguments.step, arguments.set, arguments.refresh_code
    ).forked_from
    assert origin is not None
    say(f"{arguments.new_dir} starts from step {origin.step} of {origin.name}.")
    say(
        "Files that the script writes outside its run directory are shared with that run, unless their names differ."
    )
    if parent.job_file.exists():
        say(f"Start it with: resumer resume {shlex.quote(arguments.new_dir)}")
    else:
        say("Start your script with it as the run_dir.")


def pull_command(arguments: Namespace) -> None:
    """Rebuild a run from its mirror."""
    run, job, notes = mirror.pull(arguments.url, Path(arguments.folder), arguments.step, arguments.owner)
    saved = run.saved()
    say(f"{run.path} is paused at step {saved.step if saved else 0}. Its working directory is {job.workdir}.")
    for note in notes:
        say(note)
    say(f"Go on with: resumer resume {shlex.quote(str(run.path))}")


def pause_command(arguments: Namespace) -> None:
    """Have runs save, stop and give their nodes back."""
    _say_states(requests.pause(find_runs(arguments.run)))


def cancel_command(arguments: Namespace) -> None:
    """Stop runs for good."""
    runs = find_runs(arguments.run)
    for run in runs:
        say(f"Cancelling {run.path}")
    _say_states(requests.cancel(runs))


def preempt_command(arguments: Namespace) -> int:
    """Have runs save, requeue and resume, as a drill."""
    statuses = requests.preempt(find_runs(arguments.run))
    _say_states(statuses, active="preempted")
    return int(any(status.state == RunState.FAILED for status in statuses))


def _say_states(statuses: Sequence[Status], active: str = "") -> None:
    for status in statuses:
        saved = f" Its newest checkpoint is of step {status.saved.step}." if status.saved else ""
        say(f"{status.identity.name}: {active if status.active else status.state}.{saved}")
