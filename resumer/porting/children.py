"""Notice that the training is in a child process, as with `torch.multiprocessing.spawn` or Ray, and refuse the run."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from resumer.ipc.status_page import ENV_FOLDER, Outcome, RankStatus, Slot
from resumer.patches import base
from resumer.porting.stacks import Stack
from resumer.porting.watch import Watch

_ENV_RANK = "RESUMER_LOOKING_RANK"
_KILL_SECONDS = 10.0
_HOOK = str(Path(__file__).with_name("child"))


def follow() -> base.Undo:
    """Have each Python that this process starts call `refuse_to_train`."""
    os.environ[_ENV_RANK] = os.environ["LOCAL_RANK"]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_HOOK, os.environ.get("PYTHONPATH")]))

    def undo() -> None:
        os.environ.pop(_ENV_RANK, None)
        folders = os.environ.pop("PYTHONPATH", _HOOK).split(os.pathsep)
        if folders != [_HOOK]:
            os.environ["PYTHONPATH"] = os.pathsep.join(folder for folder in folders if folder != _HOOK)

    return undo


def refuse_to_train() -> None:
    """End the attempt at this process's second step, unless the rank itself has begun to train by then."""
    if not os.path.isdir(os.environ.get(ENV_FOLDER, "")) or _ENV_RANK not in os.environ:
        return
    page = RankStatus(os.environ[ENV_FOLDER], int(os.environ[_ENV_RANK]))

    def on_step(stack: Stack, is_second: bool) -> None:
        if is_second:
            page.fail(Outcome.REFUSED, refusal(stack))
            time.sleep(_KILL_SECONDS)  # Were it to exit, the rank would report that as a crash.
            os._exit(1)

    Watch(lambda: not page[Slot.ARMED], on_step)


def refusal(stack: Stack) -> str:
    place = f"{stack[-1].code.co_filename}:{stack[-1].line}" if stack else sys.argv[0]
    fix = (
        "Call the function that trains directly, and let `procs_per_node` and `nodes` in the job file start the "
        "ranks. Each finds RANK, LOCAL_RANK and WORLD_SIZE in its environment."
    )
    if "ray" in sys.modules:
        fix = f"Ray is not supported. {fix}"
    return f"the script trains in a child process, at {place}, where port cannot hold its loop.\n{fix}"
