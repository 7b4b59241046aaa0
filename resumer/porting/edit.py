"""Write the edit that hands a loop to resumer. It stays within lines, so tracebacks keep their line numbers."""

from __future__ import annotations

import ast
import difflib
import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from resumer.porting.source import Source, Statement
from resumer.rundir.loops import Role

_PORTED = '__import__("resumer").ported'


class _Change(NamedTuple):
    """The column counts bytes of UTF-8, as `ast` does."""

    line: int
    column: int
    text: str
    removed: int = 0


def is_possible(statement: Statement) -> bool:
    """Return False for a `while` whose condition would mean something else in a function of its own."""
    if isinstance(statement.node, ast.For):
        return True
    for node in ast.walk(statement.node.test):
        is_super = isinstance(node, ast.Name) and node.id == "super"
        if is_super or isinstance(node, (ast.Await, ast.Yield, ast.YieldFrom)):
            return False
    return True


def edited(source: Source, roles: Mapping[Statement, Role]) -> str:
    """Return the file's text with these loops edited."""
    changes: list[_Change] = []
    for statement, role in roles.items():
        node = statement.node
        changes += _of_for(node, role) if isinstance(node, ast.For) else _of_while(node, role)
    lines = [line.encode(errors="surrogatepass") for line in source.lines]
    for number, column, text, removed in sorted(changes, reverse=True):
        line = lines[number - 1]
        follows_keyword = text.startswith("_") and line[column - 1 : column].isalpha()  # as in `while[]`
        lines[number - 1] = line[:column] + b" " * follows_keyword + text.encode() + line[column + removed :]
    return b"".join(lines).decode(errors="surrogatepass")


def diff(name: str, source: Source, roles: Mapping[Statement, Role]) -> str:
    """Return the edit for `patch -p0`."""
    after = io.StringIO(edited(source, roles), newline="").readlines()
    lines = difflib.unified_diff(source.lines, after, name, name)
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _of_for(node: ast.For, role: Role) -> Iterator[_Change]:
    """Wrap what the loop iterates over. An `enumerate` stays outside, so that the loader itself is seen."""
    iterable = node.iter
    while _is_enumerate(iterable):
        iterable = iterable.args[0]  # type: ignore[attr-defined]
    if isinstance(iterable, ast.GeneratorExp):  # Its brackets may be those of a call.
        yield from _wrap(iterable, f"({_PORTED}.{role}", ")")
    elif isinstance(iterable, (ast.Tuple, ast.Yield, ast.YieldFrom)):
        yield from _wrap(iterable, f"{_PORTED}.{role}((", "))")
    else:
        yield from _wrap(iterable, f"{_PORTED}.{role}(", ")")
    inner: Any = iterable.args[0] if isinstance(iterable, ast.Call) and iterable.args else None
    if _is_enumerate(inner):  # As in `tqdm(enumerate(loader))`, where it would begin the pass too soon.
        yield _Change(inner.lineno, inner.col_offset, f"{_PORTED}.")


def _is_enumerate(node: ast.AST | None) -> bool:
    if not isinstance(node, ast.Call) or not node.args or isinstance(node.args[0], ast.Starred):
        return False
    return isinstance(node.func, ast.Name) and node.func.id == "enumerate"


def _of_while(node: ast.While, role: Role) -> Iterator[_Change]:
    yield _Change(node.lineno, node.col_offset, "for _resumer in", removed=len("while"))
    call = f"{_PORTED}.{'epochs' if role == 'epochs' else 'steps'}_while("
    if any(isinstance(part, ast.NamedExpr) for part in ast.walk(node.test)):
        # Unlike a lambda, a generator expression assigns to the function's own variables.
        yield from _wrap(node.test, f"{call}((", ") for _ in iter(int, 1)).__next__)")
    else:
        yield from _wrap(node.test, f"{call}lambda: ", ")")


def _wrap(node: Any, before: str, after: str) -> list[_Change]:
    return [
        _Change(node.lineno, node.col_offset, before),
        _Change(node.end_lineno, node.end_col_offset, after),
    ]
