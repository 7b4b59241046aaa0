"""What a script's source says of its variables: which only keep time, and which are changed in place."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

_CLOCKS = {"time", "perf_counter", "monotonic", "process_time", "default_timer"}
_CLOCKS |= {"now", "utcnow", "today", "strftime"}
_CLOCKS |= {f"{name}_ns" for name in _CLOCKS} | {"mkdtemp", "mktemp", "getpid", "gethostname"}
_CLOCK_OWNERS = {"time", "timeit", "datetime", "date", "tempfile", "os", "socket"}
_PASSING_ON = {"round", "int", "float", "abs", "max", "min", "str", "format", "join", "Path", "timedelta"}
_CHANGING = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_CHANGING |= {"pop", "popleft", "remove", "clear"}


@dataclass
class Source:
    """Attributes are named with a leading dot."""

    clocks: set[str] = field(default_factory=set)
    """Assigned only constants, and values computed from a clock, a temporary path or the process's id."""
    meters: set[str] = field(default_factory=set)
    """Objects whose methods are given only such values."""
    changed: dict[str, list[int]] = field(default_factory=dict)
    """The lines that change each variable in place."""
    assigned: dict[str, int] = field(default_factory=dict)
    """The last line that assigns each attribute."""


@functools.cache
def read(file: str) -> Source:
    """If the source is missing, nothing is known, and more variables are named than need be."""
    found = Source()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return found
    writes: dict[str, list[ast.expr | None]] = {}
    fed: set[str] = set()
    for name, value, line, how in _writes(tree):
        writes.setdefault(name, []).append(value)
        if how == "assign" and name.startswith("."):
            found.assigned[name] = max(line, found.assigned.get(name, 0))
        if how == "item" or how in _CHANGING:
            found.changed.setdefault(name, []).append(line)
        if how not in ("assign", "item"):
            fed.add(name)
    while new := [
        name
        for name, values in writes.items()
        if name not in found.clocks and _keeps_time(name, values, found.clocks)
    ]:
        found.clocks.update(new)
    found.meters = found.clocks & fed
    return found


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    return f".{node.attr}" if isinstance(node, ast.Attribute) else None


def _writes(tree: ast.AST) -> Iterator[tuple[str, ast.expr | None, int, str]]:
    """Each name that is written, with the value if that is known, the line, and the way or method."""
    values: dict[ast.AST, ast.expr | None] = {}
    for node in ast.walk(tree):  # A statement comes before its parts.
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
            values |= dict.fromkeys(
                node.targets if isinstance(node, ast.Assign) else [node.target], node.value
            )
        elif isinstance(node, ast.Tuple) and isinstance(value := values.get(node), ast.Tuple):
            values |= zip(node.elts, value.elts, strict=False)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if (
                isinstance(call.func, ast.Attribute)
                and (name := _name(call.func.value))
                and call.func.attr != "reset"
            ):
                yield name, call.args[0] if call.args else None, node.lineno, call.func.attr
        elif isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            if name := _name(node):
                yield name, values.get(node), node.lineno, "assign"
            if not isinstance(node, ast.Name) and (owner := _name(node.value)):
                yield owner, None, node.lineno, "item"


def _keeps_time(name: str, values: list[ast.expr | None], clocks: set[str]) -> bool:
    timed = any(value and _is_timed(value, clocks) for value in values)
    return timed and all(
        value and (_is_timed(value, clocks | {name}) or _is_constant(value)) for value in values
    )


def _is_constant(node: ast.expr) -> bool:
    """Also `Meter("Time")`."""
    called = {
        id(part) for each in ast.walk(node) if isinstance(each, ast.Call) for part in ast.walk(each.func)
    }
    is_call = isinstance(node, ast.Call) and not (
        isinstance(node.func, ast.Name) and node.func.id[0].isupper()
    )
    return not is_call and not any(
        isinstance(each, ast.Name) and id(each) not in called for each in ast.walk(node)
    )


def _is_timed(node: ast.AST, clocks: set[str]) -> bool:
    """A function that is merely handed a time, as a training step may be, does not give one."""
    if isinstance(node, ast.Call):
        method = node.func if isinstance(node.func, ast.Attribute) else None
        called, owner = (
            (_name(each) or "").lstrip(".") for each in (node.func, method.value if method else node)
        )
        if called in _CLOCKS and (not method or owner in _CLOCK_OWNERS):
            return True
        parts = [*(node.args if called in _PASSING_ON else ()), *([method.value] if method else ())]
        return any(_is_timed(each, clocks) for each in parts)
    if isinstance(node, ast.IfExp):
        return _keeps_time("", [node.body, node.orelse], clocks)
    if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.JoinedStr, ast.FormattedValue)):
        return any(_is_timed(each, clocks) for each in ast.iter_child_nodes(node))
    return _name(node) in clocks
