"""`python -m resumer.schedulers.slurm.srun_guard SRUN WORD...`: srun, with tasks that outlast a stop signal.

A preemption sends TERM to each task. A shell would die of it, and Slurm would then kill the ranks beneath it. torchrun
would kill them after 30 s. So each task is a shell that takes the signal, and the ranks hear of it from resumer.
"""

from __future__ import annotations

import os
import sys

from resumer.ipc.status_page import ENV_ATTACH
from resumer.schedulers.slurm import arguments

_SHIELD = 'trap : USR1 USR2 TERM; "$@"; exit $?'
_NO_PLAIN_COMMAND = {"multi-prog", "pty", "bcast"}


def guarded(srun: str, words: list[str]) -> list[str]:
    options, command = arguments.split(srun, words)
    is_our_job = os.environ.get(ENV_ATTACH, "").partition(":")[0] == os.environ.get("SLURM_JOB_ID")
    if not is_our_job or not command or any(option.name in _NO_PLAIN_COMMAND for option in options):
        return words
    # `--export=NONE` would drop them.
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(ENV_ATTACH)]
    return [*words[: -len(command)], "/bin/sh", "-c", _SHIELD, "resumer", "env", *variables, *command]


if __name__ == "__main__":
    os.execvp(sys.argv[1], ["srun", *guarded(sys.argv[1], sys.argv[2:])])
