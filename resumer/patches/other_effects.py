"""Notice that the training thread is about to leave a trace that cannot be discarded, in time to prevent it.

It slows every call down. So it is for a process that is about to end.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from resumer.cpython import frames
from resumer.patches import base

_COMPILED = ("system", "execute", "executemany", "executescript")
"""The compiled functions that start a program or change a database."""
_CALLS = (
    *("subprocess.run", "subprocess.call", "http.client.request", "h5py."),
    *("neptune.", "comet_ml.", "clearml.", "aim.", "tensorboardX."),
)


def install(before_effect: Callable[[], None], in_script: Callable[[], None]) -> base.Undo:
    """Watch this thread. Either function may raise. `in_script` is called whenever the script calls something."""
    process = os.getpid()

    def profile(frame: FrameType, event: str, called: Any) -> None:
        if event not in ("call", "c_call") or os.getpid() != process:
            return
        is_script = frames.is_script(frame)
        if is_script and getattr(called, "__name__", None) in _COMPILED:
            before_effect()
        if event == "call" and _has_effect(frame):
            before_effect()
        if is_script:
            in_script()

    sys.setprofile(torch.compiler.disable(profile))
    return lambda: sys.setprofile(None)


def _has_effect(frame: FrameType) -> bool:
    """Return whether this function has one. A library may only be asking something, as DeepSpeed asks for the CPUs."""
    if not f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(_CALLS):
        return False
    caller = frame.f_back
    asks = caller and caller.f_code is subprocess.check_output.__code__ and caller.f_back
    return not asks or frames.is_script(asks)
