"""A script and the files of its project that it imports, as syntax trees."""

from __future__ import annotations

import ast
import collections
import io
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from resumer.errors import InputError
from resumer.job.spec import Job

Function = ast.FunctionDef | ast.AsyncFunctionDef
AstNode = TypeVar("AstNode", bound=ast.AST)


@dataclass(eq=False)
class File:
    path: Path
    name: str
    """As messages show it."""
    encoding: str
    lines: list[str]
    tree: ast.Module
    parents: dict[ast.AST, ast.AST]
    """Of every node but the root."""

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that hold this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next((each for each in self.around(node) if isinstance(each, Function)), self.tree)

    def find(self, kind: type[AstNode]) -> list[AstNode]:
        """All nodes of this kind."""
        return self._by_kind.get(kind, [])

    @cached_property
    def _by_kind(self) -> dict[type, list[Any]]:
        found = collections.defaultdict(list)
        for node in self.parents:
            found[type(node)].append(node)
        return found

    def values_of(self, name: str, scope: ast.AST | None = None) -> list[ast.expr]:
        """What is assigned to a variable or attribute of this name, by default anywhere in the file."""
        values = self._assignments.get(name, [])
        return [each for each in values if scope is None or scope in self.around(each)]

    @cached_property
    def _assignments(self) -> dict[str, list[ast.expr]]:
        found = collections.defaultdict(list)
        for node in self.parents:
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    found[last_name(target)].append(node.value)
            elif isinstance(node, ast.withitem) and node.optional_vars:
                found[last_name(node.optional_vars)].append(node.context_expr)
        return found

    def imports(self) -> Iterator[tuple[int, str]]:
        """Each module that may be meant, with the number of its leading dots."""
        yield from ((0, each.name) for node in self.find(ast.Import) for each in node.names)
        for node in self.find(ast.ImportFrom):
            module = node.module or ""
            yield from ((node.level, f"{module}.{each.name}".strip(".")) for each in node.names)


def entry_of(job: Job) -> Path | None:
    """None for a module that is not in the project."""
    if job.script:
        return job.script
    base = job.workdir.joinpath(*str(job.module).split("."))
    return next((path for path in (base.with_suffix(".py"), base / "__main__.py") if path.is_file()), None)


def read(job: Job, root: Path) -> list[File]:
    """The script comes first. Another file that cannot be parsed is left out: it may never be imported."""
    entry = entry_of(job)
    if entry is None:
        raise InputError(
            f"port needs the source of {job.module} in {job.workdir}. Copy it there, or use `script`."
        )
    try:
        files = [_parse(entry, job.workdir)]
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{entry} cannot be ported, since it is not valid Python: {error}.") from None
    seen = {entry}
    for file in files:
        for path in _imported(file, [entry.parent, job.workdir, root, root / "src"]):
            if path not in seen and path.is_relative_to(root) and path.is_file():
                seen.add(path)
                try:
                    files.append(_parse(path, job.workdir))
                except (SyntaxError, ValueError):
                    continue
    return files


def uses(files: list[File], *packages: str) -> bool:
    return any(
        not dots and name.partition(".")[0] in packages for file in files for dots, name in file.imports()
    )


def _imported(file: File, folders: list[Path]) -> Iterator[Path]:
    for dots, module in file.imports():
        for folder in file.path.parents[dots - 1 : dots] if dots else folders:
            for part in module.split("."):
                yield folder / f"{part}.py"
                folder = folder / part
                yield folder / "__init__.py"


def _parse(path: Path, workdir: Path) -> File:
    data = path.read_bytes()
    encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(data, path.name)
    lines = io.StringIO(data.decode(encoding), newline="").readlines()
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    name = str(path.relative_to(workdir) if path.is_relative_to(workdir) else path)
    return File(path, name, encoding, lines, tree, parents)


def last_name(node: ast.AST) -> str:
    """`b` for `a.b`, `b[0]` and `b()`."""
    while isinstance(node, (ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""
