"""Read the loop statements of a source file, and find a recorded loop among them."""

from __future__ import annotations

import ast
import functools
import io
import os
import re
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from resumer.rundir.loops import Loop

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_MODULE = "<module>"


@dataclass(frozen=True, eq=False)
class Statement:
    """One `for` or `while` statement. `Loop` explains the fields."""

    path: str
    node: ast.For | ast.While
    function: str
    number: int
    count: int

    @property
    def head(self) -> str:
        """Return its first line, in a form that does not depend on the formatting."""
        if isinstance(self.node, ast.For):
            return f"for {ast.unparse(self.node.target)} in {ast.unparse(self.node.iter)}"
        return f"while {ast.unparse(self.node.test)}"

    def holds(self, line: int) -> bool:
        """Return whether the line is in its head or its body."""
        return self.node.lineno <= line <= (self.node.body[-1].end_lineno or 0)


@dataclass(frozen=True)
class Source:
    """A parsed file."""

    lines: list[str]
    encoding: str
    statements: list[Statement]
    """In the order of the text, so a loop comes before those inside it."""

    def find(self, loop: Loop) -> Statement | None:
        """Return the recorded loop. It has to be in its function, with its head or else at its place."""
        siblings = [statement for statement in self.statements if statement.function == loop.function]
        alike = [statement for statement in siblings if statement.head == loop.head]
        if len(siblings) == loop.count and (not alike or siblings[loop.number] in alike):
            return siblings[loop.number]
        return alike[0] if len(alike) == 1 else None


@functools.cache
def read(path: str) -> Source:
    """Parse a file. One that is missing, or is no Python, has no statements."""
    try:
        data = Path(path).read_bytes()
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(data)
    except (OSError, SyntaxError, ValueError):
        return Source([], "utf-8", [])
    by_function: dict[str, list[ast.For | ast.While]] = {}
    for function, node in _loops_in(tree, _MODULE):
        by_function.setdefault(function, []).append(node)
    statements = [
        Statement(path, node, function, number, len(nodes))
        for function, nodes in by_function.items()
        for number, node in enumerate(nodes)
    ]
    statements.sort(key=lambda statement: statement.node.lineno)
    return Source(io.StringIO(data.decode(encoding), newline="").readlines(), encoding, statements)


def _loops_in(parent: ast.AST, function: str) -> Iterator[tuple[str, ast.For | ast.While]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield from _loops_in(node, f"{function}.{node.name}".removeprefix(f"{_MODULE}."))
        elif not isinstance(node, ast.expr):
            if isinstance(node, (ast.For, ast.While)):
                yield function, node
            yield from _loops_in(node, function)


@dataclass(frozen=True)
class Project:
    """Gives files the names that hold in every attempt, wherever the run and its environment have moved."""

    workdir: Path
    root: Path
    copy: Path
    """The run's copy of `root`, or `root` itself."""

    def original_of(self, path: str) -> Path:
        file = Path(os.path.abspath(path))
        return self.root / file.relative_to(self.copy) if file.is_relative_to(self.copy) else file

    def copy_of(self, file: Path) -> Path:
        copied = self.copy / file.relative_to(self.root) if file.is_relative_to(self.root) else file
        return copied if copied.is_file() else file

    def name_of(self, path: str) -> tuple[str, bool]:
        """Return a file's name, and whether it is installed."""
        file = self.original_of(path)
        folder = _INSTALLED.match(str(file))
        if folder:
            return str(file)[folder.end() :], True
        is_inside = file.is_relative_to(self.root) or file.is_relative_to(self.workdir)
        return os.path.relpath(file, self.workdir) if is_inside else str(file), False

    def describe(self, statement: Statement) -> Loop:
        name, is_installed = self.name_of(statement.path)
        return Loop(
            name,
            is_installed,
            statement.function,
            statement.number,
            statement.count,
            statement.head,
            statement.node.lineno,
            str(self.original_of(statement.path)),
        )
