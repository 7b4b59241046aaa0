"""Find the loops that the job file names, as in `port: [train.py:31, engine.py:12]`."""

from __future__ import annotations

import ast
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from resumer.errors import InputError
from resumer.job.spec import Job
from resumer.porting import edit, source
from resumer.porting.source import Project, Statement
from resumer.rundir.loops import Loops, Role


def find(names: Sequence[str], project: Project) -> Loops:
    """Return the loops with their roles. Raises InputError if one is not there."""
    statements = [_statement_at(name, _file_of(name, project)) for name in names]
    loops = [
        replace(project.describe(statement), role=_role(statement, following, statements))
        for statement, following in itertools.zip_longest(statements, statements[1:])
    ]
    return Loops([loops], list(names))


def check(job: Job) -> None:
    """Raise InputError for a wrong line in one of the project's files. Only the ranks can look into libraries."""
    for name in job.port:
        file = job.workdir / name.rpartition(":")[0]
        if file.is_file():
            _statement_at(name, file)


def _statement_at(name: str, file: Path) -> Statement:
    """Return the loop that `FILE:LINE` means in this file."""
    line = int(name.rpartition(":")[2])
    statements = source.read(str(file)).statements
    for statement in statements:
        if statement.node.lineno == line and edit.is_possible(statement):
            return statement
        if statement.node.lineno == line:
            raise InputError(f"port cannot edit the condition at {name}. Move it into the loop's body.")
    nearest = sorted(statements, key=lambda statement: abs(statement.node.lineno - line))[:3]
    listed = "".join(f"\n  line {statement.node.lineno}: {statement.head}" for statement in nearest)
    raise InputError(f"port names {name}, where no loop begins. The nearest loops:{listed or ' none.'}")


def _file_of(name: str, project: Project) -> Path:
    """Look in the job's workdir, and then among the installed packages."""
    given = Path(name.rpartition(":")[0])
    candidates = [project.copy_of(project.workdir / given)]
    package = given.parts[0].removesuffix(".py")
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec:
        folders = spec.submodule_search_locations or [spec.origin or ""]
        candidates += [Path(folder).parent / given for folder in folders]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise InputError(
        f"port names {name}, but there is no such file. Give its path from {project.workdir}, or for a library "
        "from site-packages, as in `port: [package/trainer.py:120]`."
    )


def _role(statement: Statement, following: Statement | None, others: list[Statement]) -> Role:
    """Return a loop's role.

    It holds others if one is inside it, or if it counts and the next is in another function.
    """
    inside = set(ast.walk(statement.node)) - {statement.node}
    if any(other.node in inside for other in others):
        return "epochs"
    is_last = following is None or (
        following.path == statement.path and following.function == statement.function
    )
    is_inner = any(statement.node in ast.walk(other.node) for other in others if other is not statement)
    counts = isinstance(statement.node, ast.While) or "range(" in statement.head
    return "steps" if is_last or (is_inner and not counts) else "epochs"
