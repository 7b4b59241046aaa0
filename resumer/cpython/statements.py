"""Read the statements of running code from its source. Where there is no source, nothing is found."""

from __future__ import annotations

import ast
import functools
import gc
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, GeneratorType
from typing import Any

from resumer.cpython import frames

_LOOPS = (ast.For, ast.While)


@functools.cache
def _nodes(file: str) -> list[ast.AST]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
        except SyntaxError:  # It has been edited since its import.
            return []


def loop_at(file: str, line: int) -> ast.For | ast.While | None:
    """Return the loop whose head has this line. `port` runs a `while` as a `for`."""
    for node in _nodes(file):
        if isinstance(node, _LOOPS):
            head = node.iter if isinstance(node, ast.For) else node.test
            if node.lineno <= line <= (head.end_lineno or 0):
                return node
    return None


def catches_everything(file: str, line: int) -> bool:
    """Return whether a bare `except` is around this line, and no clause that asks for `SystemExit`."""
    caught = ""
    for node in _nodes(file):
        if isinstance(node, ast.Try) and node.lineno <= line <= (node.body[-1].end_lineno or 0):
            caught += " ".join(
                ast.unparse(one.type) if one.type else "BaseException" for one in node.handlers
            )
    return "BaseException" in caught and "SystemExit" not in caught


def depends_on_how_it_ends(file: str, line: int) -> bool:
    """Return whether other code follows this `for` statement if it is left early than if it runs to its end."""
    loop = loop_at(file, line)
    if loop is None:
        return False
    following = "return"
    for node in _nodes(file):
        block = getattr(node, "body", None)
        if isinstance(block, list) and loop in block[:-1]:
            following = ast.unparse(block[block.index(loop) + 1])
    returns = {ast.unparse(path[-1]) for path in paths(loop) if isinstance(path[-1], ast.Return)}
    return bool(loop.orelse or returns - {following})


def paths(statement: ast.AST) -> Iterator[list[ast.AST]]:
    """Yield, for each statement in this one and in the order of the source, the nodes from this one down to it."""
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, (ast.stmt, ast.ExceptHandler)) and not isinstance(child, ast.FunctionDef):
            yield [statement, child]
            yield from ([statement, *path] for path in paths(child))


def names_in(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    """Return the variables that the node reads or assigns, as `context` says."""
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and type(name.ctx) is context}


# Generators that only pass on what they iterate over, as a progress logger does


def only_passes_on(value: object) -> bool:
    """Return whether this is a generator of the script's that yields each item of one `for` statement, as it is."""
    if type(value) is not GeneratorType or value.gi_frame is None:
        return False
    return frames.is_script(value.gi_frame) and bool(own_variables(value.gi_code))


@functools.cache
def own_variables(code: CodeType) -> set[str]:
    """Return the variables that such a generator assigns. For any other code the result is empty."""
    functions = (node for node in _nodes(code.co_filename) if isinstance(node, ast.FunctionDef))
    function = next((node for node in functions if node.lineno == code.co_firstlineno), None)
    if function is None:
        return set()
    yields = [node for node in ast.walk(function) if isinstance(node, (ast.Yield, ast.YieldFrom))]
    for *around, loop, statement in paths(function):
        if isinstance(loop, ast.For) and isinstance(statement, ast.Expr) and yields == [statement.value]:
            is_alone = not any(isinstance(outer, _LOOPS) for outer in around)
            if is_alone and statement in loop.body and _yields_each_item(loop, statement.value):
                return names_in(function, ast.Store)
    return set()


def _yields_each_item(loop: ast.For, expression: ast.expr) -> bool:
    body = ast.Module(loop.body, [])
    items = names_in(loop.target, ast.Store) - names_in(body, ast.Store)
    is_plain = all(
        isinstance(node, (ast.Yield, ast.Tuple, ast.Name, ast.Load)) for node in ast.walk(expression)
    )
    may_skip = any(isinstance(node, ast.Continue) for node in ast.walk(body))
    return is_plain and not may_skip and names_in(expression, ast.Load) <= items


def iterator_of(generator: Any) -> Iterator[Any]:
    """Return the iterator of the `for` statement in which such a generator waits. It is on top of its stack."""
    referents = gc.get_referents(generator, generator.gi_frame)  # Up to Python 3.10 the frame has the stack.
    iterators: list[Iterator[Any]] = [value for value in referents if hasattr(type(value), "__next__")]
    return iterators[-1]
