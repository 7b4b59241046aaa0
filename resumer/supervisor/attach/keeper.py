"""The process that the script's shell or launcher waits for, in place of a rank. The rank is its child.

It copies the rank's output to the rank's log, and exits only if the training is complete. After a stop or a failure
it waits to be killed, so the script's later lines never run, and torchrun does not end the other ranks.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import sys

from resumer.files import history
from resumer.ipc import network, processes
from resumer.ipc.status_page import (
    ENV_ARGUMENTS,
    ENV_ATTACH,
    ENV_ATTEMPT,
    ENV_FOLDER,
    ENV_PAGE,
    Outcome,
    RankStatus,
    Slot,
)
from resumer.supervisor import entry, rank
from resumer.supervisor.attach import arguments
from resumer.supervisor.attach.meeting import Meeting
from resumer.supervisor.rank_log import RankLog


def main(target: list[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
    meeting = Meeting.find()
    assert meeting is not None, "the hook has found it"
    own = processes.own_place()
    lock = os.open(f"{meeting.pages}/{own.rank}", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)  # It shows the supervisor that this process lives, even in a container.
    page = RankStatus(meeting.pages, own.rank)
    run = meeting.attempt.run
    chosen = arguments.choose(run, meeting.launch, own.rank, target[2:])
    pipes = {1: os.pipe(), 2: os.pipe()}
    child = os.fork()
    if child == 0:
        processes.signal_on_parent_death(signal.SIGKILL)
        os.setpgrp()
        os.close(lock)
        for descriptor, (reading, writing) in pipes.items():
            os.dup2(writing, descriptor)
            os.close(reading)
            os.close(writing)
        _set_variables(meeting, own, chosen)
        if own.rank == 0 and chosen.note:
            print(f"resumer: {chosen.note}", file=sys.stderr)
        launch = entry.with_target(meeting.launch, run, [*target[:2], *chosen.to_use])
        return rank.run(launch, meeting.attempt, page)
    file = meeting.attempt.rank_log(own.rank)
    logs = [RankLog(reading, file, echo=descriptor) for descriptor, (reading, _) in pipes.items()]
    page[Slot.EXIT_STATUS] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for log in logs:
        log.drain()
    is_complete = _is_complete(page)
    if is_complete and own.rank == 0 and chosen.replaced:
        chosen.link_outputs(history.read(run, meeting.attempt.number + 1, os.getcwd()).stamps)
    page[Slot.RELEASED] = is_complete
    page[Slot.EXITED] = 1
    while not is_complete:
        signal.pause()
    return 0


def _set_variables(meeting: Meeting, own: processes.Place, chosen: arguments.Chosen) -> None:
    env = os.environ
    del env[ENV_ATTACH]
    env[ENV_ATTEMPT] = str(meeting.attempt.path)
    env[ENV_FOLDER] = meeting.pages
    env[ENV_PAGE] = str(own.rank)
    env[ENV_ARGUMENTS] = json.dumps(chosen.of_run)
    interface = network.of_this_node(env).names if own.size > 1 else None
    if interface:
        env.setdefault(network.GLOO, interface)


def _is_complete(page: RankStatus) -> bool:
    outcome = page[Slot.OUTCOME]
    has_ended_well = outcome == Outcome.FINISHED or (not outcome and not page[Slot.EXIT_STATUS])
    is_cut_short = page[Slot.RESTORING] or (page.stopping and page[Slot.LOOPING])
    return bool(has_ended_well and page[Slot.ARMED] and not is_cut_short)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
