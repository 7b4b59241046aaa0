"""Open a debugger in a rank, in the user's terminal: at `breakpoint()`, at a step, or after a crash.

`PYTHONBREAKPOINT` chooses it, as ever. Only the first rank to ask gets the terminal, and the others go on.
"""

from __future__ import annotations

import datetime
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from resumer.cpython import frames
from resumer.errors import Refused
from resumer.ipc import processes
from resumer.ipc.status_page import RankStatus, Slot
from resumer.log import log
from resumer.patches import base
from resumer.rundir import terminal
from resumer.rundir.layout import AttemptDir

NO_TERMINAL = "the script has called breakpoint(), but this job has no terminal."
_PATIENCE = datetime.timedelta(days=7)
_claim: Callable[[], bool] = lambda: False  # noqa: E731


class NoTerminal(BaseException):
    """A script's `except Exception` must not swallow it."""


def install(attempt: AttemptDir, page: RankStatus) -> None:
    @functools.cache
    def claim() -> bool:
        if terminal.ENV_TERMINAL not in os.environ:
            raise NoTerminal
        page[Slot.DEBUGGING] = is_ours = terminal.claim(attempt)
        return is_ours

    global _claim
    _claim = claim
    sys.breakpointhook = _breakpoint


def wait_without_timeout() -> None:
    """Have every process group wait for a rank that is in the debugger."""

    def patch(c10d: Any) -> None:
        if "timeout" not in inspect.signature(getattr(c10d, "_new_process_group_helper", print)).parameters:
            raise Refused("resumer cannot lift the timeouts of this torch's process groups. Upgrade resumer.")
        plain = c10d._new_process_group_helper
        base.replace(
            c10d,
            "_new_process_group_helper",
            lambda *args, **options: plain(*args, **options | {"timeout": _PATIENCE}),
        )

    base.after_import("torch.distributed.distributed_c10d", patch)


def _breakpoint(*args: Any, **options: Any) -> None:
    caller = sys._getframe(1)
    if os.environ.get("PYTHONBREAKPOINT") != "0" and _claim():
        _enter_soon("breakpoint()", lambda frame: frame is caller, *args, **options)


def enter_at_next_line(where: str) -> None:
    """Open the debugger at the script's next line. Under a library's trainer that may be the model's `forward`."""

    def is_wanted(frame: FrameType) -> bool:
        has_file = not frame.f_code.co_filename.startswith("<")
        return has_file and (frames.is_script(frame) or frame.f_code.co_name == "forward")

    _enter_soon(where, is_wanted)


def _enter_soon(where: str, is_wanted: Callable[[FrameType], bool], /, *args: Any, **options: Any) -> None:
    """Wait until a wanted frame runs. A debugger that was opened from here would stop in resumer's own code."""

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if not is_wanted(frame):
            return None
        if event == "call":
            return trace
        sys.settrace(None)
        for outer in frames.stack():
            outer.f_trace = None
        if _claim():
            log.info(f"{where}, on rank {processes.own_place().rank}")
            _enter(frame, *args, **options)
        return frame.f_trace and frame.f_trace(frame, event, argument)

    for frame in filter(is_wanted, frames.stack()):
        frame.f_trace = trace
    sys.settrace(trace)


def _chosen() -> Any:
    """Return the function that `PYTHONBREAKPOINT` names, or None for pdb's own."""
    name = os.environ.get("PYTHONBREAKPOINT", "")
    if name in ("", "0", "pdb.set_trace"):
        return None
    module, _, function = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module or "builtins"), function)
    except (ImportError, AttributeError) as error:
        log.info(f"PYTHONBREAKPOINT={name} cannot be used, so this is pdb: {error}")
        return None


def _enter(frame: FrameType, *args: Any, **options: Any) -> None:
    chosen = _chosen()
    if chosen is None:
        importlib.import_module("pdb").Pdb(nosigint=True).set_trace(frame)
    elif inspect.isfunction(chosen) and "frame" in inspect.signature(chosen).parameters:
        chosen(*args, frame=frame, **options)
    else:  # It takes its caller's frame, so the caller gets the script's variables.
        call = functools.partial(chosen, *args, **options)
        code = compile("__breakpoint__()\npass", f"<{frame.f_code.co_filename}:{frame.f_lineno}>", "exec")
        sys.call_tracing(exec, (code, frame.f_globals, {**frame.f_locals, "__breakpoint__": call}))


def post_mortem(text: str, traceback: TracebackType | None) -> None:
    """Show an error, and open the debugger where it was raised."""
    if _claim():
        log.info(f"rank {processes.own_place().rank} has failed:\n{text}")
        module = inspect.getmodule(_chosen()) if _chosen() else None
        getattr(module, "post_mortem", importlib.import_module("pdb").post_mortem)(traceback)
