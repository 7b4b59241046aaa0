"""The edit itself. It stays within lines, so a traceback shows the user's own line numbers."""

from __future__ import annotations

import ast
import collections
import difflib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from resumer.errors import InputError
from resumer.job.spec import Job
from resumer.porting import loops, program
from resumer.porting.program import File, last_name

_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers", "trl", "sentence_transformers")


class _Change(NamedTuple):
    """The column counts bytes of UTF-8, as `ast` does."""

    line: int
    column: int
    text: str
    removed: int = 0


def is_wanted(job: Job) -> bool:
    return job.port not in ((), ("false",))


def ported(job: Job, root: Path) -> dict[File, str]:
    """The new text of each file that changes. Raises InputError if the loops are not certain."""
    files = program.read(job, root)
    if any(ast.unparse(node) == "resumer.start" for file in files for node in _attributes(file, "start")):
        raise InputError(f"{files[0].name} calls resumer.start by itself. Remove `port` from the job file.")
    named = [each for each in job.port if each != "true"]
    changes: dict[File, list[_Change]] = collections.defaultdict(list)
    for file, trainer in () if named else _trainers(files):
        changes[file] += _wrap(trainer, "resumer.ported.trainer(", ")")
    for loop, role in () if changes else loops.choose(files, named).items():
        changes[loop.file] += _of_loop(loop, role)
    return {file: _apply(file, [*each, _import(file)]) for file, each in changes.items()}


def diff(edited: dict[File, str]) -> str:
    """For `patch -p0`, in the job's working directory."""
    found: list[str] = []
    for file, text in edited.items():
        found += difflib.unified_diff(
            file.lines, io.StringIO(text, newline="").readlines(), file.name, file.name
        )
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in found
    )


def _attributes(file: File, *names: str) -> Iterator[ast.Attribute]:
    return (node for node in file.find(ast.Attribute) if node.attr in names)


def _trainers(files: list[File]) -> Iterator[tuple[File, ast.expr]]:
    """The objects whose `fit` or `train` is called, if the program makes a framework's trainer."""
    classes = (node for file in files for node in file.find(ast.ClassDef))
    own = {each.name for each in classes if not any(map(_is_trainer, each.bases))}
    calls = (node for file in files for node in file.find(ast.Call))
    makes_one = any(_is_trainer(each) and last_name(each) not in own for each in calls)
    for file in files if makes_one and program.uses(files, *_FRAMEWORKS) else ():
        for method in _attributes(file, "fit", "train"):
            owner = method.value
            is_called = isinstance(file.parents[method], ast.Call)
            if is_called and any(map(_is_trainer, [owner, *file.values_of(last_name(owner))])):
                yield file, owner


def _is_trainer(node: ast.AST) -> bool:
    return last_name(node).lower().endswith("trainer")


def _of_loop(loop: loops.Loop, role: str) -> list[_Change]:
    node = loop.node
    if isinstance(loop.iterable, ast.GeneratorExp):  # Its brackets may be those of a call.
        return _wrap(loop.iterable, f"(resumer.ported.{role}", ")")
    if loop.iterable is not None:
        is_bare_tuple = isinstance(loop.iterable, ast.Tuple)
        return _wrap(
            loop.iterable, f"resumer.ported.{role}(" + "(" * is_bare_tuple, ")" * (1 + is_bare_tuple)
        )
    assert isinstance(node, ast.While)
    if any(isinstance(each, (ast.NamedExpr, ast.Await, ast.Yield)) for each in ast.walk(node.test)):
        raise InputError(
            f"port cannot edit {loop}, whose condition assigns or waits. Move that into the loop's body."
        )
    is_glued = (node.test.lineno, node.test.col_offset) == (node.lineno, node.col_offset + len("while"))
    head = _Change(node.lineno, node.col_offset, "for _resumer in" + " " * is_glued, removed=len("while"))
    return [head, *_wrap(node.test, f"resumer.ported.{role}_while(lambda: ", ")")]


def _wrap(node: Any, before: str, after: str) -> list[_Change]:
    return [
        _Change(node.lineno, node.col_offset, before),
        _Change(node.end_lineno, node.end_col_offset, after),
    ]


def _import(file: File) -> _Change:
    """On the line of the file's first import."""
    imports = (each for each in file.tree.body if isinstance(each, (ast.Import, ast.ImportFrom)))
    first: Any = next((each for each in imports if getattr(each, "module", None) != "__future__"), None)
    if first is None:
        raise InputError(
            f"port needs a line with an import at the top of {file.name}. Add `import resumer` there."
        )
    return _Change(first.end_lineno, first.end_col_offset, "; import resumer")


def _apply(file: File, changes: list[_Change]) -> str:
    lines = [each.encode(errors="surrogatepass") for each in file.lines]
    for number, column, text, removed in sorted(changes, reverse=True):
        line = lines[number - 1]
        lines[number - 1] = line[:column] + text.encode() + line[column + removed :]
    return b"".join(lines).decode(errors="surrogatepass")
