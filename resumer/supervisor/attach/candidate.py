"""Run one Python process of the script during the look. If it steps, it is the run's program."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from resumer.cpython import frames
from resumer.errors import Damaged
from resumer.files.look import CandidateView
from resumer.ipc import processes
from resumer.ipc.status_page import ENV_ATTEMPT, RankStatus
from resumer.job import secrets
from resumer.patches import base
from resumer.porting.port import Port
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, token
from resumer.rundir.loops import Loops, Program
from resumer.supervisor import entry, rank
from resumer.supervisor.attach import hook
from resumer.supervisor.attach.meeting import Meeting


@dataclass(frozen=True)
class Candidate:
    """attempts/N/programs/*.json: a process of rank 0 that has imported torch, or has ended with no step."""

    program: Program
    has_ended: bool = False
    error: str | None = None


def read_all(attempt: AttemptDir) -> list[Candidate]:
    candidates = []
    for path in sorted(attempt.path.glob("programs/*.json")):
        with contextlib.suppress(Damaged):
            candidates.append(files.read_record(path, Candidate))
    return list(filter(None, candidates))


def main(target: list[str]) -> None:
    meeting = Meeting.find()
    assert meeting is not None, "the hook has found it"
    number = processes.own_place().rank
    run = meeting.attempt.run
    launch = entry.with_target(meeting.launch, run, target)
    program = hook.program_of(target, launch.workdir)
    if number == 0:
        _keep_record(meeting.attempt.path / "programs" / f"{token()}.json", program)
    view = CandidateView(
        run, meeting.attempt.number, number, launch.settings.ignore, entry.code_copy(launch, run)
    )
    view.install()
    page = RankStatus(meeting.pages, f"{number}-{token()}")
    port = Port(Loops(program=program), entry.project_of(launch, run), page, objection=_objection)
    # A trainer, and a script that is ported by hand, show themselves by starting the run.
    os.environ[ENV_ATTEMPT] = str(meeting.attempt.path)
    base.after_import(
        "resumer.training.bootstrap",
        lambda module: base.replace(module, "build", lambda *_, **__: port.report()),
    )
    try:
        entry.run_script(launch, run)
    except Exception as error:
        sys.last_value = error.with_traceback(rank.script_traceback(error))
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _keep_record(path: Path, program: Program) -> None:
    process = os.getpid()

    def write(candidate: Candidate) -> None:
        with contextlib.suppress(OSError):
            files.make_folder(path.parent)
            files.write_record(path, candidate, sync=False)

    def ended() -> None:
        candidate = Candidate(program, has_ended=True)
        raised = getattr(sys, "last_value", None)
        if raised and "torch" in sys.modules:
            text = "".join(traceback.format_exception_only(raised))
            candidate = replace(candidate, error=secrets.hide(text, os.environ).strip())
        if os.getpid() == process:
            write(candidate)

    base.after_import("torch", lambda _: write(Candidate(program)))
    atexit.register(ended)


def _objection() -> str | None:
    """Return why this process, which trains, cannot be a rank."""
    if frames.package_of(sys.argv[0]) == "ray":
        return f"the training runs in a worker of Ray. {hook.LAUNCHERS}"
    dist = sys.modules["torch.distributed"]
    launched = processes.own_place()
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (launched.rank, launched.size):
        return (
            f"this process is rank {dist.get_rank()} of {dist.get_world_size()}, but its launcher has started it as "
            f"rank {launched.rank} of {launched.size}. The script may start its other ranks itself.\n{hook.LAUNCHERS}"
        )
    return None


if __name__ == "__main__":
    main(sys.argv[1:])
