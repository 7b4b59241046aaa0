"""What each Python process of the script does as it starts. `resumer.pth` calls `attach`, in our jobs alone."""

from __future__ import annotations

import difflib
import os
import sys
import time
from typing import NoReturn

from resumer.ipc import processes
from resumer.ipc.status_page import Outcome, RankStatus
from resumer.job import secrets
from resumer.porting.stacks import Stack
from resumer.porting.watch import Watch
from resumer.rundir import files
from resumer.rundir.layout import token
from resumer.rundir.loops import Program
from resumer.supervisor.attach.meeting import SECOND_PROGRAM, Meeting

LAUNCHERS = "Start the ranks with srun, torchrun or `accelerate launch`. Ray and launchers over SSH are not supported."
_has_run = False


def attach() -> None:
    """Start this process again as a candidate or as a rank, or else watch that it does not train."""
    global _has_run
    if _has_run:  # Python reads a virtual environment's .pth files twice.
        return
    _has_run = True
    options, target = split(sys.orig_argv, sys.argv)
    if target[:1] == ["module"] and target[1].startswith("resumer."):
        return
    if target[:1] == ["script"] and not os.path.exists(target[1]):  # Python is about to say so.
        return
    meeting = Meeting.find()
    if meeting is None or meeting.launch.loops is None:
        return
    wanted = meeting.launch.loops.program
    if target and wanted is None:
        _start_again(meeting, options, "candidate", target)
    if (
        target
        and wanted
        and is_the_same(program_of(target, meeting.launch.workdir), wanted)
        and _claim_rank(meeting)
    ):
        _start_again(meeting, options, "keeper", target)
    _watch(meeting, " ".join(target[1:2]) or "python -c")


def split(whole: list[str], argv: list[str]) -> tuple[list[str], list[str]]:
    """Return the interpreter's options, and a target as in `Launch`. That is empty for `-c` and for stdin."""
    if argv[0] in ("", "-", "-c"):
        return [], []
    count = len(whole) - len(argv)
    options = whole[1:count]
    if argv[0] != "-m":
        return options, ["script", *argv]
    word = whole[count] if whole[count].startswith("-") else options.pop() + whole[count]
    letters, _, module = word.partition("m")  # as in `-um train`
    if letters != "-":
        options.append(letters)
    return options, ["module", module, *argv[1:]]


def program_of(target: list[str], workdir: str) -> Program:
    words = secrets.hide_arguments(target[1:], os.environ)
    return Program(os.path.basename(target[1]), processes.is_launched(), words, os.path.relpath(".", workdir))


def is_the_same(program: Program, wanted: Program) -> bool:
    """Return whether this is the process that trains. A script may also run its file to prepare the data."""
    if (program.name, program.is_launched) != (wanted.name, wanted.is_launched):
        return False

    def likeness(words: list[str]) -> float:
        return difflib.SequenceMatcher(None, program.words, words).ratio()

    return all(likeness(wanted.words) >= likeness(other) for other in wanted.others)


def _claim_rank(meeting: Meeting) -> bool:
    if meeting.is_closed:
        return False
    try:
        os.close(os.open(f"{meeting.pages}/{processes.own_place().rank}", os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True


def _start_again(meeting: Meeting, options: list[str], module: str, target: list[str]) -> NoReturn:
    command = [sys.executable, *options, "-m", f"resumer.supervisor.attach.{module}", *target]
    os.execve(sys.executable, command, meeting.launch.env | os.environ)


def _watch(meeting: Meeting, name: str) -> None:
    has_stepped = False

    def on_step(stack: Stack, is_second: bool) -> None:
        nonlocal has_stepped
        has_stepped = is_second
        if is_second and meeting.is_closed:
            files.replace(meeting.attempt.path / SECOND_PROGRAM, name)
        elif is_second:
            _refuse(meeting, name)

    Watch(lambda: not has_stepped, on_step)


def _refuse(meeting: Meeting, name: str) -> NoReturn:
    wanted = meeting.launch.loops and meeting.launch.loops.program
    if wanted:
        why = (
            f"{name} trains, but it is not a rank of the run's own program, {wanted.name}.\n"
            "A run holds one training. Give each a job of its own, or pass --fresh if the script has changed."
        )
    else:
        why = (
            "the training runs in a child of torch.multiprocessing, or in code that has no file, where resumer "
            f"cannot hold its loop.\n{LAUNCHERS}"
        )
    RankStatus(meeting.pages, f"{processes.own_place().rank}-{token()}").fail(Outcome.REFUSED, why)
    while True:  # The lead ends the script.
        time.sleep(1)
