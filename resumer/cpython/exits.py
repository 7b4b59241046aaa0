"""Tell how a `for` statement let go of its iterator: by `break`, or because an exception passed through.

Python does not tell the iterator. But it releases the iterator while the frame is still at the instruction
that caused it, and only `break` and `return` pop an iterator off the stack with an instruction of its own.
"""

from __future__ import annotations

import dis
import enum
import inspect
from types import FrameType

from resumer.cpython import frames

_CALLING = ("CALL", "CALL_FUNCTION", "CALL_METHOD", "PRECALL", "PUSH_NULL", "RAISE_VARARGS")


class Exit(enum.Enum):
    """How a loop was left before its end."""

    BREAK = enum.auto()
    """By `break`, `return`, or a plain `sys.exit(0)`."""
    CUT_SHORT = enum.auto()
    """A wrapper such as `islice` has ended."""
    ERROR = enum.auto()
    UNKNOWN = enum.auto()
    """The script drives the iterator by `next`, or keeps it after the loop."""


def consumer() -> FrameType | None:
    """Return the innermost frame outside resumer that is not a generator, as a progress bar's is."""
    return next((frame for frame in frames.stack() if not frame.f_code.co_flags & inspect.CO_GENERATOR), None)


def is_at_for(frame: FrameType) -> bool:
    """Return whether the frame is asking the iterator of a `for` statement for its next item."""
    return _operation(frame) == "FOR_ITER"


def is_beginning_for(frame: FrameType) -> bool:
    """Return whether the frame is asking the iterable of a `for` statement for its iterator."""
    return _operation(frame) == "GET_ITER"


def how_left(frame: FrameType) -> Exit:
    """Return how the frame left its `for` statement. Call it while that statement's iterator is being released."""
    operation = _operation(frame)
    if operation in ("POP_TOP", "POP_ITER") or (operation in _CALLING and _exits_well(frame)):
        return Exit.BREAK
    if operation == "FOR_ITER":
        return Exit.CUT_SHORT
    return Exit.UNKNOWN if operation.startswith(("STORE_FAST", "STORE_NAME", "DELETE_")) else Exit.ERROR


def _operation(frame: FrameType) -> str:
    """Return the name of the instruction that the frame is at."""
    code = frame.f_code.co_code
    offset = frame.f_lasti
    while offset > 0 and dis.opname[code[offset]] == "CACHE":
        offset -= 2
    while dis.opname[code[offset]] == "EXTENDED_ARG":
        offset += 2
    return dis.opname[code[offset]]


def _exits_well(frame: FrameType) -> bool:
    """Return whether the frame is at `exit()`, `quit()` or `raise SystemExit`, with no status or 0."""
    before = [
        instruction
        for instruction in dis.get_instructions(frame.f_code)
        if instruction.offset <= frame.f_lasti and instruction.opname not in (*_CALLING, "EXTENDED_ARG")
    ]
    if before and before[-1].opname in ("LOAD_CONST", "LOAD_SMALL_INT") and before[-1].argval in (0, None):
        before.pop()
    return (
        bool(before)
        and before[-1].argval in ("exit", "quit", "SystemExit")
        and before[-1].opname != "LOAD_CONST"
    )
