"""The variables of one of the script's frames, and which of them matter from here on."""

from __future__ import annotations

import os
import time
from collections import deque
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from resumer.exactness import frames, liveness, source

UNBOUND = object()

_MONOTONIC_START = time.monotonic() - 3600
"""Earlier than any reading that a script is likely to have taken before it imported resumer."""


def is_wall_clock(value: object) -> bool:
    """Whether a number is a time of day since this process began, in seconds or nanoseconds."""
    if type(value) is int and value > 10**18:
        value = value // 10**9 + 0.0 if value < 10**19 else 0
    return type(value) is float and 0 <= time.time() - value + 1 < time.monotonic() - _MONOTONIC_START


def may_be_monotonic_clock(value: object) -> bool:
    """Such readings are small numbers, so an ordinary value can look like one."""
    return (
        type(value) is float
        and max(_MONOTONIC_START, 60) < value <= time.monotonic()
        and not value.is_integer()
    )


def is_clock(name: str, value: object, file: str) -> bool:
    """Whether a variable only keeps time, by its value or by how the script computes it."""
    if is_wall_clock(value):
        return True
    known = source.read(file)
    if name in known.meters:
        return not hasattr(type(value), "state_dict")
    plain = value is None or value is UNBOUND or issubclass(type(value), (int, float, str, os.PathLike))
    return plain and name in known.clocks and "seed" not in name.lower()


class Scope:
    """A look at one frame. Do not keep it: it holds the frame's values."""

    def __init__(self, frame: FrameType) -> None:
        self.code, self.position, self.line = frame.f_code, frame.f_lasti, frame.f_lineno
        self.globals, self.own = frame.f_globals, frames.own_names(frame.f_code)
        self.is_module = self.code.co_name == "<module>"
        self._values = frames.variables(frame) if self.own else {}
        self.flow = liveness.flow_of(self.code)
        self.functions = {
            name: value
            for name, value in (self.globals if self.is_module else self._values).items()
            if type(value) is FunctionType and self.defines(value)
        }
        """The functions that read this frame's variables, and that it calls by name."""
        self._indirect = frozenset((name, self._read_by(each)) for name, each in self.functions.items())

    def defines(self, function: FunctionType) -> bool:
        if self.is_module:
            return function.__globals__ is self.globals
        return any(function.__code__ is each for each in self.code.co_consts)

    def value(self, name: str) -> Any:
        return (self._values if name in self.own else self.globals).get(name, UNBOUND)

    def live(self, *, at_end: bool, loops_run: bool = False) -> frozenset[str]:
        return self.flow.live(self.position, self._indirect, at_end=at_end, loops_run=loops_run)

    def carried(self, *, or_read_later: bool = False) -> dict[str, int | None]:
        """What the loops around the frame's position assign or change in place, and need again. No clocks."""
        file, lines = self.code.co_filename, self.flow.loop_lines(self.position)
        found = self.flow.carried(self.position, self._indirect, or_read_later=or_read_later)
        fresh = {
            name
            for name in self.live(at_end=or_read_later)
            if self.flow.line_of(name, self.position) in lines
        }
        for name in self.live(at_end=or_read_later) - (set() if or_read_later else fresh):
            changes = [line for line in source.read(file).changed.get(name, ()) if line in lines]
            if changes and issubclass(
                type(self.value(name)), (list, dict, set, deque, np.ndarray, torch.Tensor)
            ):
                found.setdefault(name, changes[0])
        for name in self._assigned_by_functions() if lines else ():
            found.setdefault(name, self.flow.line_of(name, self.position))
        return {name: line for name, line in found.items() if not is_clock(name, self.value(name), file)}

    def _read_by(self, function: FunctionType) -> frozenset[str]:
        code = function.__code__
        return liveness.globals_read(code) if self.is_module else frozenset(code.co_freevars)

    def _assigned_by_functions(self) -> frozenset[str]:
        """Through `global` or `nonlocal`."""
        live, store = self.live(at_end=False), "STORE_GLOBAL" if self.is_module else "STORE_DEREF"
        called = (each.__code__ for name, each in self.functions.items() if name in live)
        return frozenset().union(*(liveness.names_used(code, store) for code in called)) & live
