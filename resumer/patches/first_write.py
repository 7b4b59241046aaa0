"""Notice that the training thread is about to write a file or to log to a tracker, in time to prevent it.

It slows every call down, and Python cannot remove an audit hook. So it is for a process that is about to end.
"""

from __future__ import annotations

import dis
import io
import itertools
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from resumer.cpython import frames
from resumer.patches import base

_EVENTS = (
    "os.rename",
    "os.remove",
    "os.rmdir",
    "os.truncate",
    "os.link",
    "os.symlink",
    "os.system",
    "shutil.rmtree",
)
_NO_EFFECT = ("/dev/", "/proc/", "__pycache__", "torchinductor", "/.triton/")
_METHODS = ("write", "writelines", "writerow", "writerows", "dump", "tofile", "execute", "executemany")
_WRITERS = (
    *("torch.serialization.save", "safetensors.torch.save", "h5py.", "subprocess.run", "http.client.request"),
    *(
        "torch.utils.tensorboard.",
        "tensorboardX.",
        "wandb.",
        "mlflow.",
        "neptune.",
        "comet_ml.",
        "clearml.",
        "aim.",
    ),
)


def install(before_write: Callable[[], None], in_script: Callable[[], None]) -> base.Undo:
    """Either function may raise. `in_script` is called whenever the script's own code calls something."""
    thread, process, watching = threading.get_ident(), os.getpid(), True

    def is_ours() -> bool:
        return watching and threading.get_ident() == thread and os.getpid() == process

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        opens = (
            event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if (
            (opens or event in _EVENTS)
            and is_ours()
            and not any(each in str(arguments[0]) for each in _NO_EFFECT)
        ):
            before_write()

    def profile(frame: FrameType, event: str, called: Any) -> None:
        if event not in ("call", "c_call") or not is_ours():
            return
        module = frame.f_globals.get("__name__")
        if _writes(frame, called) if event == "c_call" else _is_writer(frame):
            before_write()
        if frames.is_script_module(module, frame.f_globals.get("__file__")):
            in_script()

    def undo() -> None:
        nonlocal watching
        watching = False
        sys.setprofile(None)

    sys.addaudithook(torch.compiler.disable(audit))
    sys.setprofile(torch.compiler.disable(profile))
    return undo


def _is_writer(frame: FrameType) -> bool:
    """A library that wants a program's output is only asking something, as DeepSpeed asks for the CPUs."""
    if not f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(_WRITERS):
        return False
    caller = frame.f_back
    asks = caller and caller.f_code is subprocess.check_output.__code__ and caller.f_back
    return not asks or frames.is_script(asks)


def _writes(frame: FrameType, function: Any) -> bool:
    if function is print:
        return _prints_to_file(frame)
    if getattr(function, "__name__", None) not in _METHODS:
        return False
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, io.IOBase):  # A library may only be talking to its workers.
        return frames.is_script_module(frame.f_globals.get("__name__"), frame.f_globals.get("__file__"))
    try:
        return owner.fileno() > 2 and not any(each in str(getattr(owner, "name", "")) for each in _NO_EFFECT)
    except (OSError, ValueError):  # It is in memory.
        return False


def _prints_to_file(frame: FrameType) -> bool:
    """Whether the `print` that the frame is calling has a `file` other than the console."""
    code = frame.f_code
    earlier = [each for each in dis.get_instructions(code) if each.offset <= frame.f_lasti]
    call = list(itertools.takewhile(lambda each: each.argval != "print", reversed(earlier)))
    constants = (code.co_consts[each.arg or 0] for each in call if each.opcode in dis.hasconst)
    has_file = any(each == "file" or (type(each) is tuple and "file" in each) for each in constants)
    return has_file and not any(each.argval in ("stdout", "stderr") for each in call)
