"""Tell whether a loop that the script has left by `break` is over for good.

It is not if its limit has been raised since, or if the script left because its own time was up. So the condition of
the `break` is asked again. That is safe only if asking changes nothing: the condition may read variables and the
clock, but call no other function. Any other `break` ends its loop for good.
"""

from __future__ import annotations

import ast
import copy
import datetime
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from resumer.cpython import exits, frames, liveness, statements

Clocks = Mapping[Callable[[], Any], Any]

_CLOCKS = (time.time, time.monotonic, time.perf_counter, datetime.datetime.now)
_HARMLESS = (abs, float, int, len, max, min, round)


def read_clocks() -> Clocks:
    return {clock: clock() for clock in _CLOCKS}


@dataclass(frozen=True)
class Head:
    """The head of a `for` statement that is running."""

    file: str
    line: int
    position: int
    clocks: Clocks
    """What they read when the loop began in this attempt."""

    @classmethod
    def of(cls, frame: FrameType | None) -> Head | None:
        """Return the head that the frame is at, if it is at one."""
        if frame is None or not exits.is_at_for(frame):
            return None
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, read_clocks())


@dataclass(frozen=True)
class Break:
    """A `break`, `return` or `exit()` in a loop, as the statements from the loop down to it."""

    number: int
    path: list[Any]

    @classmethod
    def all_of(cls, head: Head) -> list[Break]:
        loop = statements.loop_at(head.file, head.line)
        paths = [path for path in statements.paths(loop) if _leaves(path[-1])] if loop else []
        return [cls(number, path) for number, path in enumerate(paths)]

    @classmethod
    def taken(cls, frame: FrameType, head: Head) -> Break | None:
        """Return the one by which the frame is leaving, if its condition can be asked."""
        here = [way_out for way_out in cls.all_of(head) if way_out.path[-1].lineno == frame.f_lineno]
        return here[0] if len(here) == 1 and here[0].holds(frame, read_clocks()) else None

    @property
    def is_first(self) -> bool:
        """Tell whether nothing of the iteration comes before it."""
        return self._is_direct and self.path[1] is self.path[0].body[0]

    @property
    def is_last(self) -> bool:
        """Tell whether nothing of the iteration comes after it."""
        return self._is_direct and self.path[1] is self.path[0].body[-1] and not self.path[1].orelse

    @property
    def _is_direct(self) -> bool:
        return len(self.path) == 3 and isinstance(self.path[1], ast.If)

    def needed(self, frame: FrameType, head: Head) -> set[str]:
        """Return the variables that it takes to ask the condition, and to go on with the loop."""
        in_condition = statements.names_in(self._condition(frame), ast.Load)
        return in_condition | liveness.flow_of(frame.f_code).live(head.position)

    def holds(self, frame: FrameType, clocks: Clocks) -> bool | None:
        """Return whether the script would leave here with these readings of the clocks, or None if that is unknown."""
        names = frame.f_globals | frames.variables(frame)
        try:
            condition = _WithoutCalls(names, clocks).visit(self._condition(frame))
            return bool(_evaluate(condition, names))
        except Exception:  # It may be any error of the script's own expression.
            return None

    def _condition(self, frame: FrameType) -> ast.expr:
        """Join the tests of the `if` statements around it, with `elapsed = time.time() - began` and the like put in."""
        tests: list[ast.expr] = [ast.Constant(True)]
        timings = _Timings(frame.f_globals | frames.variables(frame))
        for outer, inner in zip(self.path, self.path[1:], strict=False):
            if isinstance(outer, ast.If):
                test = timings.visit(copy.deepcopy(outer.test))
                tests.append(test if inner in outer.body else ast.UnaryOp(ast.Not(), test))
            for statement in outer.body[: outer.body.index(inner)] if inner in outer.body else ():
                timings.note(statement)
        return ast.BoolOp(ast.And(), [*tests, ast.Constant(True)])


def _leaves(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func) in ("exit", "quit", "sys.exit")
    return isinstance(statement, (ast.Break, ast.Return))


def _evaluate(expression: ast.expr, names: dict[str, Any]) -> Any:
    return eval(compile(ast.fix_missing_locations(ast.Expression(expression)), "<break>", "eval"), names)


def _called(call: ast.Call, names: dict[str, Any]) -> Any:
    """Return the function of a call, if a dotted name gives it."""
    if not all(isinstance(node, (ast.Name, ast.Attribute, ast.Load)) for node in ast.walk(call.func)):
        return None
    try:
        return _evaluate(call.func, names)
    except (NameError, AttributeError):
        return None


class _Timings(ast.NodeTransformer):
    """Replaces each variable that was just computed from the clock by its expression."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names
        self._expressions: dict[str, ast.expr] = {}

    def note(self, statement: ast.stmt) -> None:
        for name in statements.names_in(statement, ast.Store):
            self._expressions.pop(name, None)
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            value = self.visit(copy.deepcopy(statement.value))
            calls = (node for node in ast.walk(value) if isinstance(node, ast.Call))
            if any(_called(call, self._names) in _CLOCKS for call in calls):
                self._expressions[statement.targets[0].id] = value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return copy.deepcopy(self._expressions.get(node.id, node))


class _WithoutCalls(ast.NodeTransformer):
    """Replaces each call of a clock by a variable with its reading, and raises at any call that may change things."""

    def __init__(self, names: dict[str, Any], clocks: Clocks) -> None:
        self._names = names
        self._clocks = clocks

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = _called(node, self._names)
        if function in _CLOCKS:
            name = f"<clock {_CLOCKS.index(function)}>"
            self._names[name] = self._clocks[function]
            return ast.Name(name, ast.Load())
        if function in _HARMLESS or getattr(node.func, "attr", None) in ("item", "total_seconds"):
            return self.generic_visit(node)
        raise ValueError("the condition calls a function")
